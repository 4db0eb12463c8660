"""The benchmark's three arms: no draft, a frozen draft and an online draft, one engine each.

The frozen arm drafts as a stock stack does, and the online arm as the config says.
"""

from collections.abc import Iterable, Iterator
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
_STOCK = DraftingSettings().model_dump()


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


@contextmanager
def open_arms(
    config: Config, policy: nn.Module, task: Task, draft: Path, key: str | None, out: Path
) -> Iterator[dict[str, Arm]]:
    """Starts an engine and a session for each arm, and yields them by name. All share `policy`."""
    config = with_overrides(config, wandb={"mode": "disabled"}, rollout={"workers": 0})
    # `time_share` is a share of wall time, of which the other arms take about half.
    shares = {FROZEN: 0.0, ONLINE: config.draft.time_share / 2}
    kind = kind_to_train(config.draft.kind)
    arms: dict[str, Arm] = {}
    with ExitStack() as running:
        for name in ARMS:
            drafting = config if name == ONLINE else with_overrides(config, engine=_STOCK)
            spec = engine_spec(drafting, local_folder(config.model_name), draft, key, kind=kind)
            memory = ("--mem-fraction-static", f"{_GPU_FRACTIONS[name]:.3f}")
            divides_gpu = spec.device == "cuda" and not find_flag(config.engine.flags, memory[:1])
            spec = replace(
                spec,
                draft=None if name == NONE else draft,
                adaptive_steps=name == ONLINE,
                extra_flags=spec.extra_flags + (memory if divides_gpu else ()),
            )
            engine = running.enter_context(closing(EngineProcess(spec, out / f"{name}.log")))
            url = engine.wait_until_ready()
            if name == NONE:
                arms[name] = PlainSession(config, policy, task, url)
                continue
            arm_config = with_overrides(
                config, draft={"kind": kind.name, "path": str(draft), "time_share": shares[name]}
            )
            arms[name] = running.enter_context(
                Session(arm_config, policy=policy, **task.functions, engines=[url], out=out / name)
            )
        yield arms
