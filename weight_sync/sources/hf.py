"""Reads a Hugging Face model: plain, compiled, or under DDP or FSDP2."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import cast

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from sglang_bridge.protocol import TargetModelInfo
from weight_sync.errors import SourceError
from weight_sync.sources.base import Named
from weight_sync.sources.hf_names import unwrapped_name
from weight_sync.sources.tensors import validate_named_tensor


def _layer_of(name: str) -> str:
    """Returns the name of the attention or MLP block that a tensor is in, or else its own name."""
    found = re.match(r".*?\.\d+\.\w+", unwrapped_name(name))
    return found[0] if found else name


class ModuleSource:
    """A source that reads a module's state dict, and gathers FSDP2 shards a block at a time."""

    repeatable = True

    def __init__(self, module: nn.Module) -> None:
        if any(isinstance(part, FullyShardedDataParallel) for part in module.modules()):
            raise SourceError("FSDP1 flattens its parameters. Use FSDP2's `fully_shard`.")
        replicated = [m for m in module.modules() if isinstance(m, DistributedDataParallel)]
        self._module: nn.Module = replicated[0].module if replicated else module
        # The state dict has buffers that training changes, and FSDP2 reshards for it.
        state = self._module.state_dict().items()
        self._state = {name: value for name, value in state if isinstance(value, torch.Tensor)}
        for name, tensor in self._state.items():  # fail before any collective has begun
            validate_named_tensor(
                (name, tensor.to_local() if isinstance(tensor, DTensor) else tensor)
            )
        if not self._state:
            raise SourceError(f"The {type(module).__name__} has no parameters.")
        sharded = [tensor for tensor in self._state.values() if isinstance(tensor, DTensor)]
        self.collective = bool(replicated or sharded)
        self.device = next(iter(self._state.values())).device
        if sharded and sharded[0].device_mesh.device_type == "cuda":  # even if offloaded
            self.device = torch.device("cuda", torch.cuda.current_device())

    def tensors(self, served: TargetModelInfo) -> Iterator[Named]:
        model = getattr(self._module, "_orig_mod", self._module)
        # transformers renames and fuses tensors as it loads them, and SGLang knows the originals.
        for _, in_layer in groupby(self._state.items(), lambda named: _layer_of(named[0])):
            whole = {unwrapped_name(name): self._whole(tensor) for name, tensor in in_layer}
            if isinstance(model, PreTrainedModel):
                whole = revert_weight_conversion(model, whole)
            yield from whole.items()

    def _whole(self, tensor: torch.Tensor) -> torch.Tensor:
        is_sharded = isinstance(tensor, DTensor)
        return cast(DTensor, tensor.to(self.device)).full_tensor() if is_sharded else tensor
