"""Traces where this engine's ranks hold a model's checkpoint tensors."""

from collections.abc import Sequence
from typing import Any

from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.runtime_context import get_server_args
from torch import Tensor, nn

from sglang_bridge.plugin import first_load, ranks
from sglang_bridge.protocol import Layout, Shard, TensorSpec
from sglang_bridge.tracing.memory import Slot, storage_of
from sglang_bridge.tracing.trace import Tracing, trace
from sglang_bridge.weights.digest import combined_digest
from sglang_bridge.weights.tensors import Tensors, dtype_name

_REPACKED = "SGLang repacks it for a kernel after loading"
_MOVING = "--enable-eplb moves experts between ranks"


def shared_names(draft: nn.Module, target: nn.Module) -> list[str]:
    """Returns the names under which a draft's loader would write into the target's tensors."""
    targets = set(map(storage_of, target.parameters()))
    parameters = draft.named_parameters(remove_duplicate=False)
    bare = [name.removeprefix("model.") for name, p in parameters if storage_of(p) in targets]
    return [*bare, *(f"model.{name}" for name in bare)]


def trace_rank(model: Any, specs: Sequence[TensorSpec], target: nn.Module | None) -> Tracing:
    """Traces this rank's part of a model, less what it shares with `target`."""
    targets = set(map(storage_of, target.parameters())) if target else set()
    experts_move = get_server_args().enable_eplb and target is None

    def obstacle(slot: Slot) -> str | None:
        if slot.attribute in first_load.repacked(slot.module):
            return _REPACKED
        return _MOVING if experts_move and isinstance(slot.module, FusedMoE) else None

    return trace(
        model, specs, skips=lambda s: storage_of(s.tensor) in targets, known_obstacle=obstacle
    )


def _whole_shard(name: str, tensor: Tensor) -> Shard:
    shape, dtype = tuple(tensor.shape), dtype_name(tensor.dtype)
    return Shard(name=name, full_shape=shape, dtype=dtype, dim=0, start=0, stop=len(tensor))


def gather_layout(
    tracing: Tracing, specs: Sequence[TensorSpec], state: Tensors, shared: Sequence[str]
) -> Layout:
    """Returns the layout of all ranks. Each holds all of `state`, after the shards it traced."""
    extra = [_whole_shard(name, tensor) for name, tensor in state.items()]
    slots = tracing.opaque
    unloadable = (s for s in slots if not first_load.repacked(s.module).get(s.attribute, True))
    per_rank = ranks.gather(
        Layout(
            shards=[*(shard for shard, _ in tracing.shards), *extra],
            opaque={slot.name: dtype_name(slot.tensor.dtype) for slot in slots},
            reasons={slot.name: reason for slot, reason in slots.items()},
            opaque_bytes=sum(slot.tensor.nbytes for slot in slots),
            unsliced=dict(sorted(tracing.unsliced.items())),
            groups=[sorted(group) for group in tracing.groups],
            unloadable=next((slot.name for slot in unloadable), None),
        )
    )
    shards = [shard for rank in per_rank for shard in rank.shards]
    unsliced = {name: dtype for rank in per_rank for name, dtype in rank.unsliced.items()}
    loaded = {shard.name for shard in shards} | unsliced.keys()
    layout = Layout(
        shards=shards,
        opaque={name: dtype for rank in per_rank for name, dtype in rank.opaque.items()},
        reasons={name: reason for rank in per_rank for name, reason in rank.reasons.items()},
        opaque_bytes=sum(rank.opaque_bytes for rank in per_rank),
        unsliced=unsliced,
        shared=list(shared),
        ignored=sorted({spec.name for spec in specs} - loaded),
        groups=sorted(map(list, {tuple(group) for rank in per_rank for group in rank.groups})),
        unloadable=next((rank.unloadable for rank in per_rank if rank.unloadable), None),
    )
    layout.id = combined_digest([layout.model_dump_json()])
    return layout
