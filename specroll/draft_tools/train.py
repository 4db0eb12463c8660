"""Implements `specroll draft init` and `specroll draft train`."""

import asyncio
import tempfile
from contextlib import ExitStack, closing
from itertools import cycle, islice
from pathlib import Path
from random import Random

import torch
import torch.distributed as dist

from draft.base import TrainedKind
from draft.drafting import LossConfig
from draft.kinds import kind_to_train
from draft.training import state
from draft.training.trainer import DraftTrainer
from rollout import Prompt, RolloutManager
from sglang_bridge.launch.process import EngineProcess
from specroll.config.settings import Config
from specroll.console import note, progress, silence_transformers
from specroll.errors import ConfigError
from specroll.hub import DRAFT_FILES, local_folder
from specroll.session.engines import engine_spec, policy_device
from specroll.session.rpc import Ranks
from specroll.storage.run_dir import claimed
from specroll.task import tools_named
from specroll.trainer import fsdp
from specroll.trainer.dataset import read_episodes
from specroll.trainer.distill import Distiller, DistillSample, untrained_for
from specroll.trainer.packing import HuggingFacePacker
from specroll.user_code import optional_function
from specroll_core.target_folder import TargetFolder

_Prompts = Path | list[Prompt] | None


def _sample_episodes(
    config: Config, model: Path, prompts: list[Prompt], out: Path
) -> list[DistillSample]:
    """Samples the target's answers to `prompts`, and saves them under `out`.

    It uses a temporary engine, which ends before the target is loaded for training.
    """
    shuffled = Random(config.seed).sample(prompts, len(prompts))
    chosen = list(islice(cycle(shuffled), config.draft.episodes_to_distill))
    tools = tools_named(config.task.tools)
    # The draft needs no rewards, so an environment's broken one should not end the sampling.
    settings = config.rollout.model_copy(update={"workers": 0, "on_reward_error": "fail-episode"})
    environment, agent = map(optional_function, (config.task.environment, config.task.agent))
    manager = RolloutManager(model, settings, tools=tools, environment=environment, agent=agent)
    spec = engine_spec(config, model, draft=None, key=None)
    note(f"Starting SGLang, to sample {len(chosen)} episodes.")
    with (
        tempfile.TemporaryDirectory() as logs,
        closing(EngineProcess(spec, Path(logs, "engine.log"))) as engine,
    ):
        urls = [engine.wait_until_ready()]
        with progress("Sampling", len(chosen)) as advance:
            groups = asyncio.run(
                manager.rollout(
                    urls,
                    chosen,
                    samples_per_prompt=1,
                    seed=config.seed,
                    on_group=lambda *_: advance(),
                )
            )
    kept = out / "trajectories" / "sampled.jsonl"  # saved now, in case training fails
    kept.parent.mkdir()
    written: set[str] = set()
    kept.write_text("".join(f"{episode.to_json(written)}\n" for (episode,) in groups))
    return [DistillSample.of(s) for (one,) in groups if not one.error for s in one.sequences]


def _episodes(
    config: Config, model: Path, prompts: _Prompts, saved: Path | None, out: Path
) -> list[DistillSample]:
    """Returns the saved and the newly sampled episodes, shuffled together."""
    if config.data.prompts and not (prompts or saved):
        prompts = Path(config.data.prompts)
    episodes = read_episodes(saved, model, TargetFolder(model).vocab_size) if saved else []
    if isinstance(prompts, Path):
        prompts = config.data.read(prompts, labels_optional=True)
    if prompts:
        episodes += _sample_episodes(config, model, prompts, out)
    Random(config.seed).shuffle(episodes)
    return episodes


def _kind_for(config: Config, target: TargetFolder) -> TrainedKind:
    """Returns the kind of draft to make, and warns if SGLang cannot serve it."""
    kind = kind_to_train(config.draft.kind)
    if obstacle := kind.obstacle(target):  # another engine, or a later SGLang, may have it
        note(f"Warning: {obstacle}, so it cannot serve this draft.")
    return kind


def init_draft(config: Config, out: Path, prompts: Path | None, saved: Path | None) -> None:
    """Writes an untrained draft to `out`, with a vocabulary chosen from any episodes given."""
    model = local_folder(config.model_name)
    target = TargetFolder(model)
    kind = _kind_for(config, target)
    shape, head = kind.shape.for_target(target.config, config.draft.vocab_size), target.head
    with claimed(out):
        episodes = _episodes(config, model, prompts, saved, out)
        untrained_for(kind, episodes, shape, head, config.seed).save(out)
    print(f"Wrote {out}: an untrained draft with {shape.draft_vocab_size} tokens.")


def train_draft(
    config: Config, out: Path, prompts: _Prompts, saved: Path | None, start: str | None
) -> None:
    """Distils a draft from sampled or saved episodes, and writes it to `out`.

    Training continues from the draft `start` or `draft.path`, if there is one. In a process
    group, the target is sharded, and the ranks divide the episodes among them.
    """
    if not (prompts or saved or config.data.prompts):
        raise ConfigError("There is nothing to learn from. Give --prompts or --trajectories.")
    if 0 in (config.draft.distill_episodes, config.draft.distill_updates):
        raise ConfigError(
            "draft.distill_episodes or draft.distill_updates is 0, so nothing would be learnt. "
            "Raise it, or use `specroll draft init` for an untrained draft."
        )
    ranks = Ranks()
    with ExitStack() as held:
        # Before any long work, which would be lost if the folder could not be made.
        ranks.run_on_rank0(lambda: held.enter_context(claimed(out)))
        _train_draft(config, out, prompts, saved, start or config.draft.path, ranks)


def _train_draft(
    config: Config,
    out: Path,
    prompts: _Prompts,
    saved: Path | None,
    start: str | None,
    ranks: Ranks,
) -> None:
    silence_transformers()
    model, device = local_folder(config.model_name), policy_device(config)
    stored = TargetFolder(model)
    kind = _kind_for(config, stored)
    folder = local_folder(start, DRAFT_FILES) if start else None
    given = kind.draft.load(folder, model) if folder else None
    if given:
        given.require_trainable()
    shape = given.config if given else kind.shape.for_target(stored.config, config.draft.vocab_size)
    shape.captured_layers(stored.depth)
    episodes = ranks.run_on_rank0(lambda: _episodes(config, model, prompts, saved, out))

    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    policy = fsdp.load_policy(config, device, dtype)
    packer = HuggingFacePacker(policy, config.train.share_prefixes)
    target, group = packer.target, dist.group.WORLD if ranks.size > 1 else None
    loss_config = LossConfig(config.drafting(kind), config.rollout.temperature)
    draft = given or untrained_for(kind, episodes, shape, target.head, config.seed)
    trainer = DraftTrainer(draft, target, loss_config, seed=config.seed, group=group)
    distiller = Distiller(config, packer, trainer)
    if folder and state.load(folder, draft.version, trainer.load_state):
        note("Training goes on with the saved optimizer.")
    held_out_count = min(64, len(episodes) // 16)
    held_out, training = episodes[:held_out_count], episodes[held_out_count:]
    try:
        distiller.run(training)
    finally:
        # Keep the updates so far, even after an error or Ctrl-C.
        if ranks.is_first and any(loss is not None for loss in distiller.losses):
            trainer.snapshot(draft.version + 1).save(out)
            state.save(out, draft.version + 1, trainer.state())
    summary = f"Wrote {out}: {len(distiller.losses)} updates on {len(training)} episodes."
    features = [f for one in distiller.share_of(held_out) for f in distiller.features([one])]
    if trainer.replicas.any(bool(features)):
        accept_length = trainer.score(features).accept_length
        summary += f" Accept length on {len(held_out)} held-out episodes: {accept_length:.2f}."
    if ranks.is_first:
        print(summary)
