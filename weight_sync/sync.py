"""One transaction per engine: stage, pause, push, verify, resume."""

import asyncio
import os
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from draft import Draft
from sglang_bridge.client import EngineClient
from sglang_bridge.protocol import ADMIN_KEY_VARIABLE, STAGING_DIR_VARIABLE, Holdings, Role
from weight_sync.sources import target_tensors
from weight_sync.staging import Staging
from weight_sync.verdict import EngineReport, Expectation, SyncError, Verdict


class _Engine:
    """One engine, and what has been proved about it."""

    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._proved: dict[Role, Holdings] = {}
        self._in_doubt: set[Role] = set()

    async def _holdings(self) -> dict[Role, Holdings]:
        held = await self._client.holdings()
        return {"target": held.target, **({"draft": held.draft} if held.draft else {})}

    async def staging_dir(self) -> Path:
        folder = (await self._client.handshake()).staging_dir
        if folder is None or not Path(folder).is_dir():
            raise SyncError(
                f"{self._client.url} has no staging folder on this host. Start it with `specroll "
                f"serve`, or with {STAGING_DIR_VARIABLE} set to a folder that both sides see."
            )
        return Path(folder)

    async def plan(self, wanted: list[Expectation], staging: Staging, folder: Path) -> "_Plan":
        held, files, drifted = await self._holdings(), {}, set()
        for model in wanted:
            role = model.role
            model.check_fits(self._client.url, held.get(role))
            # Comparing also computes the expected digests, which keeps that out of the pause.
            stale = model.differences(held[role]) or held[role].opaque
            if stale or role == "target":  # the target's push carries the version label
                files[role] = staging.stage(role, model.tensors, folder)
            if role in self._proved:
                changed = set(held[role].digests) - set(self._proved[role].digests)
                drifted |= {f"{role}:{shard.name}" for shard, _ in changed}
        return _Plan(self, files, tuple(sorted(drifted)))

    async def apply(
        self, plan: "_Plan", wanted: list[Expectation], version: int | None
    ) -> EngineReport:
        client, roles = self._client, {model.role for model in wanted}
        self._in_doubt |= roles
        self._proved = {role: held for role, held in self._proved.items() if role not in roles}
        paused_at = time.perf_counter()
        await client.pause()
        async with client.updating():
            for role, file in plan.files.items():
                labelled = role == "target" and version is not None
                await client.push(role, file, str(version) if labelled else None)
        held = await self._holdings()
        if wrong := [name for model in wanted for name in model.differences(held[model.role])]:
            raise SyncError(
                f"After the push, {len(wrong)} tensors in {client.url} differ from the trainer's, "
                f"the first being {wrong[0]}. The engine stays paused; sync again or restart it."
            )
        self._proved |= {role: held[role] for role in roles}
        self._in_doubt -= roles
        if self._in_doubt:
            raise SyncError(
                f"{client.url} stays paused, because the last sync of its {min(self._in_doubt)} "
                "failed. Sync that too."
            )
        await client.resume()
        opaque = any(held[role].opaque for role in roles)
        verdict = Verdict.UNVERIFIABLE if opaque else Verdict.VERIFIED
        return EngineReport(client.url, verdict, time.perf_counter() - paused_at, plan.drifted)


@dataclass(frozen=True)
class _Plan:
    """What one engine needs, worked out before any engine is paused."""

    engine: _Engine
    files: dict[Role, Path]
    drifted: tuple[str, ...]


class WeightSync:
    """Keeps the engines at `urls` in step with a trainer on the same host."""

    def __init__(self, urls: Sequence[str], *, admin_key: str | None = None) -> None:
        admin_key = admin_key or os.environ.get(ADMIN_KEY_VARIABLE)
        self._engines = [_Engine(EngineClient(url, admin_key)) for url in urls]

    async def sync(
        self,
        *,
        target: nn.Module | str | Path | None = None,
        draft: Draft | None = None,
        version: int | None = None,
    ) -> list[EngineReport]:
        """Push a Hugging Face model or checkpoint folder, a draft, or both, and verify them.

        `version` becomes the label of what the target generates. A draft that an engine already
        holds is not sent. An engine that fails stays paused, so it serves nothing until a later
        sync succeeds. The others finish before this raises.
        """
        wanted = []
        if target is not None:
            wanted.append(Expectation("target", target_tensors(target)))
        if draft is not None:
            wanted.append(Expectation("draft", draft.tensors()))
        if not wanted:
            raise ValueError("There is nothing to sync. Give a target, a draft, or both.")
        folders = {engine: await engine.staging_dir() for engine in self._engines}
        with closing(Staging(folders.values())) as staging:
            plans = [await engine.plan(wanted, staging, at) for engine, at in folders.items()]
            outcomes = await asyncio.gather(
                *(plan.engine.apply(plan, wanted, version) for plan in plans),
                return_exceptions=True,
            )
        reports = []
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
            reports.append(outcome)
        return reports
