"""Reads a Hugging Face model: plain, compiled, with PEFT adapters, or under DDP or FSDP2."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, revert_weight_conversion

from sglang_bridge.protocol import TargetModelInfo
from specroll_core.adapters import adapted_modules, merged
from weight_sync.errors import SourceError
from weight_sync.sources.base import Named, Source, sharded_signature
from weight_sync.sources.hf_names import unwrapped_name
from weight_sync.sources.tensors import validate_named_tensor


def _layer_of(name: str) -> str:
    """Returns the name of the attention or MLP block that a tensor is in, or else its own name."""
    found = re.match(r".*?\.\d+\.\w+", unwrapped_name(name))
    return found[0] if found else name


def _base_model(module: Any) -> nn.Module:
    """Returns the model inside a compiled one or a `PeftModel`, with any adapted layers in it."""
    model: Any = getattr(module, "_orig_mod", module)
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise SourceError("A learned prompt cannot be merged into weights. Use LoRA.")
        model = model.get_base_model()
    base: nn.Module = model
    return base


def _forget_quantisation(model: Any) -> None:
    """Keeps transformers from quantising a model again that it dequantised as it loaded it.

    It would do so in each sync and in `save_pretrained`, with no config to say so, and to every
    matrix, whether or not the checkpoint had that in FP8.
    """
    if getattr(model, "is_quantized", False) or not getattr(model, "_weight_conversions", None):
        return
    kept = []
    for step in model._weight_conversions:
        operations = getattr(step, "operations", [])
        plain = [one for one in operations if not hasattr(one, "hf_quantizer")]
        if plain == operations:
            kept.append(step)
        elif plain:
            sources = [p.removesuffix("$") for p in step.source_patterns if "_scale_inv" not in p]
            kept.append(WeightConverter(sources, step.target_patterns, plain))
    model._weight_conversions = kept


class ModuleSource(Source):
    """A source that reads a module's state dict, and gathers FSDP2 shards a block at a time."""

    def __init__(self, module: nn.Module) -> None:
        if any(isinstance(part, FullyShardedDataParallel) for part in module.modules()):
            raise SourceError("FSDP1 flattens its parameters. Use FSDP2's `fully_shard`.")
        replicated = [m for m in module.modules() if isinstance(m, DistributedDataParallel)]
        outer: Any = replicated[0].module if replicated else module
        if isinstance(outer, FSDPModule):
            outer.reshard()
        self._module = _base_model(outer)
        _forget_quantisation(self._module)
        self._adapted = adapted_modules(self._module)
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
        model = self._module
        # transformers renames and fuses tensors as it loads them, and SGLang knows the originals.
        for _, in_layer in groupby(self._state.items(), self._block_of):
            whole = {unwrapped_name(name): tensor for name, tensor in self._plain(in_layer)}
            if isinstance(model, PreTrainedModel):
                whole = revert_weight_conversion(model, whole)
            yield from whole.items()

    def unmerged(self) -> Iterator[Named]:
        """Returns one pass over the whole tensors as the model holds them, adapters included."""
        return ((unwrapped_name(name), self._whole(t)) for name, t in self._state.items())

    def _adapted_owner(self, named: Named) -> str | None:
        parts = named[0].split(".") if self._adapted else []
        owners = (".".join(parts[:count]) for count in range(1, len(parts)))
        return next((owner for owner in owners if owner in self._adapted), None)

    def _block_of(self, named: Named) -> str:
        return _layer_of(self._adapted_owner(named) or named[0])

    def _plain(self, state: Iterable[Named]) -> Iterator[Named]:
        """Yields whole tensors, with each adapter merged into a copy of its layer."""
        for owner, tensors in groupby(state, self._adapted_owner):
            if owner is None:
                yield from ((name, self._whole(tensor)) for name, tensor in tensors)
            else:
                layer = merged(self._adapted[owner], self._whole)
                yield from layer.state_dict(prefix=f"{owner}.").items()

    def signature(self) -> str | None:
        shards = {n: t.to_local() for n, t in self._state.items() if isinstance(t, DTensor)}
        return sharded_signature(self._state | shards) if shards else None

    def _whole(self, tensor: torch.Tensor) -> torch.Tensor:
        is_sharded = isinstance(tensor, DTensor)
        return cast(DTensor, tensor.to(self.device)).full_tensor() if is_sharded else tensor
