"""Syncs an engine that has the plugin: stage, pause, load, verify, resume."""

import logging
import math
import time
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
    Shard,
    UpdateWeightsRequest,
    WeightBucket,
    WeightDigests,
)
from sglang_bridge.weights.cuda_ipc import gpu_uuid, shares_reliably
from sglang_bridge.weights.digest import Drift, combined_digest
from sglang_bridge.weights.tensors import Tensors, dtype_named
from weight_sync.report import EngineReport, TransportName, Verdict, abbreviated, describe_opaque
from weight_sync.transports.base import REQUIREMENTS, Transport, usable_transports
from weight_sync.transports.broadcast import BroadcastTransport, JoinError
from weight_sync.transports.cuda_ipc import CudaIpcTransport
from weight_sync.transports.file import FileTransport
from weight_sync.updaters.base import (
    NO_OWN_DRAFT,
    EngineState,
    TransferContext,
    Updater,
    model_digest,
)
from weight_sync.verify import (
    Expectation,
    OpaqueDigests,
    ReplicaMismatch,
    drift_between,
    drift_from,
    settled,
    unpushed_drift,
)

_log = logging.getLogger(__name__)

_UNLOADABLE = {
    "target": "rearranged {name} for good. Start it from a block-FP8 or unquantised checkpoint, "
    "and without --quantization.",
    "draft": "quantised its {name}. Start it with --speculative-draft-model-quantization unquant.",
}
_MATCHES_NO_DIGEST = "outvoted"
"""Sent as an expected digest, it makes the engine remember that the model is unverified."""


class PluginUpdater(Updater):
    """The updater for an engine with the plugin, whose weights are verified by digest."""

    def __init__(
        self,
        engine: EngineState,
        handshake: Handshake,
        before: WeightDigests,
        roles: Collection[Role],
        digest_s: float,
    ) -> None:
        super().__init__(engine, {role: engine.layouts[role] for role in roles})
        self.served = handshake.served
        self.staging_dir = Path(handshake.staging_dir) if handshake.staging_dir else None
        self._handshake = handshake
        self._before = self._after = before
        self._wanted: dict[Role, list[str]] = {}
        self._push_id = uuid.uuid4().hex
        self._transport_name: TransportName | None = None
        self._transport: Transport | None = None
        self._digest_s, self._sent_bytes, self._draft_s = digest_s, 0, 0.0
        self._sent: set[Role] = set()
        self._version: str | None = None

    @classmethod
    async def open(
        cls, engine: EngineState, handshake: Handshake, roles: Collection[Role]
    ) -> "PluginUpdater":
        """Fetches an engine's layouts and digests, and returns an updater for `roles`.

        It raises `EngineError` if the engine cannot take those models, or needs a target too.
        """
        client = engine.client
        if not handshake.reaches_all_ranks:
            raise EngineError(
                f"Some ranks of {client.url} cannot be verified. Start it without pipeline "
                "parallelism and --enable-dp-attention-local-control-broadcast, and use DP "
                "attention or several engines for data parallelism."
            )
        if "draft" in roles and not handshake.digests_draft("own"):
            raise EngineError(f"{client.url} {NO_OWN_DRAFT}")
        if handshake.instance != engine.instance:
            layouts = await client.layouts()
            if layouts != engine.layouts and engine.verified:  # so its digests cannot be compared
                engine.missed_target |= "target" in engine.verified
                engine.verified = {}
            engine.restarted, engine.signature = engine.instance is not None, None
            engine.layouts, engine.instance = layouts, handshake.instance
            engine.lacks_nccl, engine.first_draft = False, None
        for role in roles:
            if name := engine.layouts[role].unloadable:
                reason = _UNLOADABLE[role].format(name=name)
                raise EngineError(f"{client.url} takes no {role}, because SGLang has {reason}")
        if engine.missed_target and "target" not in roles:
            raise EngineError(f"{client.url} does not hold the last target. Sync that too.")
        if handshake.digests_draft("in_target"):
            roles = [*roles, "draft"]
        started = time.perf_counter()
        # A target that another client looks after, as slime does, is not digested.
        before = await client.weight_digests(list({*roles, *engine.verified, "draft"}))
        if handshake.digests_draft("own"):
            engine.first_draft = engine.first_draft or before.roles["draft"]
        for role in before.roles.keys() - {*engine.verified, *before.unverified}:
            engine.remember(before.roles[role], "the one that it held before the first sync")
        if before.in_mid_push and "target" not in roles and not before.unverified:
            raise EngineError(
                f"Another client is pushing to {client.url}, or died while it was. Wait for it to "
                "resume the engine, or sync a target too."
            )
        return cls(engine, handshake, before, roles, time.perf_counter() - started)

    def _is_known(self, role: Role) -> bool:
        """Returns whether the digests from the handshake say all about a model."""
        before, draft = self._before, self._handshake.draft
        hides_layers = draft and draft.weights != "none" and not draft.is_digested
        if role == "target" and (before.in_mid_push or hides_layers):
            return False
        return not (
            self.layouts[role].opaque or before.roles[role].stale or role in before.unverified
        )

    def needs_update(self, expected: Expectation) -> bool:
        layout, actual = self.layouts[expected.role], self._before.roles[expected.role]
        is_same = actual.shards == settled(expected.digests(layout), actual)
        return not (is_same and self._is_known(expected.role))

    def holds(self, role: Role, digests: Mapping[Shard, str]) -> bool:
        layout, actual = self.layouts[role], self._before.roles[role].shards
        names = {shard.name for shard in digests}
        positions = (at for name in names for at in layout.positions.get(name, ()))
        is_same = all(digests.get(layout.shards[at]) == actual[at] for at in positions)
        return is_same and self._is_known(role)

    async def _shared_folder(self, context: TransferContext) -> Path | None:
        """Returns a staging folder with enough space that trainer and engine both see, if any."""
        size = 0
        for layout in self.layouts.values():
            shards = (layout.shards[at[0]] for at in layout.positions.values())
            size += sum(math.prod(s.full_shape) * dtype_named(s.dtype).itemsize for s in shards)
            size += 2 * layout.opaque_bytes  # which a float32 trainer sends as they are
        folder = self.staging_dir and context.staging.claim(self.staging_dir, size)
        # Another host can have a folder of the same name.
        if folder and (await self.client.ask(FolderQuery(folder=str(folder)), Done)).done:
            return folder
        return None

    async def connect(self, context: TransferContext) -> None:
        if self._transport:
            return
        ranks = self._handshake.ranks
        folder = await self._shared_folder(context)
        gpu = gpu_uuid(context.device) if context.device.type == "cuda" else None
        unreliable: list[TransportName] = ["nccl"] if self.engine.lacks_nccl else []
        if any(rank.gpu and rank.gpu == gpu for rank in ranks) and not shares_reliably():
            unreliable.append("cuda-ipc")
        usable = usable_transports(
            gpu,
            ranks,
            shares_folder=folder is not None,
            is_idle=context.engines_are_idle,
            unreliable=unreliable,
        )
        self._transport_name = name = context.transport or usable[0]
        if name not in usable:
            raise EngineError(
                f"The {name} transport to {self.client.url} needs {REQUIREMENTS[name]}. "
                f"Use {usable[0]}, or leave the choice to specroll."
            )
        if name == "cuda-ipc":
            self._transport = CudaIpcTransport(context.gpu_buffer, context.device, len(ranks))
        elif name == "file":
            assert folder
            self._transport = FileTransport(self.client, context.staging, folder)
            self.streams = False
        else:
            context.groups.check(self.client.url, self._handshake.group, name)
            self._transport = self.broadcast = BroadcastTransport(
                self.client, len(ranks), name, context.device, context.groups
            )

    async def join(self, context: TransferContext) -> None:
        broadcast = self.broadcast
        if not broadcast or broadcast.backend != "nccl" or broadcast.shared or context.transport:
            return
        try:
            await context.groups.sender_for([broadcast])
        except JoinError as error:
            self.engine.lacks_nccl, self._transport, self.broadcast = True, None, None
            await self.connect(context)
            _log.warning(
                "NCCL cannot connect %s, so it gets the slower %s transport. Check that it has the "
                "trainer's NCCL_CUMEM_ENABLE. %s",
                self.client.url,
                self._transport_name,
                error,
            )

    def close(self) -> None:
        if self.broadcast:
            self.broadcast.groups.leave(self.client.url)

    async def _update_weights(
        self,
        *buckets: WeightBucket,
        expected_digests: dict[Role, str] | None = None,
        version: str | None = None,
    ) -> WeightDigests:
        """Pauses the engine, and sends it one request of this push."""
        await self._pause()
        request = UpdateWeightsRequest(
            push=self._push_id, buckets=list(buckets), expected_digests=expected_digests
        )
        return await self.client.update_weights(request, len(self._handshake.ranks), version)

    async def send(self, role: Role, bucket: Tensors) -> None:
        assert self._transport
        self._sent.add(role)
        self._sent_bytes += sum(tensor.nbytes for tensor in bucket.values())
        started = time.perf_counter()
        await self._transport.send(role, bucket, self._update_weights)
        if role == "draft":
            self._draft_s += time.perf_counter() - started

    def _drift(self, role: Role) -> Drift | None:
        """Returns how a model changed between its last successful sync and this handshake."""
        verified, actual = self.engine.verified.get(role), self._before.roles.get(role)
        if verified is None or actual is None or role in self._before.unverified:
            return None
        drift = drift_between(role, self.engine.layouts[role], verified, actual)
        return drift and replace(drift, equals=self.engine.history.get(model_digest(actual)))

    def _drifts_before_push(self) -> tuple[Drift, ...]:
        """Returns how the engine had changed, whether or not this sync has restored that."""
        engine, drifts = self.engine, [self._drift("target")]
        if "draft" in self._wanted:
            drifts.append(self._drift("draft"))
        elif engine.first_draft:  # which is no reason to stop serving
            known = engine.verified.get("draft", engine.first_draft)
            drifts.append(unpushed_drift(engine.layouts["draft"], known, self._before))
        return tuple(filter(None, drifts))

    def _drifts_after_push(self) -> tuple[Drift, ...]:
        """Returns how the synced models still differ from the trainer's after the commit."""
        found = (
            drift_from(role, self.layouts[role], digests, self._after.roles[role])
            for role, digests in self._wanted.items()
        )
        return tuple(replace(drift, after_push=True) for drift in found if drift)

    def _problem(self) -> str | None:
        """Returns why the engine must not serve after the commit, or None if it may."""
        url, after = self.client.url, self._after
        for mismatch in self._drifts_after_push():
            names = abbreviated(mismatch.tensors)
            return f"The {mismatch.role} pushed to {url} differs from the trainer's in {names}."
        if after.stale_cache:
            return f"The prefix cache of {url} is that of an earlier target."
        if after.unverified:
            role = after.unverified[0]
            return f"An earlier push left the {role} in {url} unverified. Sync that too."
        drift = None if "target" in self._wanted else self._drift("target")
        if drift:
            names = abbreviated([f"target:{name}" for name in drift.tensors])
            return f"The target in {url} has changed, in {names}. Sync that too."
        return None

    async def commit(self, expected: Mapping[Role, Expectation], version: str | None) -> None:
        self._version = version
        self._wanted = {
            role: settled(expected[role].digests(layout), self._before.roles[role])
            for role, layout in self.layouts.items()
            if role in expected
        }
        if self._sent or version is not None or self._before.stale_cache:
            buckets = await self._transport.flush() if self._transport else []
            # A model that matched at the handshake, and was not sent, needs no digest in the pause.
            expected_digests = {role: combined_digest(self._wanted[role]) for role in self._sent}
            actual = await self._update_weights(
                *buckets, expected_digests=expected_digests, version=version
            )
            self._after = actual.model_copy(update={"roles": self._before.roles | actual.roles})

    def opaque_target(self) -> OpaqueDigests | None:
        if "target" not in self.layouts or not self.layouts["target"].opaque or self._problem():
            return None
        hardware = [rank.hardware for rank in self._handshake.ranks]
        kind = f"{self._handshake.sglang_version} {hardware} {self.layouts['target'].id}"
        return OpaqueDigests(kind, self._after.roles["target"].opaque)

    async def release(self, mismatch: ReplicaMismatch | None = None) -> EngineReport:
        url, fault = self.client.url, self._problem()
        if mismatch and mismatch.in_minority:
            fault = f"The target in {url} differs from that of most engines in {mismatch.tensor}."
            await self._update_weights(expected_digests={"target": _MATCHES_NO_DIGEST})
        make_report = partial(
            EngineReport,
            url,
            drifts=self._drifts_after_push() or self._drifts_before_push(),
            restarted=self.engine.restarted,
            had_stale_cache=self._before.stale_cache,
            synced_draft="draft" in self._wanted,
            sent_bytes=self._sent_bytes,
            # What was sent is digested once more, and a draft is loaded as well as sent.
            overhead_s=self._digest_s * (1 + ("target" in self._sent)) + 2 * self._draft_s,
        )
        transport = self._transport_name if self._sent else None
        if fault:
            await self._pause()
            problem = f"{fault} The engine stays paused until a sync succeeds."
            return make_report(Verdict.WRONG, problem, transport)
        pause_s = await self._resume()
        self.engine.restarted = False
        for role in self._wanted:
            self.engine.verified[role] = actual = self._after.roles[role]
            which = "an earlier sync" if self._version is None else f"sync {self._version}"
            self.engine.remember(actual, f"the one from {which}")
        report = make_report(Verdict.VERIFIED, None, transport, pause_s)
        opaque = describe_opaque(self.layouts[role] for role in self._wanted)
        if not opaque:
            return report
        problem = f"In {url}, {opaque}. The other tensors are verified."
        if mismatch:
            problem += (
                f" Engines differ in {mismatch.tensor}, with no majority to say which is right."
            )
        return replace(report, verdict=Verdict.UNVERIFIABLE, problem=problem)

    async def abort(self) -> bool:
        if not self.is_paused:
            return True
        actual = await self._update_weights(expected_digests={})
        was_unsound = self._before.in_mid_push or self.engine.missed_target
        if was_unsound or actual.unverified or actual.in_mid_push:
            return False
        await self._resume()
        return True
