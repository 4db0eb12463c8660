"""Rotary position embedding, with the scalings that published drafts use."""

import torch
from torch import Tensor

from draft.eagle3.config import DraftConfig

SCALINGS = ("linear", "llama3", "yarn")


def _frequencies(config: DraftConfig) -> tuple[Tensor, float]:
    """Returns the inverse frequencies, and the factor that scales cos and sin."""
    if config.rope_scaling is None:
        exponents = torch.arange(0, config.head_dim, 2, device="cpu") / config.head_dim
        return 1 / config.rope_theta**exponents, 1.0
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    kind = config.rope_scaling["rope_type"]
    frequencies, attention_factor = ROPE_INIT_FUNCTIONS[kind](
        LlamaConfig.from_dict(config.to_json())
    )
    return frequencies, attention_factor


class Rope:
    """Applies the rotary position embedding of a draft's config."""

    def __init__(self, config: DraftConfig, device: torch.device) -> None:
        frequencies, self._attention_factor = _frequencies(config)
        self._frequencies = frequencies.to(device)

    def __call__(self, heads: Tensor, positions: Tensor) -> Tensor:
        """Rotates `heads`, which is [..., positions, head size], by their positions."""
        angles = positions[:, None] * self._frequencies
        cos, sin = angles.cos() * self._attention_factor, angles.sin() * self._attention_factor
        first, second = heads.chunk(2, -1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
        return rotated.to(heads.dtype)
