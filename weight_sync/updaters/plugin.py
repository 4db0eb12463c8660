"""The transaction with an engine that has the plugin: stage, pause, load, verify, resume."""

import math
import uuid
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from sglang_bridge.errors import EngineError
from sglang_bridge.protocol import (
    Done,
    FolderQuery,
    Handshake,
    Role,
    UpdateWeightsRequest,
    WeightBucket,
    WeightDigests,
)
from sglang_bridge.weights.cuda_ipc import gpu_uuid
from sglang_bridge.weights.digest import Drift, combined_digest
from sglang_bridge.weights.tensors import Tensors, dtype_named
from weight_sync.report import EngineReport, TransportName, Verdict, abbreviated
from weight_sync.transports.base import NEEDS, Transport, usable_transports
from weight_sync.transports.broadcast import BroadcastTransport, Sender
from weight_sync.transports.cuda_ipc import CudaIpcTransport
from weight_sync.transports.file import FileTransport
from weight_sync.updaters.base import EngineState, TransferContext, Updater, model_digest
from weight_sync.verify import (
    Expectation,
    OpaqueDigests,
    ReplicaMismatch,
    drift_between,
    drift_from,
)


class PluginUpdater(Updater):
    def __init__(
        self,
        engine: EngineState,
        handshake: Handshake,
        before: WeightDigests,
        roles: Collection[Role],
    ) -> None:
        super().__init__(engine, {role: engine.layouts[role] for role in roles})
        self.served = handshake.served
        self.staging_dir = Path(handshake.staging_dir) if handshake.staging_dir else None
        self._handshake = handshake
        self._before = self._after = before
        self._wanted: dict[Role, list[str]] = {}
        self._name = uuid.uuid4().hex
        self._transport_name: TransportName | None = None
        self._transport: Transport | None = None
        self._sent: set[Role] = set()
        self._version: str | None = None

    @classmethod
    async def open(
        cls, engine: EngineState, handshake: Handshake, roles: Collection[Role]
    ) -> "PluginUpdater":
        client = engine.client
        if not handshake.reaches_all_ranks:
            raise EngineError(
                f"{client.url} uses pipeline or data parallelism, so some of its ranks cannot be "
                "verified. Use tensor parallelism, and several engines."
            )
        if "draft" in roles and handshake.draft_steps is None:
            raise EngineError(
                f"{client.url} has no EAGLE3 draft. Restart it with one of this shape."
            )
        if handshake.instance != engine.instance:
            layouts = await client.layouts()
            if layouts != engine.layouts and engine.verified:  # so its digests cannot be compared
                engine.missed_target |= "target" in engine.verified
                engine.verified = {}
            engine.restarted = engine.instance is not None
            engine.layouts, engine.instance = layouts, handshake.instance
        if engine.missed_target and "target" not in roles:
            raise EngineError(f"{client.url} does not hold the last target. Sync that too.")
        before = await client.weight_digests()
        for held in () if engine.history else before.roles.values():
            engine.remember(held, "the one that it held before the first sync")
        if before.in_mid_push and "target" not in roles and not before.unproved:
            raise EngineError(
                f"Another client is pushing to {client.url}, or died while it was. Wait for it to "
                "resume the engine, or sync a target too."
            )
        return cls(engine, handshake, before, roles)

    def needs_update(self, expected: Expectation) -> bool:
        layout, held = self.layouts[expected.role], self._before.roles[expected.role]
        in_doubt = bool(layout.opaque) or expected.role in self._before.unproved
        in_doubt |= expected.role == "target" and self._before.in_mid_push
        return in_doubt or held.shards != expected.digests(layout)

    async def _shared_folder(self, context: TransferContext) -> Path | None:
        shards = {s.name: s for layout in self.layouts.values() for s in layout.shards}.values()
        size = sum(math.prod(s.full_shape) * dtype_named(s.dtype).itemsize for s in shards)
        size *= 2  # the trainer's float32 is twice the engine's bf16
        size += sum(layout.opaque_bytes for layout in self.layouts.values())
        folder = self.staging_dir and context.staging.claim(self.staging_dir, size)
        # Another host can have a folder of the same name.
        if folder and (await self.client.ask(FolderQuery(folder=str(folder)), Done)).done:
            return folder
        return None

    async def connect(self, context: TransferContext) -> None:
        if self._transport:
            return
        engine, ranks, folder = (
            self.engine,
            self._handshake.ranks,
            await self._shared_folder(context),
        )
        gpu = gpu_uuid(context.device) if context.device.type == "cuda" else None
        usable = usable_transports(gpu, ranks, shares_folder=folder is not None)
        self._transport_name = name = context.transport or usable[0]
        if name not in usable:
            raise EngineError(
                f"The {name} transport to {self.client.url} needs {NEEDS[name]}. "
                f"Use {usable[0]}, or leave the choice to specroll."
            )
        if name == "cuda-ipc":
            self._transport = CudaIpcTransport(context.gpu_buffer, len(ranks))
        elif name == "file":
            assert folder
            self._transport = FileTransport(self.client, context.staging, folder)
        else:
            joined = engine.sender and (
                engine.sender.join_request.group,
                engine.sender.join_request.backend,
            )
            if engine.sender is None or joined != (self._handshake.group, name):
                engine.disconnect()
                engine.sender = await Sender.connect(
                    self.client,
                    name,
                    context.device,
                    len(ranks),
                    lambda join: self.client.ask(join, Done),
                )
            self._transport = BroadcastTransport(engine.sender)

    async def _update_weights(
        self,
        *parcels: WeightBucket,
        seals: dict[Role, str] | None = None,
        version: str | None = None,
    ) -> WeightDigests:
        await self._pause()
        delivery = UpdateWeightsRequest(push=self._name, parcels=list(parcels), seals=seals)
        return await self.client.update_weights(delivery, len(self._handshake.ranks), version)

    async def send(self, role: Role, bucket: Tensors) -> None:
        assert self._transport
        self._sent.add(role)
        await self._transport.send(role, bucket, self._update_weights)

    def _drift(self, role: Role) -> Drift | None:
        verified, held = self.engine.verified.get(role), self._before.roles.get(role)
        if verified is None or held is None or role in self._before.unproved:
            return None
        drift = drift_between(role, self.engine.layouts[role], verified, held)
        return drift and replace(drift, equals=self.engine.history.get(model_digest(held)))

    def _unloaded(self) -> tuple[Drift, ...]:
        found = (
            drift_from(role, self.layouts[role], digests, self._after.roles[role])
            for role, digests in self._wanted.items()
        )
        return tuple(replace(drift, after_push=True) for drift in found if drift)

    def _fault(self) -> str | None:
        url, after = self.client.url, self._after
        for unloaded in self._unloaded():
            names = abbreviated(unloaded.tensors)
            return f"The {unloaded.role} pushed to {url} differs from the trainer's in {names}."
        if after.unproved:
            return f"An earlier push left the {after.unproved[0]} in {url} unproved. Sync that too."
        if "target" not in self._wanted and (drift := self._drift("target")):
            names = abbreviated([f"target:{name}" for name in drift.tensors])
            return f"The target in {url} has changed, in {names}. Sync that too."
        return None

    async def commit(self, expected: Mapping[Role, Expectation], version: str | None) -> None:
        self._version = version
        self._wanted = {
            role: expected[role].digests(layout) for role, layout in self.layouts.items()
        }
        if self._transport or version is not None:
            parcels = await self._transport.flush() if self._transport else []
            # What was equal a moment ago, and is not written, need not be digested in the pause.
            seals = {role: combined_digest(self._wanted[role]) for role in self._sent}
            held = await self._update_weights(*parcels, seals=seals, version=version)
            self._after = held.model_copy(update={"roles": self._before.roles | held.roles})

    def opaque_target(self) -> OpaqueDigests | None:
        if "target" not in self.layouts or not self.layouts["target"].opaque or self._fault():
            return None
        hardware = [rank.hardware for rank in self._handshake.ranks]
        kind = f"{self._handshake.sglang_version} {hardware} {self.layouts['target']}"
        return OpaqueDigests(kind, self._after.roles["target"].opaque)

    async def release(self, mismatch: ReplicaMismatch | None = None) -> EngineReport:
        url, fault = self.client.url, self._fault()
        if mismatch and mismatch.in_minority:
            fault = f"The target in {url} differs from that of most engines in {mismatch.tensor}."
            await self._update_weights(seals={"target": "outvoted"})  # which the engine remembers
        # A draft that this sync leaves alone is not restored, and is no reason to stop serving.
        roles = [role for role in self._before.roles if role == "target" or role in self._wanted]
        drifts = tuple(filter(None, map(self._drift, roles)))
        drifts = self._unloaded() or drifts
        seen = partial(EngineReport, url, drifts=drifts, restarted=self.engine.restarted)
        if fault:
            await self._pause()
            problem = f"{fault} The engine stays paused until a sync succeeds."
            return seen(Verdict.WRONG, problem, self._transport_name)
        pause_s = await self._resume()
        self.engine.restarted = False
        for role in self._wanted:
            self.engine.verified[role] = held = self._after.roles[role]
            which = "an earlier sync" if self._version is None else f"sync {self._version}"
            self.engine.remember(held, f"the one from {which}")
        report = seen(Verdict.VERIFIED, None, self._transport_name, pause_s)
        if not (opaque := [name for layout in self.layouts.values() for name in layout.opaque]):
            return report
        problem = f"{url} holds {abbreviated(opaque)} in a form that cannot be compared."
        if mismatch:
            problem += (
                f" Engines differ in {mismatch.tensor}, with no majority to say which is right."
            )
        return replace(report, verdict=Verdict.UNVERIFIABLE, problem=problem)

    async def abort(self) -> bool:
        if not self.is_paused:
            return True
        held = await self._update_weights(seals={})
        if (
            held.unproved
            or held.in_mid_push
            or self._before.in_mid_push
            or self.engine.missed_target
        ):
            return False
        await self._resume()
        return True
