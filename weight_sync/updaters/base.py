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
from sglang_bridge.protocol import Digests, Layout, Role, Served
from sglang_bridge.weights.digest import seal
from sglang_bridge.weights.tensors import Tensors
from sglang_bridge.weights.validate import Fit, MisfitError
from weight_sync.report import EngineReport, TransportName
from weight_sync.transports.broadcast import Sender
from weight_sync.transports.cuda_ipc import GpuBuffer
from weight_sync.transports.file import Staging
from weight_sync.verify import Dissent, Expectation, Opaque

_HISTORY = 256


def fingerprint(held: Digests) -> str:
    return seal([*held.shards, *held.opaque.values()])


@dataclass
class Engine:
    """What is remembered of an engine from one sync to the next."""

    client: EngineClient
    instance: str | None = None
    layouts: dict[Role, Layout] = field(default_factory=dict)
    proved: dict[Role, Digests] = field(default_factory=dict)
    history: dict[str, str] = field(default_factory=dict)
    """A name for each model that it has held, by its fingerprint."""
    restarted: bool = False
    """Since it was last in service."""
    sender: Sender | None = None
    missed_target: bool = False
    silent: bool = False
    """Its last call went unanswered."""

    def remember(self, held: Digests, name: str) -> None:
        self.history.setdefault(fingerprint(held), name)
        if len(self.history) > _HISTORY:
            # The first two are what it started with, and comes back with after a restart.
            del self.history[list(self.history)[2]]

    def disconnect(self) -> None:
        if self.sender:
            self.sender.close()
        self.sender = None


@dataclass(frozen=True)
class Means:
    """What all engines share in one sync."""

    device: torch.device
    transport: TransportName | None
    staging: Staging
    gpu_buffer: GpuBuffer


class Push(ABC):
    """An `EngineError` from any step takes this engine, and no other, out of the sync."""

    served: Served
    staging_dir: Path | None = None

    def __init__(self, engine: Engine, layouts: Mapping[Role, Layout]) -> None:
        self.engine = engine
        self.client = engine.client
        self.layouts = layouts
        self._fits = {role: Fit(layout) for role, layout in layouts.items()}
        self._paused_at: float | None = None

    @property
    def is_paused(self) -> bool:
        return self._paused_at is not None

    @contextmanager
    def _naming_misfits(self, role: Role) -> Iterator[None]:
        try:
            yield
        except MisfitError as error:
            raise EngineError(
                f"The {role} does not fit {self.client.url}: {error}. Push a whole {role} of the "
                "architecture that the engine was started with."
            ) from None

    async def check(self, role: Role, bucket: Tensors, peak_of: dict[str, float]) -> None:
        with self._naming_misfits(role):
            self._fits[role].check(bucket, peak_of, strict=True)

    async def check_complete(self, role: Role, names: Collection[str]) -> None:
        with self._naming_misfits(role):
            self._fits[role].check_complete(names)

    async def _pause(self) -> None:
        if self._paused_at is None:
            self._paused_at = time.perf_counter()
            await self.client.pause()

    async def _resume(self) -> float:
        """Returns how long we kept the engine paused."""
        await self.client.resume()
        return time.perf_counter() - self._paused_at if self._paused_at else 0.0

    @abstractmethod
    def lacks(self, expected: Expectation) -> bool: ...

    @abstractmethod
    async def connect(self, means: Means) -> None: ...

    @abstractmethod
    async def send(self, role: Role, bucket: Tensors) -> None: ...

    @abstractmethod
    async def commit(self, expected: Mapping[Role, Expectation], version: str | None) -> None:
        """Loads what is left, and takes the digests."""

    def opaque_target(self) -> Opaque | None:
        """After `commit`: what only other engines can vouch for."""
        return None

    @abstractmethod
    async def release(self, dissent: Dissent | None = None) -> EngineReport:
        """Resumes the engine if it may serve."""

    @abstractmethod
    async def back_out(self) -> bool:
        """After a failure: resumes the engine if we changed nothing. False if it stays paused."""
