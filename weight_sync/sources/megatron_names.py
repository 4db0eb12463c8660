"""Converts the tensor-parallel shards of a megatron-core parameter to Hugging Face tensors."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor

from weight_sync.sources.base import Named
from weight_sync.sources.hf_names import EMBEDDING, HEAD


class Cut(Enum):
    """How a parameter is divided among ranks."""

    WHOLE = auto()
    VOCABULARY = auto()
    QKV = auto()
    GATE_UP = auto()
    COLUMNS = auto()


@dataclass(frozen=True)
class Rule:
    """How one Megatron parameter is sharded, and what Hugging Face calls it."""

    name: str
    """The Hugging Face name. Where one parameter holds several tensors, `{}` stands for each."""
    cut: Cut = Cut.WHOLE
    is_expert: bool = False


_OUTER = {
    "embedding.word_embeddings.weight": Rule(EMBEDDING, Cut.VOCABULARY),
    "output_layer.weight": Rule(HEAD, Cut.VOCABULARY),
    "decoder.final_layernorm.weight": Rule("model.norm.weight"),
}
_IN_LAYER = {
    "input_layernorm.weight": Rule("input_layernorm.weight"),
    "pre_mlp_layernorm.weight": Rule("post_attention_layernorm.weight"),
    # Transformer Engine fuses those two norms into the linear layers that follow them.
    "self_attention.linear_qkv.layer_norm_weight": Rule("input_layernorm.weight"),
    "mlp.linear_fc1.layer_norm_weight": Rule("post_attention_layernorm.weight"),
    "self_attention.linear_qkv.weight": Rule("self_attn.{}_proj.weight", Cut.QKV),
    "self_attention.linear_qkv.bias": Rule("self_attn.{}_proj.bias", Cut.QKV),
    "self_attention.q_layernorm.weight": Rule("self_attn.q_norm.weight"),
    "self_attention.k_layernorm.weight": Rule("self_attn.k_norm.weight"),
    "self_attention.linear_proj.weight": Rule("self_attn.o_proj.weight", Cut.COLUMNS),
    "mlp.linear_fc1.weight": Rule("mlp.{}_proj.weight", Cut.GATE_UP),
    "mlp.linear_fc2.weight": Rule("mlp.down_proj.weight", Cut.COLUMNS),
    "mlp.router.weight": Rule("mlp.gate.weight"),
}
_EXPERT_FORMS = (
    re.compile(r"mlp\.experts\.local_experts\.(?P<index>\d+)\.(?P<linear>linear_fc[12])\.weight"),
    re.compile(r"mlp\.experts\.(?P<linear>linear_fc[12])\.weight(?P<index>\d+)"),  # grouped GEMM
)


def outer_rule(name: str) -> Rule | None:
    """Returns the rule for a parameter outside the decoder layers, or None if it is unknown."""
    return _OUTER.get(name)


def layer_rule(name: str, layer: int, first_expert: int) -> Rule | None:
    """Returns the rule for a parameter of decoder layer `layer`, or None if it is unknown.

    `name` is relative to the layer. Its expert numbers are local, and count from `first_expert`.
    """
    if rule := _IN_LAYER.get(name):
        return Rule(f"model.layers.{layer}.{rule.name}", rule.cut)
    for form in _EXPERT_FORMS:
        if found := form.fullmatch(name):
            dense = _IN_LAYER[f"mlp.{found['linear']}.weight"]
            expert = f"model.layers.{layer}.mlp.experts.{first_expert + int(found['index'])}"
            return Rule(expert + dense.name.removeprefix("mlp"), dense.cut, is_expert=True)
    return None


@dataclass(frozen=True)
class Sizes:
    """The model sizes that are needed to split QKV and to trim a padded vocabulary."""

    heads: int
    query_groups: int
    vocab: int


def convert(rule: Rule, shards: Tensor, sizes: Sizes) -> Iterator[Named]:
    """Yields the Hugging Face tensors in one parameter, from `shards` stacked in rank order."""
    match rule.cut:
        case Cut.WHOLE:
            yield rule.name, shards[0]
        case Cut.VOCABULARY:
            yield rule.name, shards.flatten(0, 1)[: sizes.vocab]
        case Cut.COLUMNS:
            yield rule.name, shards.movedim(0, 1).flatten(1)
        case Cut.GATE_UP:  # each rank holds its gate rows, and then its up rows
            for part, half in zip(("gate", "up"), shards.chunk(2, dim=1), strict=True):
                yield rule.name.format(part), half.flatten(0, 1)
        case Cut.QKV:  # group by group: its query heads, its key head, its value head
            queries = sizes.heads // sizes.query_groups
            heads = shards.flatten(0, 1).unflatten(0, (sizes.query_groups, queries + 2, -1))
            for part, rows in zip("qkv", heads.split([queries, 1, 1], dim=1), strict=True):
                yield rule.name.format(part), rows.flatten(0, 2)
