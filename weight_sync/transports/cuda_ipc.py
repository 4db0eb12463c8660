"""The CUDA IPC transport, for a trainer and an engine that share a GPU."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sglang_bridge.errors import EngineError
from sglang_bridge.protocol import Role
from sglang_bridge.weights import cuda_ipc, packing
from sglang_bridge.weights.tensors import Tensors
from weight_sync.transports.base import LoadBucket, Transport


class GpuBuffer:
    """The current bucket, packed into one GPU buffer that all engines read at once."""

    _packed: Tensor | None = None

    def packed(self, bucket: Tensors, device: torch.device) -> Tensor:
        """Returns the buffer, and packs `bucket` into it on the first call after a `release`."""
        if self._packed is None:
            self._packed = packing.pack(bucket, device)
        return self._packed

    def release(self) -> None:
        """Frees the buffer, once every engine has loaded it."""
        if self._packed is not None:
            self._packed = None
            torch.cuda.ipc_collect()


@dataclass
class CudaIpcTransport(Transport):
    """A transport that gives a paused engine IPC handles to each bucket."""

    buffer: GpuBuffer
    device: torch.device
    ranks: int

    async def send(self, role: Role, bucket: Tensors, load_bucket: LoadBucket) -> None:
        try:
            packed = self.buffer.packed(bucket, self.device)
            weight_bucket = cuda_ipc.export_bucket(role, bucket, packed, self.ranks)
        except RuntimeError as error:
            raise EngineError(
                f"Cannot share GPU memory ({error}). Choose the file transport."
            ) from None
        await load_bucket(weight_bucket)
