"""Shards a Hugging Face model with FSDP2, for commands that run under torchrun."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._pytree import tree_map_only

from sglang_bridge.launch.spec import find_flag
from specroll.config.settings import Config
from specroll.console import silence_notes
from specroll.hub import load_model, local_folder

_TIMEOUT = timedelta(hours=1)  # the other ranks wait while the first syncs or saves


@contextmanager
def torchrun_group(device: str) -> Iterator[None]:
    """Joins the other ranks during the block, if torchrun has started this process."""
    if not dist.is_torchelastic_launched() or dist.is_initialized():
        yield
        return
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=_TIMEOUT)
    if not is_first_rank():
        silence_notes()
    yield
    dist.destroy_process_group()  # not after an error, since it may wait for the other ranks


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def load_whole(config: Config, folder: Path, dtype: Any) -> Any:
    """Loads a model onto the CPU. Its own code may run here only if it may in the engines."""
    is_trusted = bool(find_flag(config.engine.flags, ["--trust-remote-code"]))
    return load_model(folder, dtype, may_run_code=is_trusted)


def load_policy(config: Config, device: str, dtype: torch.dtype) -> Any:
    """Loads the model with weights in `dtype`, and shards it if this process is one of a group.

    A sharded model computes in `train.fsdp_dtype`.
    """
    folder, fsdp_dtype = local_folder(config.model_name), config.train.fsdp_dtype
    # Each micro-batch has a new shape. This is for the whole process, since gradient checkpointing
    # must get the same kernel again in the backward pass.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if not dist.is_initialized():
        return load_whole(config, folder, dtype).to(device)
    if fsdp_dtype == "auto":
        fsdp_dtype = "bfloat16" if device == "cuda" else "float32"
    precision = MixedPrecisionPolicy(getattr(torch, fsdp_dtype), reduce_dtype=torch.float32)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    # In the checkpoint's dtype, so that no rank ever holds more than a layer in a wider one.
    model = load_whole(config, folder, "auto")
    layers = [part for part in model.modules() if type(part).__name__ in model._no_split_modules]
    for module in (*reversed(layers), model):
        for parameter in module.parameters():
            if not isinstance(parameter, DTensor):
                parameter.data = parameter.data.to(dtype)
        fully_shard(module, mesh=mesh, mp_policy=precision)
    model.config.dtype = dtype
    return model


def gathered(state: Any) -> Any:
    """Returns nested state with whole tensors, on the first rank's host. All ranks must call it."""
    found: dict[int, Tensor] = {}

    def whole(shard: DTensor) -> Tensor:
        if id(shard) not in found:  # so that tied weights stay one tensor
            tensor = shard.full_tensor().detach()
            found[id(shard)] = tensor.cpu() if is_first_rank() else torch.empty(0)
        return found[id(shard)]

    return tree_map_only(DTensor, whole, state)


def sharded_like(parameter: Tensor, whole: Tensor) -> Tensor:
    """Returns this rank's part of `whole`, if `parameter` is sharded and has that shape."""
    if not (isinstance(parameter, DTensor) and whole.shape == parameter.shape):
        return whole
    part = distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return part.clone()  # or it would keep all of `whole` alive


def sum_over_ranks(value: int, device: torch.device) -> int:
    """Returns the sum of every rank's `value`."""
    total = torch.tensor(value, device=device)
    if dist.is_initialized():
        dist.all_reduce(total)
    return int(total)
