"""One engine's part in one sync, whether or not it has the plugin."""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError
from sglang_bridge.protocol import Digests, Layout, Role, TargetModelInfo
from sglang_bridge.weights.digest import combined_digest
from sglang_bridge.weights.tensors import Tensors
from sglang_bridge.weights.validate import WeightMismatchError, WeightValidator
from weight_sync.report import EngineReport, TransportName
from weight_sync.transports.broadcast import Sender
from weight_sync.transports.cuda_ipc import GpuBuffer
from weight_sync.transports.file import Staging
from weight_sync.verify import Expectation, OpaqueDigests, ReplicaMismatch

_HISTORY = 256


def model_digest(held: Digests) -> str:
    return combined_digest([*held.shards, *held.opaque.values()])


@dataclass
class EngineState:
    """What is remembered of an engine from one sync to the next."""

    client: EngineClient
    instance: str | None = None
    layouts: dict[Role, Layout] = field(default_factory=dict)
    verified: dict[Role, Digests] = field(default_factory=dict)
    history: dict[str, str] = field(default_factory=dict)
    """A name for each model that it has held, by its fingerprint."""
    restarted: bool = False
    """Since it was last in service."""
    sender: Sender | None = None
    missed_target: bool = False
    silent: bool = False
    """Its last call went unanswered."""

    def remember(self, held: Digests, name: str) -> None:
        self.history.setdefault(model_digest(held), name)
        if len(self.history) > _HISTORY:
            # The first two are what it started with, and comes back with after a restart.
            del self.history[list(self.history)[2]]

    def disconnect(self) -> None:
        if self.sender:
            self.sender.close()
        self.sender = None


@dataclass(frozen=True)
class TransferContext:
    """What all engines share in one sync."""

    device: torch.device
    transport: TransportName | None
    staging: Staging
    gpu_buffer: GpuBuffer


class Updater(ABC):
    """An `EngineError` from any step takes this engine, and no other, out of the sync."""

    served: TargetModelInfo
    staging_dir: Path | None = None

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
    def _naming_mismatches(self, role: Role) -> Iterator[None]:
        try:
            yield
        except WeightMismatchError as error:
            raise EngineError(
                f"The {role} does not fit {self.client.url}: {error}. Push a whole {role} of the "
                "architecture that the engine was started with."
            ) from None

    async def check(self, role: Role, bucket: Tensors, peak_of: dict[str, float]) -> None:
        with self._naming_mismatches(role):
            self._validators[role].check(bucket, peak_of, strict=True)

    async def check_complete(self, role: Role, names: Collection[str]) -> None:
        with self._naming_mismatches(role):
            self._validators[role].check_complete(names)

    async def _pause(self) -> None:
        if self._paused_at is None:
            self._paused_at = time.perf_counter()
            await self.client.pause()

    async def _resume(self) -> float:
        """Returns how long we kept the engine paused."""
        await self.client.resume()
        return time.perf_counter() - self._paused_at if self._paused_at else 0.0

    @abstractmethod
    def needs_update(self, expected: Expectation) -> bool: ...

    @abstractmethod
    async def connect(self, context: TransferContext) -> None: ...

    @abstractmethod
    async def send(self, role: Role, bucket: Tensors) -> None: ...

    @abstractmethod
    async def commit(self, expected: Mapping[Role, Expectation], version: str | None) -> None:
        """Loads what is left, and takes the digests."""

    def opaque_target(self) -> OpaqueDigests | None:
        """After `commit`: what only other engines can vouch for."""
        return None

    @abstractmethod
    async def release(self, mismatch: ReplicaMismatch | None = None) -> EngineReport:
        """Resumes the engine if it may serve."""

    @abstractmethod
    async def abort(self) -> bool:
        """After a failure: resumes the engine if we changed nothing. False if it stays paused."""
