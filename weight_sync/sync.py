"""One transaction per engine: stage, pause, push, verify, resume."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from draft import Draft
from sglang_bridge.client import EngineClient
from sglang_bridge.protocol import STAGING_DIR_VARIABLE, Holdings, Role
from weight_sync.staging import Staging
from weight_sync.verdict import EngineReport, Expectation, SyncError, Verdict


@dataclass(frozen=True)
class _Plan:
    """What one engine needs, worked out before any engine is paused."""

    engine: EngineClient
    files: dict[Role, Path]
    drifted: tuple[str, ...]


async def _holdings(engine: EngineClient) -> dict[Role, Holdings]:
    held = await engine.holdings()
    return {"target": held.target, "draft": held.draft} if held.draft else {"target": held.target}


class WeightSync:
    """Keeps the engines at `urls` in step with a trainer on the same host."""

    def __init__(self, urls: Sequence[str]) -> None:
        self._engines = [EngineClient(url) for url in urls]
        self._proved: dict[str, dict[Role, Holdings]] = {}

    async def sync(
        self, *, target: nn.Module | None = None, draft: Draft | None = None, version: int = 0
    ) -> list[EngineReport]:
        """Push a Hugging Face model, labelled `version`, a draft, or both, and verify them.

        A draft that an engine already holds is not sent. An engine that fails stays paused, so
        it serves nothing until a later sync succeeds. The others finish before this raises.
        """
        wanted = []
        if target is not None:
            tensors = {name: parameter.detach() for name, parameter in target.named_parameters()}
            wanted.append(Expectation("target", tensors))
        if draft is not None:
            wanted.append(Expectation("draft", draft.tensors()))
        with closing(Staging()) as staging:
            plans = [await self._plan(engine, wanted, staging) for engine in self._engines]
            outcomes = await asyncio.gather(
                *(self._apply(plan, wanted, version) for plan in plans), return_exceptions=True
            )
        reports = []
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
            reports.append(outcome)
        return reports

    async def _plan(
        self, engine: EngineClient, wanted: list[Expectation], staging: Staging
    ) -> _Plan:
        folder = (await engine.handshake()).staging_dir
        if folder is None or not Path(folder).is_dir():
            raise SyncError(
                f"{engine.url} has no staging folder on this host. Start it with `specroll serve`, "
                f"or with {STAGING_DIR_VARIABLE} set to a folder that both sides see."
            )
        held, proved = await _holdings(engine), self._proved.get(engine.url, {})
        files, drifted = {}, set()
        for model in wanted:
            role = model.role
            model.check_fits(engine.url, held.get(role))
            # Comparing also computes the expected digests, which keeps that out of the pause.
            stale = model.differences(held[role]) or held[role].opaque
            if stale or role == "target":  # the target's push carries the version label
                files[role] = staging.stage(role, model.tensors, Path(folder))
            if role in proved:
                changed = set(held[role].digests) - set(proved[role].digests)
                drifted |= {f"{role}:{shard.name}" for shard, _ in changed}
        return _Plan(engine, files, tuple(sorted(drifted)))

    async def _apply(self, plan: _Plan, wanted: list[Expectation], version: int) -> EngineReport:
        engine = plan.engine
        self._proved.pop(engine.url, None)
        paused_at = time.perf_counter()
        await engine.pause()
        async with engine.updating():
            for role, file in plan.files.items():
                await engine.push(role, file, str(version) if role == "target" else None)
        held = await _holdings(engine)
        if wrong := [name for model in wanted for name in model.differences(held[model.role])]:
            raise SyncError(
                f"After the push, {len(wrong)} tensors in {engine.url} differ from the trainer's, "
                f"the first being {wrong[0]}. The engine stays paused; sync again or restart it."
            )
        await engine.resume()
        self._proved[engine.url] = held
        opaque = any(held[model.role].opaque for model in wanted)
        verdict = Verdict.UNVERIFIABLE if opaque else Verdict.VERIFIED
        return EngineReport(engine.url, verdict, time.perf_counter() - paused_at, plan.drifted)
