"""Diagnoses running engines for `specroll doctor`, and repairs what a push can fix."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from pathlib import Path

import torch

from draft import Draft, DraftError
from draft.capture.hf import HuggingFaceTarget
from sglang_bridge.client import EngineClient
from sglang_bridge.engine_status import server_info
from sglang_bridge.errors import EngineError
from sglang_bridge.liveness import liveness
from sglang_bridge.probe import Probe, general_prompts
from sglang_bridge.protocol import Digests, DraftWeights, Layout, Role
from sglang_bridge.seed_check import check_seeds
from specroll.console import silence_transformers
from specroll.hub import load_model
from specroll.monitor.alarms import WEIGHT_FAULTS, Alarm
from specroll.monitor.collect import examine
from specroll.monitor.diagnose import EngineHealth, diagnose
from specroll.trainer.distill import read_features
from specroll.trainer.packing import HuggingFacePacker
from specroll.trainer.predict_accept import drafting_of, predicted_counts, probe_episodes
from specroll_core.target_folder import TargetFolder
from weight_sync import SyncError, WeightSync
from weight_sync.report import describe_opaque
from weight_sync.verify import against_majority, compare, has_no_majority

_LOOK_EVERY_S, _MAX_WAIT_S = 12.0, 180.0
"""How often a slow engine is asked whether it is stopped or paused, and for how long."""
_MAX_PREDICTED_BYTES = 2**30
"""The largest target for which accept length is predicted. More would take minutes on a CPU."""


@dataclass(eq=False)
class _EngineCheck:
    """Collects the evidence about one engine, for as long as it is seen to work."""

    engine: EngineClient
    health: EngineHealth
    probe: Probe | None = None
    replies: Sequence[list[int]] = ()
    weights: dict[Role, tuple[Layout, Digests]] = field(default_factory=dict)
    has_answered: bool = False

    async def _run(self) -> None:
        health = self.health
        with suppress(EngineError):  # `examine` records the cause
            self.probe = Probe(await general_prompts(self.engine))
            self.has_answered = bool(await server_info(self.engine))
        # Digests come first: a paused engine still returns them, and they show why it is paused.
        with suppress(EngineError):
            layouts, digests = await self.engine.layouts(), await self.engine.weight_digests()
            self.weights = {role: (layouts[role], digests.roles[role]) for role in digests.roles}
            health.has_stale_cache = digests.stale_cache
            if digests.unverified:
                health.problem = f"a push of its {digests.unverified[0]} failed or was cut off"
        self.replies = await examine(self.engine, health, self.probe, check_grammars=True)
        info = health.status.info if health.status else None
        if self.replies and self.probe and info and info.specroll_reproducible:
            with suppress(EngineError):  # the probe has shown that it works
                health.seeds = await check_seeds(
                    self.engine, self.probe.token_prompts, is_float32=info.is_float32
                )

    async def run(self) -> None:
        health, running, looks = self.health, asyncio.ensure_future(self._run()), 0
        try:
            while not (await asyncio.wait([running], timeout=_LOOK_EVERY_S))[0]:
                state, looks = await liveness(self.engine.url), looks + 1
                is_late = looks * _LOOK_EVERY_S >= _MAX_WAIT_S
                if running.done():
                    break
                if state.stopped or state.is_paused:
                    health.problem = health.problem or state.stopped or "it is paused"
                elif is_late and self.has_answered:
                    health.busy = f"its checks were still waiting after {_MAX_WAIT_S:g} s"
                elif is_late:
                    health.problem = f"its scheduler did not answer within {_MAX_WAIT_S:g} s"
                if health.problem or health.busy:
                    return
            running.result()
        finally:
            running.cancel()


@dataclass(frozen=True)
class HealthReport:
    """The evidence about each engine, and the alarms that follow from it."""

    fleet: list[EngineHealth]
    alarms: list[Alarm]


class Doctor:
    """Compares running engines with a given model and draft, or else with each other."""

    def __init__(
        self, engines: Sequence[EngineClient], model: Path | None, draft: Draft | None
    ) -> None:
        self._engines = engines
        self._model = model
        self._draft = draft
        self._algorithm = draft.algorithm if draft else None

    def _compare(
        self, role: Role, given: Path | Draft | None, checks: Sequence[_EngineCheck]
    ) -> None:
        """Records how each engine's target or draft differs from the given or the majority's."""
        holders = [check.health for check in checks if role in check.weights]
        engines = [check.weights[role] for check in checks if role in check.weights]
        if not (holders and holders[0].handshake):
            return
        if given is None:
            drifts = against_majority(role, engines)
            for health in compress(holders, has_no_majority(engines, drifts)):
                health.disagrees_on = role
        else:
            drifts = compare(role, given, holders[0].handshake.served, engines)
        for health, (layout, _), drift in zip(holders, engines, drifts, strict=True):
            if drift:
                health.drifts = [*health.drifts, drift]
            elif role == "draft" and given is not None:
                health.draft_is_verified = True
            if given is not None and layout.opaque:
                health.unverifiable = f"in its {role}, {describe_opaque([layout])}"

    def _given_draft(self, algorithm: str, weights: DraftWeights) -> Path | Draft | None:
        """Returns what an engine's draft must equal, or None if only other engines can tell."""
        if weights == "in_target":
            return self._model if self._model and TargetFolder(self._model).has_mtp else None
        return self._draft if algorithm == self._algorithm else None

    @cached_property
    def _target(self) -> HuggingFaceTarget | None:
        """The target on the CPU, or None if it is too large or the model or draft is not given."""
        if not (self._model and self._draft):
            return None
        if sum(f.stat().st_size for f in self._model.glob("*.safetensors")) > _MAX_PREDICTED_BYTES:
            return None
        silence_transformers()
        return HuggingFaceTarget(load_model(self._model, torch.float32))

    def _predict(self, check: _EngineCheck) -> None:
        """Records the expected probe result of an engine whose draft is verified."""
        health = check.health
        drafting = drafting_of(health.handshake) if health.handshake else None
        if health.drifts or not (
            health.draft_is_verified and check.probe and drafting and self._draft
        ):
            return
        with suppress(DraftError):  # some drafts are served, but cannot be run here
            if check.replies and check.probe.token_prompts and (target := self._target):
                episodes = probe_episodes(check.probe.token_prompts, check.replies)
                packer = HuggingFacePacker(target.model, False)
                layers = target.layers_for(self._draft.config)
                features = read_features(packer, layers, episodes)
                health.expected = predicted_counts(features, target, self._draft, drafting)

    async def examine(self) -> HealthReport:
        """Checks all engines and returns the findings."""
        checks = [
            _EngineCheck(engine, EngineHealth(engine.url, needed_algorithm=self._algorithm))
            for engine in self._engines
        ]
        await asyncio.gather(*(check.run() for check in checks))
        with_plugin, by_draft = [], defaultdict(list)
        for check in checks:
            health = check.health
            if health.handshake:
                with_plugin.append(check)
                if draft := health.handshake.draft:
                    by_draft[draft.algorithm, draft.weights].append(check)
            elif health.status and (self._model or self._draft):
                health.unverifiable = str(health.status.plugin)
        self._compare("target", self._model, with_plugin)
        for (algorithm, weights), alike in by_draft.items():
            self._compare("draft", self._given_draft(algorithm, weights), alike)
        for check in with_plugin:
            self._predict(check)
        fleet = [check.health for check in checks]
        return HealthReport(fleet, diagnose(fleet, synced=False))

    async def repair(self, before: HealthReport) -> HealthReport:
        """Pushes to the engines that need it, checks all again, and returns the new findings."""
        repairable = (*WEIGHT_FAULTS, "out-of-service")
        urls = [alarm.engine for alarm in before.alarms if alarm.name in repairable]
        if not urls:
            return before
        with suppress(SyncError):  # the second check reports what is still wrong
            await WeightSync(urls).sync(target=self._model, draft=self._draft)
        after = await self.examine()
        unhealthy = {
            alarm.engine
            for alarm in after.alarms
            if alarm.name in (*repairable, "draft-not-running")
        }
        repaired = [
            replace(alarm, repaired=True)
            for alarm in before.alarms
            if alarm.name in repairable and alarm.engine not in unhealthy
        ]
        return HealthReport(after.fleet, repaired + after.alarms)
