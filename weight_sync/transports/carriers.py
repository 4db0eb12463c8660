"""The transports of an engine that has the plugin, behind one interface."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from sglang_bridge import cuda_ipc
from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError
from sglang_bridge.protocol import Broadcast, Done, Parcel, Role, Stage
from sglang_bridge.tensors import Tensors, specs_of
from weight_sync.transports.files import Staging
from weight_sync.transports.sender import Sender

Deliver = Callable[[Parcel], Awaitable[object]]
"""Pauses the engine, and has it load the parcel."""

_POLL_S = 0.02


class Carrier(Protocol):
    async def carry(self, role: Role, bucket: Tensors, deliver: Deliver) -> None: ...

    async def undelivered(self) -> list[Parcel]: ...


@dataclass
class FileCarrier:
    """The one carrier that leaves the engine running until the whole model is there."""

    client: EngineClient
    staging: Staging
    folder: Path
    files: dict[Role, list[str]] = field(default_factory=dict)

    async def carry(self, role: Role, bucket: Tensors, deliver: Deliver) -> None:
        files = self.files.setdefault(role, [])
        files.append(str(self.staging.write(self.folder, f"{role}-{len(files)}", bucket)))

    async def undelivered(self) -> list[Parcel]:
        orders = [Stage(role=role, files=files) for role, files in self.files.items()]
        deadline = time.monotonic() + self.client.deadline_s
        for order in orders:
            while not (await self.client.ask(order, Done)).done:
                if time.monotonic() > deadline:
                    raise EngineError(
                        f"{self.client.url} did not read {self.folder} within "
                        f"{self.client.deadline_s:g} s. Raise the deadline, or use a faster folder."
                    )
                await asyncio.sleep(_POLL_S)
        return list(orders)


class _Streaming:
    async def undelivered(self) -> list[Parcel]:
        return []


@dataclass
class BroadcastCarrier(_Streaming):
    sender: Sender

    async def carry(self, role: Role, bucket: Tensors, deliver: Deliver) -> None:
        parcel = Broadcast(role=role, tensors=specs_of(bucket), group=self.sender.terms.group)
        await self.sender.send(bucket, deliver(parcel))


class GpuBuffer:
    """The bucket at hand in one piece of GPU memory, which all engines borrow at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._packed: Tensor | None = None

    def holding(self, bucket: Tensors) -> Tensor:
        if self._packed is None:
            self._packed = cuda_ipc.pack(bucket, self._device)
        return self._packed

    def release(self) -> None:
        if self._packed is not None:
            self._packed = None
            torch.cuda.ipc_collect()


@dataclass
class CudaIpcCarrier(_Streaming):
    buffer: GpuBuffer
    ranks: int

    async def carry(self, role: Role, bucket: Tensors, deliver: Deliver) -> None:
        try:
            parcel = cuda_ipc.lend(role, bucket, self.buffer.holding(bucket), self.ranks)
        except RuntimeError as error:
            raise EngineError(
                f"Cannot share GPU memory ({error}). Choose the file transport."
            ) from None
        await deliver(parcel)
