"""The part of a session that runs on every rank."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import nn

from draft.base import BaseDraft, TrainedKind
from draft.capture.hf import HuggingFaceTarget, is_sharded
from draft.drafting import Drafting, LossConfig
from draft.kinds import KINDS
from draft.training.trainer import DraftTrainer
from rollout import Trajectory
from rollout.trajectory import sequences_of
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.host_memory import trim_heap
from specroll.asyncio_utils import run_sync
from specroll.config.settings import Config
from specroll.errors import ConfigError
from specroll.hub import DRAFT_FILES, local_folder
from specroll.session import engines
from specroll.session.placement import TrainerGpu
from specroll.storage.checkpoints import Checkpoint
from specroll.trainer.backends import (
    HuggingFacePolicy,
    MegatronPolicy,
    PlainPolicy,
    megatron_chunks,
)
from specroll.trainer.batch import Batch
from specroll.trainer.distill import Distiller, DistillSample, untrained_for
from specroll.trainer.draft_learner import DraftLearner
from specroll.trainer.dropout import turn_off_dropout
from specroll.trainer.gaps import GapMeter
from specroll.trainer.packing import without_ddp
from specroll.trainer.predict_accept import predicted_counts, probe_episodes
from specroll_core.target_folder import TargetFolder
from weight_sync import EngineReport


def untrained_draft(
    kind: TrainedKind, config: Config, policy: nn.Module | Sequence[nn.Module]
) -> BaseDraft:
    """Returns a new draft, which also stands in for one to distil: engines cannot add one later."""
    # Use the checkpoint's config, because the trainer's dtype may differ from the engines'.
    target = TargetFolder(local_folder(config.model_name))
    shape = kind.shape.for_target(target.config, config.draft.vocab_size)
    if isinstance(policy, nn.Module) and not megatron_chunks(policy):
        head = HuggingFaceTarget(without_ddp(policy)).head
    elif not config.draft.starts_untrained:
        raise ConfigError(
            "A session distils a draft only from a Hugging Face policy. Make one with `specroll "
            "draft train` and set draft.path, or set draft.distill_updates to 0."
        )
    else:
        head = target.head
    return untrained_for(kind, [], shape, head, config.seed)


class TrainerWorker:
    """Holds one rank's share of the policy and of any trained draft, and pushes them.

    All ranks must call each method together.
    """

    def __init__(
        self,
        config: Config,
        policy: nn.Module | Sequence[nn.Module],
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self._config, self._kind = config, KINDS[config.draft.kind]
        self._model = local_folder(config.model_name)
        turn_off_dropout(policy if isinstance(policy, Sequence) else [policy])
        self._starting_draft: BaseDraft | None = None
        self.learner: DraftLearner | None = None
        """Only ranks that train a replica of the draft have one, and rank 0 is among them."""
        self.has_captured = False
        """Whether the script has ever called `capture`. If not, the draft is meant to be frozen."""
        self._keeps_features = config.draft.time_share > 0
        self.policy: PlainPolicy
        if isinstance(self._kind, TrainedKind):
            self.policy = self._set_up_draft(self._kind, policy, checkpoint)
        else:
            self.policy = PlainPolicy(policy, TargetFolder(self._model).vocab_size, config)
        source = self.policy.source
        self._modules = nn.ModuleList(source if isinstance(source, Sequence) else [source])
        self.meter = GapMeter(self._modules)
        self._batches: WeakSet[Batch] = WeakSet()
        self._capture_s = 0.0

    def _set_up_draft(
        self,
        kind: TrainedKind,
        model: nn.Module | Sequence[nn.Module],
        checkpoint: Checkpoint | None,
    ) -> PlainPolicy:
        """Loads the draft, and returns the policy in the form that it can learn from."""
        config, chunks = self._config, megatron_chunks(model)
        folder = checkpoint.draft if checkpoint else None
        if config.draft.path and not folder:
            folder = local_folder(config.draft.path, DRAFT_FILES)
        if folder:
            draft = kind.draft.load(folder, self._model)
        else:
            draft = untrained_draft(kind, config, model)
        is_new = config.draft.starts_untrained
        draft.require_trainable()
        self._starting_draft = draft
        policy: HuggingFacePolicy | MegatronPolicy
        if isinstance(model, nn.Module) and not chunks:
            policy = HuggingFacePolicy(model, draft.config, config)
        else:
            policy = MegatronPolicy(chunks, draft.config, config)
        if policy.learns:
            self.learner = DraftLearner(
                draft,
                policy.target,
                config.draft,
                temperature=config.rollout.temperature,
                group=policy.replicas,
                folder=folder,
                seed=config.seed,
                peak_rate=config.draft.distill_learning_rate if is_new else None,
            )
            self.learner.is_placeholder = not (folder or is_new)
            self.learner.data_step = checkpoint.manifest.draft_data_step if checkpoint else None
        return policy

    @property
    def draft(self) -> BaseDraft | None:
        """The current draft on ranks that train it, and the starting draft on the others."""
        return self.learner.draft if self.learner else self._starting_draft

    def gpu(self) -> TrainerGpu | None:
        """Describes this rank's GPU, if the policy is on one."""
        draft = self.draft
        size = sum(tensor.numel() for tensor in draft.weights.values()) if draft else 0
        return TrainerGpu.of(self._modules.parameters(), size)

    def start(self, urls: Sequence[str], key: str | None, drafting: Drafting | None) -> None:
        """Sets up weight sync and online draft training, once the engines are running."""
        self.weights = engines.weight_sync(self._config, urls, key)
        if self.learner and drafting:
            self.learner.start(drafting)

    def push(self, urls: Sequence[str], version: int) -> list[EngineReport]:
        """Syncs the policy and the current draft into the engines, and returns their reports."""
        self.weights.set_engines(urls)
        mtp = self._model if self._kind.weights == "in_target" else None
        reports = run_sync(
            self.weights.sync(target=self.policy.source, draft=self.draft, version=version, mtp=mtp)
        )
        self.meter.synced(version)
        return reports

    def free_cached_memory(self) -> None:
        """Releases the memory that training left cached, which a waking engine needs."""
        trim_heap()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
            if dist.is_initialized():
                dist.barrier()

    def batch_of(self, groups: list[list[Trajectory]]) -> Batch:
        """Returns this rank's share of a rollout's groups."""
        policy, replicas = self.policy, self.policy.replicas
        place = (replicas.rank(), replicas.size()) if replicas else (0, 1)
        temperature = self._config.rollout.temperature
        self.meter.bias.expect([one for group in groups for one in sequences_of(group)])
        return Batch(
            groups, policy.packer, temperature, *place, meter=self.meter, related=self._batches
        )

    def keep_features(self, keeps: bool) -> None:
        """Sets whether `capture` keeps any. Ranks without a learner take part in that too."""
        self._keeps_features = keeps

    @contextmanager
    def capture(self, batch: Batch) -> Iterator[None]:
        """Keeps the features and the log-prob gaps of the block's forward passes."""
        started = time.perf_counter()
        with ExitStack() as capturing:
            if not self.meter.is_listening:  # or an outer block sees to this batch too
                self.meter.is_listening = True
                capturing.callback(setattr, self.meter, "is_listening", False)
                self.has_captured |= bool(batch.total_groups)
                if isinstance(self.policy, HuggingFacePolicy | MegatronPolicy):
                    keeps = self._keeps_features
                    capturing.enter_context(self.policy.capture(batch, self.learner, keeps=keeps))
            in_passes_s = batch._capture_s
            self._capture_s += time.perf_counter() - started
            yield
            started = time.perf_counter()
        self._capture_s += time.perf_counter() - started + batch._capture_s - in_passes_s

    def take_capture_s(self) -> float:
        """Returns the time that `capture` has added to this rank's passes since the last call."""
        capture_s, self._capture_s = self._capture_s, 0.0
        return capture_s

    @property
    def is_float32(self) -> bool:
        dtypes = {parameter.dtype for parameter in self._modules.parameters()}
        return dtypes == {torch.float32} and not self.meter.has_seen_16_bits

    def expect(
        self, prompts: Sequence[Sequence[int]], replies: Sequence[Sequence[int]]
    ) -> AcceptCounts:
        """Predicts the accept counts for an engine's replies to the probe."""
        policy, learner = self.policy, self.learner
        assert isinstance(policy, HuggingFacePolicy | MegatronPolicy)
        features = policy.features(probe_episodes(prompts, replies))
        if not (learner and features):
            return AcceptCounts()
        return predicted_counts(features, policy.target, learner.draft, learner.drafting)

    def distill(self, episodes: Sequence[DistillSample], step: int) -> None:
        """Replaces the placeholder with a draft that is distilled from `episodes`."""
        config, kind, policy, learner = self._config, self._kind, self.policy, self.learner
        assert learner
        assert isinstance(kind, TrainedKind)
        assert isinstance(policy, HuggingFacePolicy)
        loss_config = LossConfig(learner.drafting, config.rollout.temperature)
        shape, version = learner.draft.config, learner.draft.version + 1
        untrained = untrained_for(kind, episodes, shape, policy.target.head, config.seed)
        trainer = DraftTrainer(
            untrained, policy.target, loss_config, seed=config.seed, group=policy.replicas
        )
        distiller = Distiller(config, policy.packer, trainer)
        distiller.run(episodes)
        learner.replace_placeholder(trainer.snapshot(version), distiller.pool, step)

    def save_weights(self, folder: Path) -> str | None:
        """Writes this rank's state of the policy, less frozen parameters, or says why it cannot."""
        replicas = self.policy.replicas
        if replicas and replicas.rank() and not self._is_split_over_replicas:
            return None
        states = []
        for chunk in map(without_ddp, self._modules):
            frozen = {name for name, p in chunk.named_parameters() if not p.requires_grad}
            states.append({k: v for k, v in chunk.state_dict().items() if k not in frozen})
        rank = dist.get_rank() if dist.is_initialized() else 0
        try:
            for number, state in enumerate(states):
                torch.save(state, folder / f"rank{rank}-chunk{number}.pt")
        except (OSError, RuntimeError) as error:  # torch raises the second for a failed write
            return repr(error)
        return None

    @property
    def _is_split_over_replicas(self) -> bool:
        """Whether data-parallel ranks hold different weights: FSDP2's shards, or experts."""
        has_experts = any(not getattr(p, "allreduce", True) for p in self._modules.parameters())
        return has_experts or is_sharded(self.policy.source)
