"""Shares a bucket of tensors in GPU memory with an engine on the same host, by CUDA IPC."""

import torch
from torch import Tensor

from sglang_bridge.protocol import CudaIpcBucket, Role
from sglang_bridge.weights.packing import views
from sglang_bridge.weights.tensors import Tensors, specs_of


def gpu_uuid(device: torch.device | int) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def visible_gpus() -> list[str]:
    """Returns the UUIDs of the GPUs that this process sees, in device order."""
    return [gpu_uuid(index) for index in range(torch.cuda.device_count())]


def shares_reliably() -> bool:
    """Returns whether this process's allocator gives memory that any other process can open.

    An expandable segment needs `pidfd_getfd`, which containers deny. The segments tell, since a
    trainer can set that option at run time too.
    """
    if torch.cuda.get_allocator_backend() != "native":
        return False
    return not any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


def export_bucket(role: Role, tensors: Tensors, buffer: Tensor, ranks: int) -> CudaIpcBucket:
    """Describes a packed buffer for an engine, with one IPC handle for each of its ranks.

    Torch counts one consumer for each handle. Keep `buffer` alive until the engine has answered.
    """
    torch.cuda.synchronize(buffer.device)
    shares = [buffer.untyped_storage()._share_cuda_()[1:] for _ in range(ranks)]
    handles = [[f.hex() if isinstance(f, bytes) else f for f in share] for share in shares]
    gpu = gpu_uuid(buffer.device)
    return CudaIpcBucket(role=role, tensors=specs_of(tensors), gpu=gpu, handles=handles)


def open_bucket(weight_bucket: CudaIpcBucket, rank: int) -> Tensors:
    """Opens this rank's IPC handle, and returns the tensors as views of the trainer's buffer."""
    index, own = visible_gpus().index(weight_bucket.gpu), torch.cuda.current_device()
    if own != index and torch.cuda.can_device_access_peer(own, index):
        index = own  # or each rank would put a CUDA context on the trainer's GPU
    fields = [bytes.fromhex(f) if isinstance(f, str) else f for f in weight_bucket.handles[rank]]
    # The last field asks to wait for the trainer's stream, which `export_bucket` has done.
    storage = torch.UntypedStorage._new_shared_cuda(index, *fields[:-1], False)
    buffer = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return views(buffer, weight_bucket.tensors)
