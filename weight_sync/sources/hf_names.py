"""Converts tensors from transformers models and checkpoints to those that SGLang loads."""

from collections.abc import Iterable, Iterator

from sglang_bridge.protocol import TargetModelInfo
from sglang_bridge.weights.digest import digests
from weight_sync.errors import SourceError
from weight_sync.sources.base import Named

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module"}
_LOADS_EXPERTS_ONE_BY_ONE = ("Qwen2MoeForCausalLM", "Qwen3MoeForCausalLM")


def _split_experts(named: Named) -> Iterator[Named]:
    """Splits a fused tensor of experts into one per expert and projection. Others pass through."""
    name, tensor = named
    prefix, _, kind = name.rpartition(".")
    if not prefix.endswith(".experts") or tensor.ndim != 3:
        yield named
        return
    parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
    for expert, weight in enumerate(tensor):
        for part, rows in zip(parts, weight.chunk(len(parts)), strict=True):
            yield f"{prefix}.{expert}.{part}.weight", rows


def adapt_to_sglang(tensors: Iterable[Named], served: TargetModelInfo) -> Iterator[Named]:
    """Yields a target's tensors under the names and in the form that the engine loads.

    It strips wrapper names, drops rotary buffers and a tied head, and splits fused experts where
    SGLang needs that. It raises `SourceError` if the engine ties a head that differs from the
    embedding.
    """
    tied: set[str] = set()
    for raw_name, tensor in tensors:
        name = ".".join(part for part in raw_name.split(".") if part not in _WRAPPERS)
        if served.tied and name in (EMBEDDING, HEAD):
            tied.update(digests([tensor]))
            if len(tied) > 1:
                raise SourceError(
                    f"{HEAD} differs from the embedding, but the engines tie the two. Start them "
                    "from a config with tie_word_embeddings: false."
                )
        if (served.tied and name == HEAD) or name.endswith("rotary_emb.inv_freq"):
            continue
        if served.architecture in _LOADS_EXPERTS_ONE_BY_ONE:
            yield from _split_experts((name, tensor))
        else:
            yield name, tensor
