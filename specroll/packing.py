"""Lays token sequences out as the inputs of one Hugging Face forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from specroll.errors import ConfigError

_Layout = tuple[dict[str, Tensor], list[Tensor]]


@dataclass(frozen=True, eq=False)
class Packed:
    inputs: dict[str, Any]
    rows: list[Tensor]
    """For each sequence, where its tokens are in `input_ids.flatten()`."""
    logit_rows: Tensor
    """For each sampled token in turn, the row of `logits.flatten(0, 1)` that scores it."""


def _padded(sequences: Sequence[Sequence[int]]) -> _Layout:
    tensors = [torch.tensor(tokens) for tokens in sequences]
    input_ids = pad_sequence(tensors, batch_first=True)
    mask = pad_sequence([torch.ones_like(tokens) for tokens in tensors], batch_first=True)
    rows = [i * input_ids.shape[1] + torch.arange(len(t)) for i, t in enumerate(tensors)]
    return {"input_ids": input_ids, "attention_mask": mask}, rows


def _prefix_tree(sequences: Sequence[Sequence[int]], dtype: torch.dtype) -> _Layout:
    """One row that holds each distinct prefix once. A token attends to its ancestors."""
    nodes: dict[tuple[int, int], int] = {}
    rows = []
    for tokens in sequences:
        path = [-1]
        for token in tokens:
            path.append(nodes.setdefault((path[-1], token), len(nodes)))
        rows.append(torch.tensor(path[1:]))
    positions = torch.empty(len(nodes), dtype=torch.long)
    visible = torch.zeros(len(nodes), len(nodes), dtype=torch.bool)
    for own in rows:
        positions[own] = depth = torch.arange(len(own))
        visible[own[:, None], own] = depth[:, None] >= depth
    bias = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)
    inputs = {
        "input_ids": torch.tensor([[token for _, token in nodes]]),
        "position_ids": positions[None],
        "attention_mask": bias[None, None],
    }
    return inputs, rows


class Packer:
    def __init__(self, policy: Any, share_prefixes: bool) -> None:
        self._policy = policy
        self._share_prefixes = share_prefixes
        config = policy.config
        takes_any_mask = config._attn_implementation in ("sdpa", "eager")
        if share_prefixes and (not takes_any_mask or getattr(config, "sliding_window", None)):
            raise ConfigError(
                "train.share_prefixes needs sdpa or eager attention without a sliding window. "
                "Set it to false."
            )

    def pack(self, sequences: Sequence[Sequence[int]], sampled: Sequence[Tensor]) -> Packed:
        """Logits are computed only where they score a token at one of the `sampled` positions."""
        if self._share_prefixes:
            inputs, rows = _prefix_tree(sequences, self._policy.dtype)
        else:
            inputs, rows = _padded(sequences)
        width = inputs["input_ids"].shape[1]
        scoring = torch.cat([own[at - 1] for own, at in zip(rows, sampled, strict=True)])
        inputs["logits_to_keep"], column = (scoring % width).unique(return_inverse=True)
        logit_rows = scoring // width * len(inputs["logits_to_keep"]) + column
        device = self._policy.device
        on_device = {name: tensor.to(device) for name, tensor in inputs.items()}
        return Packed(on_device | {"use_cache": False}, rows, logit_rows.to(device))
