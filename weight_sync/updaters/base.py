"""The interface of an updater, and the state that is kept about an engine between syncs."""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError
from sglang_bridge.protocol import Digests, Layout, Role, Shard, TargetModelInfo
from sglang_bridge.weights.digest import combined_digest
from sglang_bridge.weights.tensors import Tensors
from sglang_bridge.weights.validate import WeightMismatchError, WeightValidator
from weight_sync.delta import DeltaEncoder
from weight_sync.report import EngineReport, TransportName
from weight_sync.transports.broadcast import BroadcastTransport, Groups
from weight_sync.transports.cuda_ipc import GpuBuffer
from weight_sync.transports.file import Staging
from weight_sync.verify import Expectation, OpaqueDigests, ReplicaMismatch

NO_OWN_DRAFT = "has no draft that this one can replace. Restart it with one of this kind and shape."
_HISTORY = 256
_CPU = torch.device("cpu")


def model_digest(digests: Digests) -> str:
    """Returns one digest for a whole model, including its opaque parameters."""
    return combined_digest([*digests.shards, *digests.opaque.values()])


@dataclass
class EngineState:
    """What is remembered of an engine from one sync to the next."""

    client: EngineClient
    instance: str | None = None
    """The engine's `Handshake.instance` when it was last seen."""
    layouts: dict[Role, Layout] = field(default_factory=dict)
    verified: dict[Role, Digests] = field(default_factory=dict)
    """The digests of each model after its last successful sync."""
    first_draft: Digests | None = None
    """The digests of its own draft when this instance was first seen."""
    history: dict[str, str] = field(default_factory=dict)
    """A description of each model that the engine has held, by its `model_digest`."""
    restarted: bool = False
    """Whether the engine has restarted since it was last in service."""
    signature: str | None = None
    """The `Source.signature` of the target that it last took."""
    missed_target: bool = False
    """Whether the engine may lack the latest target, and so needs a sync with one to serve."""
    unresponsive: bool = False
    """Whether the engine's last call went unanswered."""
    lacks_nccl: bool = False
    """Whether NCCL has failed to connect it since it last started."""

    def remember(self, digests: Digests, name: str) -> None:
        """Adds a model to `history`, so that a later drift back to it can be described."""
        self.history.setdefault(model_digest(digests), name)
        if len(self.history) > _HISTORY:
            # Keep the first two: the models that it started with, and reloads on a restart.
            del self.history[list(self.history)[2]]


@dataclass(frozen=True)
class TransferContext:
    """How a trainer sends weights, and what all its engines share for that from sync to sync."""

    transport: TransportName | None
    engines_are_idle: bool
    bucket_bytes: int
    encoder: DeltaEncoder | None
    device: torch.device = _CPU
    """Where the weights of the present sync are."""
    staging: Staging = field(default_factory=Staging)
    groups: Groups = field(default_factory=Groups)
    gpu_buffer: GpuBuffer = field(default_factory=GpuBuffer)


class Updater(ABC):
    """The steps of one sync on one engine.

    An `EngineError` from any step takes this engine, and no other, out of the sync.
    """

    served: TargetModelInfo
    staging_dir: Path | None = None
    broadcast: BroadcastTransport | None = None
    """The transport, once it is chosen, if other engines can share it."""
    streams = True
    """Whether the engine is paused from the first bucket on. It is known after `connect`."""

    def __init__(self, engine: EngineState, layouts: Mapping[Role, Layout]) -> None:
        self.engine = engine
        self.client = engine.client
        self.layouts = layouts
        self._validators = {role: WeightValidator(layout) for role, layout in layouts.items()}
        self._paused_at: float | None = None

    @property
    def is_paused(self) -> bool:
        return self._paused_at is not None

    @contextmanager
    def _mismatch_as_engine_error(self, role: Role) -> Iterator[None]:
        try:
            yield
        except WeightMismatchError as error:
            raise EngineError(
                f"The {role} does not fit {self.client.url}: {error}. Push a whole {role} of the "
                "architecture that the engine was started with."
            ) from None

    async def check(self, role: Role, bucket: Tensors, peak_of: Mapping[str, float]) -> None:
        """Raises `EngineError` if a tensor in the bucket does not match this engine's model."""
        with self._mismatch_as_engine_error(role):
            self._validators[role].check(bucket, peak_of, strict=True)

    async def check_complete(self, role: Role, names: Collection[str]) -> None:
        """Raises `EngineError` if `names` lacks a tensor that this engine's model needs."""
        with self._mismatch_as_engine_error(role):
            self._validators[role].check_complete(names)

    async def _pause(self) -> None:
        if self._paused_at is None:
            self._paused_at = time.perf_counter()
            await self.client.pause()

    async def _resume(self) -> float:
        """Resumes the engine, and returns how many seconds this sync kept it paused."""
        await self.client.resume()
        return time.perf_counter() - self._paused_at if self._paused_at else 0.0

    def needs_update(self, expected: Expectation) -> bool:
        """Returns whether any of the expected model has to be sent to this engine."""
        return True

    def holds(self, role: Role, digests: Mapping[Shard, str]) -> bool:
        """Returns whether the engine had these digests at the handshake, and nothing unknown."""
        return False

    def close(self) -> None:  # noqa: B027 (only some updaters have something to close)
        """Drops any connection after a failure, without waiting for the engine."""

    @abstractmethod
    async def connect(self, context: TransferContext) -> None:
        """Chooses and sets up a transport, unless this sync already has one."""

    async def join(self, context: TransferContext) -> None:  # noqa: B027 (only some have a choice)
        """Connects an NCCL group that specroll chose, or else changes to the next transport."""

    @abstractmethod
    async def send(self, role: Role, bucket: Tensors) -> None:
        """Sends one bucket, which may pause the engine."""

    @abstractmethod
    async def commit(self, expected: Mapping[Role, Expectation], version: str | None) -> None:
        """Ends the push: loads what is left, sets the weight version, and fetches any digests."""

    def opaque_target(self) -> OpaqueDigests | None:
        """Returns, after `commit`, any opaque target digests to compare with other engines."""
        return None

    @abstractmethod
    async def release(self, mismatch: ReplicaMismatch | None = None) -> EngineReport:
        """Resumes the engine if it may serve, and returns its report.

        `mismatch` says how its opaque tensors differ from those of other engines.
        """

    @abstractmethod
    async def abort(self) -> bool:
        """Resumes the engine after a failure, if no weight changed. False means it stays paused."""
