"""Defines a draft's config, and writes it as the `config.json` that SGLang reads."""

from math import gcd
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError

from draft.base import DraftShape
from specroll_core.errors import DraftError
from specroll_core.model_config import context_length, dtype_of, rope_of

ARCHITECTURE = "LlamaForCausalLMEagle3"
AUX_KEY = "eagle_aux_hidden_state_layer_ids"
_LATENT_KEY_SIZE = 256
"""Keys and values of this size each are within the 576 numbers that MLA caches per token."""


def default_layers(depth: int) -> tuple[int, int, int]:
    """Returns the layers whose inputs SGLang captures when the draft's config names none."""
    return 2, depth // 2, depth - 3


def _attention_for(target: dict[str, Any]) -> tuple[int, int, int]:
    """Returns the heads, key-value heads and head size of a Llama layer like the target's."""
    width, theirs = target["hidden_size"], target["num_attention_heads"]
    # A Llama config's heads must divide its width. A multiple of the common factor can be split
    # between the same ranks as the target's.
    common = gcd(width, theirs)
    heads = max(count for count in range(common, theirs + 1, common) if width % count == 0)
    if target.get("kv_lora_rank"):
        # Latent attention has head sizes that plain kernels lack, and a small cache, from which
        # SGLang estimates the draft's.
        head_dim = 64 if 64 * heads >= width else 128
        return heads, gcd(heads, _LATENT_KEY_SIZE // head_dim), head_dim
    kv_heads = gcd(heads, target.get("num_key_value_heads") or theirs)
    return heads, kv_heads, target.get("head_dim") or width // heads


class DraftConfig(DraftShape, frozen=True):
    """The architecture of an EAGLE3 draft. Most fields are those of a Llama config."""

    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    num_hidden_layers: PositiveInt = 1
    rms_norm_eps: PositiveFloat
    rope_theta: PositiveFloat
    rope_scaling: dict[str, Any] | None = None
    max_position_embeddings: PositiveInt
    bias: bool = False
    """Whether `fc` and `o_proj` have a bias."""
    norm_before_fc: bool = False
    """Whether one norm is applied to the concatenated aux hidden states."""
    fc_norm: bool = False
    """Whether each aux hidden state has a separate norm."""
    norm_before_residual: bool = False
    """Whether the residual stream starts after `hidden_norm`. Serving that takes the plugin."""
    norm_output: bool = False
    """Whether the next draft step reads the hidden state after the final norm."""
    sliding_window: Annotated[int, Field(gt=1)] | None = None
    """How many positions each step attends to, its own included. None means all."""
    dtype: str = "bfloat16"
    """The dtype in which SGLang serves the draft by default. It must match the target's."""
    aux_layers: tuple[int, ...] | None = None
    """The target layers whose inputs the draft reads. None leaves the choice to SGLang."""

    @property
    def aux_count(self) -> int:
        return len(self.aux_layers) if self.aux_layers else 3

    @property
    def has_own_embedding(self) -> bool:
        """Whether the draft stores an embedding. Otherwise SGLang gives it the target's."""
        return self.hidden_size != self.target_hidden_size

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "DraftConfig":
        """Validates `fields` as a config. Raises `DraftError`, which names the invalid keys."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            keys = ", ".join(str(problem["loc"][0]) for problem in error.errors())
            raise DraftError(f"config.json has no usable value for {keys}") from None

    @classmethod
    def for_target(cls, target: dict[str, Any], draft_vocab_size: int) -> "DraftConfig":
        """Returns the config of a draft with one layer, shaped like the target's layers."""
        by_layer = ("intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
        target = target | {k: max(target[k]) for k in by_layer if isinstance(target.get(k), list)}
        sizes = ("hidden_size", "num_attention_heads", "vocab_size", "num_hidden_layers")
        if lacking := [key for key in sizes if not target.get(key)]:
            raise DraftError(
                f"The target's config.json has no {lacking[0]}. Give a Llama- or Qwen-style model."
            )
        width, depth = target["hidden_size"], target["num_hidden_layers"]
        heads, kv_heads, head_dim = _attention_for(target)
        mlp = target.get("intermediate_size") or 4 * width  # all of its MLPs may be experts
        low, middle, high = default_layers(depth)
        return cls.from_fields(
            {
                "hidden_size": width,
                "target_hidden_size": width,
                "intermediate_size": mlp,
                "num_attention_heads": heads,
                "num_key_value_heads": kv_heads,
                "head_dim": head_dim,
                "rms_norm_eps": target.get("rms_norm_eps") or 1e-6,
                "rope_theta": rope_of(target)[0],
                "max_position_embeddings": context_length(target),
                "vocab_size": target["vocab_size"],
                "draft_vocab_size": min(draft_vocab_size, target["vocab_size"]),
                "dtype": dtype_of(target) or "float32",
                "aux_layers": None if low < middle < high else (0, depth // 2, depth - 1),
            }
        )

    def obstacle_to_splitting(self, ranks: int) -> str | None:
        kv_heads = self.num_key_value_heads
        remainders = {
            f"{self.num_attention_heads} attention heads": self.num_attention_heads % ranks,
            f"{kv_heads} key-value heads": max(kv_heads, ranks) % min(kv_heads, ranks),
            f"MLP of size {self.intermediate_size}": self.intermediate_size % ranks,
        }
        part = next((part for part, remainder in remainders.items() if remainder), None)
        return part and f"the draft's {part} cannot be split between {ranks} ranks"

    def with_context(self, length: int) -> "DraftConfig":
        """Returns a copy with the context length `length`, and the same RoPE frequencies."""
        scaling = self.rope_scaling
        if scaling and scaling["rope_type"] == "yarn":  # its frequencies need the old length
            scaling = {"original_max_position_embeddings": self.max_position_embeddings} | scaling
        return self.model_copy(update={"max_position_embeddings": length, "rope_scaling": scaling})

    def to_json(self) -> dict[str, Any]:
        # Omit options that are off: SpecForge reads `norm_output: false` as no final norm at all.
        fields = {
            key: value for key, value in self.model_dump(exclude={"aux_layers"}).items() if value
        }
        raw = fields | {
            "architectures": [ARCHITECTURE],
            "model_type": "llama",
            "hidden_act": "silu",
            "tie_word_embeddings": False,
        }
        if self.sliding_window:
            raw["use_sliding_window"] = True
        if self.aux_layers:  # the config names layer outputs, and output k is input k + 1
            raw["eagle_config"] = {AUX_KEY: [layer - 1 for layer in self.aux_layers]}
        return raw

    def captured_layers(self, target_depth: int) -> tuple[int, ...]:
        layers = self.aux_layers or default_layers(target_depth)
        if list(layers) != sorted(set(layers)) or not 0 <= layers[0] <= layers[-1] < target_depth:
            raise DraftError(
                f"The draft reads the inputs of aux layers {layers}, which are not distinct, "
                f"ascending layers of a target with {target_depth}"
            )
        return layers
