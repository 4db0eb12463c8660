"""The benchmark's three arms: no draft, a frozen draft and an online draft, one engine each.

The frozen arm drafts as a stock stack does, and the online arm as the config says.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from draft.kinds import kind_to_train
from rollout import Prompt, RolloutManager
from sglang_bridge.launch.process import EngineProcess
from sglang_bridge.launch.spec import find_flag
from specroll.asyncio_utils import run_sync
from specroll.config.settings import Config, DraftingSettings
from specroll.hub import local_folder
from specroll.session.engines import engine_spec, weight_sync
from specroll.session.session import Session
from specroll.task import Task
from specroll.trainer.batch import Batch
from specroll.trainer.packing import HuggingFacePacker

NONE, FROZEN, ONLINE = ARMS = ("none", "frozen", "online")
# SGLang takes this fraction of the memory still free at its start, so each gets a fifth of the GPU.
_GPU_FRACTIONS = {NONE: 1 / 5, FROZEN: 1 / 4, ONLINE: 1 / 3}
_STOCK = DraftingSettings(draft_steps=3, rejection_sampling=False).model_dump()


class PlainSession:
    """A stand-in for `Session` that rolls out and syncs the policy without a draft."""

    def __init__(self, config: Config, policy: nn.Module, task: Task, url: str) -> None:
        self.config, self.engines, self._policy = config, (url,), policy
        self._manager = RolloutManager(
            local_folder(config.model_name), config.rollout, **task.functions
        )
        self._packer = HuggingFacePacker(policy, config.train.share_prefixes)
        self._weights = weight_sync(config, self.engines, key=None)
        self.sync()

    def rollout(self, prompts: Iterable[Prompt]) -> Batch:
        groups = run_sync(self._manager.rollout(self.engines, list(prompts)))
        return Batch(groups, self._packer, self.config.rollout.temperature)

    def sync(self) -> None:
        run_sync(self._weights.sync(target=self._policy))


Arm = Session | PlainSession


def with_overrides(config: Config, **sections: dict[str, Any]) -> Config:
    """Returns a copy of `config` with the given settings replaced in each named section."""
    updated = {name: getattr(config, name).model_copy(update=new) for name, new in sections.items()}
    return config.model_copy(update=updated)


def _config_of(arm: str, config: Config, draft: Path) -> Config:
    """Returns an arm's settings. If the online arm's have no draft, it starts an untrained one."""
    kind = kind_to_train(config.draft.kind).name
    config = with_overrides(
        config, draft={"kind": kind}, wandb={"mode": "disabled"}, rollout={"workers": 0}
    )
    if arm == ONLINE:
        return config
    frozen = {"path": str(draft), "time_share": 0.0, "lookup": False}
    return with_overrides(config, engine=_STOCK, draft=frozen)


@contextmanager
def start_engines(
    config: Config, draft: Path, key: str | None, out: Path
) -> Iterator[dict[str, str]]:
    """Starts an engine for each arm, and yields their URLs by name."""
    kind, model = kind_to_train(config.draft.kind), local_folder(config.model_name)
    engines: dict[str, EngineProcess] = {}
    with ExitStack() as running:
        for name in ARMS:
            spec = engine_spec(_config_of(name, config, draft), model, draft, key, kind=kind)
            memory = ("--mem-fraction-static", f"{_GPU_FRACTIONS[name]:.3f}")
            divides_gpu = spec.device == "cuda" and not find_flag(config.engine.flags, memory[:1])
            spec = replace(
                spec,
                draft=None if name == NONE else draft,
                adaptive_steps=name == ONLINE,
                extra_flags=spec.extra_flags + (memory if divides_gpu else ()),
            )
            engines[name] = running.enter_context(closing(EngineProcess(spec, out / f"{name}.log")))
            if spec.device == "cuda":  # the next one must see the memory that this one takes
                engines[name].wait_until_ready()
        yield {name: engine.wait_until_ready() for name, engine in engines.items()}


@contextmanager
def open_arms(
    config: Config, policy: nn.Module, task: Task, draft: Path, urls: Mapping[str, str], out: Path
) -> Iterator[dict[str, Arm]]:
    """Opens a session on each arm's engine, and yields them by name. All share `policy`."""
    plain = PlainSession(_config_of(NONE, config, draft), policy, task, urls[NONE])
    arms: dict[str, Arm] = {NONE: plain}
    with ExitStack() as running:
        for name in (FROZEN, ONLINE):
            own = _config_of(name, config, draft)
            arms[name] = running.enter_context(
                Session(own, policy=policy, **task.functions, engines=[urls[name]], out=out / name)
            )
        yield arms
