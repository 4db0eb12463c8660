"""Traces the engine's fused, sharded and padded parameters back to checkpoint tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from sglang.srt.distributed import get_tp_group
from sglang.srt.layers import linear
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding
from torch import Tensor, nn

from sglang_bridge.plugin.live_draft import LiveDraft
from sglang_bridge.protocol import Shard

Piece = tuple[Shard, Tensor]


@dataclass
class Layout:
    """One rank's part of a model: views of live memory, and the parameters left unexplained."""

    pieces: list[Piece] = field(default_factory=list)
    opaque: list[str] = field(default_factory=list)


def _piece(name: str, held: Tensor, dim: int = 0, start: int = 0, size: int | None = None) -> Piece:
    shape = list(held.shape)
    if size is not None:
        shape[dim] = size
    shard = Shard(
        name=name,
        full_shape=tuple(shape),
        dtype=str(held.dtype).removeprefix("torch."),
        dim=dim,
        start=start,
        stop=start + held.shape[dim],
    )
    return shard, held


def _even_share(name: str, held: Tensor, dim: int, replicas: int = 1) -> Piece:
    group, width = get_tp_group(), held.shape[dim]
    start = group.rank_in_group // replicas * width
    return _piece(name, held, dim, start, width * group.world_size // replicas)


def _trace(name: str, module: Any, held: Tensor) -> Iterator[Piece]:
    """Yields nothing for a parameter that is no plain slice of the checkpoint."""
    method = getattr(module, "quant_method", None)
    if method is not None and not type(method).__name__.startswith("Unquantized"):
        return
    if isinstance(module, linear.QKVParallelLinear):
        kv = module.kv_proj_shard_size
        q, k, v = held.split([module.q_proj_shard_size, kv, module.v_proj_shard_size])
        yield _even_share(name.replace("qkv_proj", "q_proj"), q, 0)
        yield _even_share(name.replace("qkv_proj", "k_proj"), k, 0, module.num_kv_head_replicas)
        yield _even_share(name.replace("qkv_proj", "v_proj"), v, 0, module.num_kv_head_replicas)
    elif isinstance(module, linear.MergedColumnParallelLinear) and "gate_up_proj" in name:
        for part, half in zip(("gate_proj", "up_proj"), held.chunk(2), strict=True):
            yield _even_share(name.replace("gate_up_proj", part), half, 0)
    elif isinstance(module, linear.RowParallelLinear):
        yield _even_share(name, held, 1) if held.ndim == 2 else _piece(name, held)
    elif isinstance(module, VocabParallelEmbedding):
        rows = module.shard_indices
        real = held[: rows.org_vocab_end_index - rows.org_vocab_start_index]
        yield _piece(name, real, 0, rows.org_vocab_start_index, module.org_vocab_size)
    elif isinstance(module, RMSNorm | nn.Linear | linear.ReplicatedLinear):
        yield _piece(name, held)


def _layout(model: nn.Module, names: dict[str, str]) -> Layout:
    layout = Layout()
    for name, checkpoint_name in names.items():
        module = model.get_submodule(name.rpartition(".")[0])
        if pieces := list(_trace(checkpoint_name, module, model.get_parameter(name).data)):
            layout.pieces += pieces
        else:
            layout.opaque.append(checkpoint_name)
    return layout


def target_layout(target: nn.Module) -> Layout:
    return _layout(target, {name: name for name, _ in target.named_parameters()})


def draft_layout(draft: LiveDraft, target: nn.Module) -> Layout:
    """The draft's own tensors: whatever it shares with the target belongs to the target."""
    shared = {parameter.data_ptr() for parameter in target.parameters()}
    names = {
        name: name.removeprefix("model.").replace("layers.0.", "midlayer.")
        for name, parameter in draft.model.named_parameters()
        if parameter.data_ptr() not in shared
    }
    layout = _layout(draft.model, names)
    if (d2t := draft.d2t()) is not None:
        layout.pieces.append(_piece("d2t", d2t))
    return layout
