"""The shape of a draft, and its `config.json` as SGLang reads it."""

from typing import Any

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from draft.errors import DraftError

_AUX_KEY = "eagle_aux_hidden_state_layer_ids"
# Options that SGLang honours and our forward pass lacks. Training would silently differ.
_UNSUPPORTED = ("fc_norm", "use_aux_norm", "norm_before_fc", "norm_output", "bias")


class DraftConfig(BaseModel, frozen=True, allow_inf_nan=False):
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    rms_norm_eps: PositiveFloat
    rope_theta: PositiveFloat
    max_position_embeddings: PositiveInt
    vocab_size: PositiveInt
    draft_vocab_size: PositiveInt
    dtype: str = "bfloat16"
    """What SGLang serves it in by default, which must be what it serves the target in."""
    aux_layers: tuple[int, int, int] | None = None
    """The target layers whose inputs the draft reads. None leaves the choice to SGLang."""

    @classmethod
    def _read(cls, raw: dict[str, Any], **fields: Any) -> "DraftConfig":
        rope = raw.get("rope_parameters") or raw
        fields = {"rope_theta": rope.get("rope_theta", 10000.0)} | fields
        fields["dtype"] = raw.get("dtype") or raw.get("torch_dtype") or "bfloat16"
        if not raw.get("head_dim") and raw.get("num_attention_heads"):
            fields["head_dim"] = raw.get("hidden_size", 0) // raw["num_attention_heads"]
        try:
            return cls.model_validate(raw | fields)
        except ValidationError as error:
            keys = ", ".join(str(problem["loc"][0]) for problem in error.errors())
            raise DraftError(f"config.json has no usable value for {keys}") from None

    @classmethod
    def for_target(cls, target: dict[str, Any], draft_vocab_size: int) -> "DraftConfig":
        """One layer shaped like those of the target, whose Hugging Face config is given."""
        return cls._read(target, draft_vocab_size=min(draft_vocab_size, target["vocab_size"]))

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> "DraftConfig":
        eagle = raw.get("eagle_config") or {}
        rope = raw.get("rope_parameters") or raw.get("rope_scaling") or {}
        unsupported = [key for key in _UNSUPPORTED if raw.get(key) or eagle.get(key)]
        if rope.get("rope_type", rope.get("type", "default")) != "default":
            unsupported.append("scaled RoPE")
        if unsupported:
            raise DraftError(f"config.json asks for {unsupported[0]}, which is not supported")
        # The config names layer outputs, and the output of layer k is the input of k + 1.
        outputs = eagle.get(_AUX_KEY)
        return cls._read(raw, aux_layers=[layer + 1 for layer in outputs] if outputs else None)

    def to_json(self) -> dict[str, Any]:
        raw = self.model_dump(exclude={"aux_layers"}) | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "hidden_act": "silu",
            "tie_word_embeddings": False,
        }
        if self.aux_layers:
            raw["eagle_config"] = {_AUX_KEY: [layer - 1 for layer in self.aux_layers]}
        return raw

    def captured_layers(self, target_depth: int) -> tuple[int, int, int]:
        """The layers whose inputs SGLang feeds this draft, in a target of the given depth."""
        low, middle, high = layers = self.aux_layers or (2, target_depth // 2, target_depth - 3)
        if not 0 <= low < middle < high < target_depth:
            raise DraftError(
                f"The draft reads layers {layers}, which are not three ascending layers of a "
                f"target with {target_depth}. Use a draft made for this target; a new one needs "
                "at least 7 layers."
            )
        return layers
