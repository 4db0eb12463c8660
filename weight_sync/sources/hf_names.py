"""Converts tensors from transformers models and checkpoints to those that SGLang loads."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from sglang_bridge.protocol import Layout, TargetModelInfo
from sglang_bridge.weights.digest import digests
from weight_sync.errors import SourceError
from weight_sync.sources import fp8
from weight_sync.sources.base import Named

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module"}
_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_PARTS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}

Shapes = Mapping[str, tuple[int, ...] | None]
"""The names that engines take, each with its shape if that is known."""


def unwrapped_name(name: str) -> str:
    """Removes the parts that `torch.compile` and activation checkpointing add to a name."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _without_redundant(tensors: Iterable[Named], served: TargetModelInfo) -> Iterator[Named]:
    tied: set[str] = set()
    for raw_name, tensor in tensors:
        name = unwrapped_name(raw_name)
        if served.tied and name.replace(".language_model.", ".") in (EMBEDDING, HEAD):
            tied.update(digests([tensor]))
            if len(tied) > 1:
                raise SourceError(
                    f"{HEAD} differs from the embedding, but the engines tie the two. Let a "
                    "session launch them, or start them from a checkpoint that has its own head "
                    "and tie_word_embeddings: false."
                )
        if not ((served.tied and name == HEAD) or name.endswith("rotary_emb.inv_freq")):
            yield name, tensor


def _split_experts(tensors: Iterable[Named], wanted: Shapes) -> Iterator[Named]:
    """Splits a fused tensor of experts, if the engines' checkpoint has one tensor for each."""
    for name, tensor in tensors:
        prefix, _, kind = name.rpartition(".")
        if kind not in _PARTS or name in wanted or f"{prefix}.0.down_proj.weight" not in wanted:
            yield name, tensor
            continue
        for expert, weight in enumerate(tensor):
            for part, rows in zip(_PARTS[kind], weight.chunk(len(_PARTS[kind])), strict=True):
                yield f"{prefix}.{expert}.{part}_proj.weight", rows


def _fuse_experts(tensors: Iterable[Named], wanted: Shapes) -> Iterator[Named]:
    """Stacks a layer's experts, if the engines' checkpoint has them in one tensor."""
    waiting: dict[str, dict[tuple[int, str], Tensor]] = defaultdict(dict)
    for name, tensor in tensors:
        found = None if name in wanted else _ONE_EXPERT.fullmatch(name)
        kind = "down_proj" if found and found[3] == "down" else "gate_up_proj"
        fused = f"{found[1]}.{kind}" if found else ""
        shape = wanted.get(fused)
        if not (found and shape):
            yield name, tensor
            continue
        waiting[fused][int(found[2]), found[3]] = tensor
        if len(waiting[fused]) == shape[0] * len(_PARTS[kind]):
            parts = waiting.pop(fused)
            rows = torch.cat([parts[key] for key in sorted(parts)])
            yield fused, rows.unflatten(0, (shape[0], -1))


def adapt_to_sglang(
    tensors: Iterable[Named], served: TargetModelInfo, layouts: Sequence[Layout] = ()
) -> Iterator[Named]:
    """Yields a target's tensors under the names and in the form that engines with `layouts` load.

    It strips wrapper names, drops rotary buffers and a tied head, splits or fuses experts, and
    quantises to block FP8. It raises `SourceError` if the engines tie a head that differs from the
    embedding.
    """
    shards = [shard for layout in layouts for shard in layout.shards]
    dtypes = {name: dtype for layout in layouts for name, dtype in layout.unsliced.items()}
    dtypes |= {shard.name: shard.dtype for shard in shards}
    ignored = (name for layout in layouts for name in layout.ignored)
    wanted = dict.fromkeys([*dtypes, *ignored]) | {s.name: s.full_shape for s in shards}
    named = _fuse_experts(_split_experts(_without_redundant(tensors, served), wanted), wanted)
    return fp8.quantised(named, dtypes, served.fp8_block) if served.fp8_block else named
