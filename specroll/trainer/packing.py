"""Lays token sequences out as the inputs of one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence

from draft.capture.hf import HuggingFaceTarget, is_sharded
from specroll.errors import ConfigError
from specroll_core.log_probs import LogitTransform
from specroll_core.megatron_utils import unwrapped

_Layout = tuple[dict[str, Tensor], list[Tensor]]


@dataclass(frozen=True, eq=False)
class Packed:
    """The inputs of one forward pass, and where each sequence's tokens and logits are."""

    inputs: dict[str, Any]
    rows: list[Tensor]
    """For each sequence, where its tokens are in `input_ids.flatten()`."""
    logit_rows: Tensor
    """For each sampled token in turn, the row of `logits.flatten(0, 1)` that scores it."""
    hidden_rows: Tensor
    """The same rows, among the hidden states of all tokens."""
    logits_shape: tuple[int, int]
    """Without the vocabulary."""
    vocab_size: int | None = None
    """If the logits are padded beyond it."""


def _padded(sequences: Sequence[Sequence[int]], *, with_mask: bool) -> _Layout:
    """Puts each sequence in a row of its own, padded on the right."""
    tensors = [torch.tensor(tokens) for tokens in sequences]
    input_ids = pad_sequence(tensors, batch_first=True)
    rows = [i * input_ids.shape[1] + torch.arange(len(t)) for i, t in enumerate(tensors)]
    inputs = {"input_ids": input_ids}
    if with_mask:
        ones = [torch.ones_like(tokens) for tokens in tensors]
        inputs["attention_mask"] = pad_sequence(ones, batch_first=True)
    return inputs, rows


def _prefix_tree(sequences: Sequence[Sequence[int]], dtype: torch.dtype) -> _Layout:
    """Puts all sequences in one row that holds each distinct prefix once.

    The attention mask lets a token see only the tokens before it in its own sequence.
    """
    nodes: dict[tuple[int, int], int] = {}
    rows = []
    for tokens in sequences:
        path = [-1]
        for token in tokens:
            path.append(nodes.setdefault((path[-1], token), len(nodes)))
        rows.append(torch.tensor(path[1:]))
    positions = torch.empty(len(nodes), dtype=torch.long)
    visible = torch.zeros(len(nodes), len(nodes), dtype=torch.bool)
    for sequence_rows in rows:
        positions[sequence_rows] = depth = torch.arange(len(sequence_rows))
        visible[sequence_rows[:, None], sequence_rows] = depth[:, None] >= depth
    bias = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)
    inputs = {
        "input_ids": torch.tensor([[token for _, token in nodes]]),
        "position_ids": positions[None],
        "attention_mask": bias[None, None],
    }
    return inputs, rows


def _scoring_rows(rows: Sequence[Tensor], sampled: Sequence[Tensor]) -> Tensor:
    return torch.cat([own[at - 1] for own, at in zip(rows, sampled, strict=True)])


def without_ddp(model: Any) -> Any:
    return model.module if isinstance(model, DistributedDataParallel) else model


class HuggingFacePacker:
    """Packs sequences for a Hugging Face model, padded or with shared prefixes."""

    def __init__(self, policy: Any, share_prefixes: bool) -> None:
        self._policy = policy
        self._share_prefixes = share_prefixes
        self._other_transforms: WeakKeyDictionary[nn.Module, LogitTransform] = WeakKeyDictionary()
        config = policy.config
        takes_any_mask = config._attn_implementation in ("sdpa", "eager")
        if share_prefixes and (not takes_any_mask or getattr(config, "sliding_window", None)):
            raise ConfigError(
                "train.share_prefixes needs sdpa or eager attention without a sliding window. "
                "Set it to false."
            )

    @cached_property
    def target(self) -> HuggingFaceTarget:
        return HuggingFaceTarget(self._policy)

    @property
    def logit_transform(self) -> LogitTransform:
        return self.target.logit_transform

    def model_in(self, wrapped: nn.Module) -> tuple[nn.Module, LogitTransform]:
        """Returns the policy or another model, such as a reference, and how it makes logits."""
        if any(module is self._policy for module in wrapped.modules()):
            return self._policy, self.logit_transform
        model = without_ddp(wrapped)
        if model not in self._other_transforms:
            self._other_transforms[model] = HuggingFaceTarget(model).logit_transform
        return model, self._other_transforms[model]

    @property
    def _needs_padding_mask(self) -> bool:
        """Whether the policy gains from knowing where the padding is, which no token attends to.

        Flash attention skips it, and a router's balancing loss leaves it out. With SDPA, a mask
        becomes a square one, and rules out the causal kernel.
        """
        config = self._policy.config
        balances = getattr(config.get_text_config(), "output_router_logits", False)
        return bool(balances or config._attn_implementation != "sdpa")

    def pack(self, sequences: Sequence[Sequence[int]], sampled: Sequence[Tensor]) -> Packed:
        """Returns inputs that compute logits only for the tokens at the `sampled` positions."""
        if self._share_prefixes:
            inputs, rows = _prefix_tree(sequences, self._policy.dtype)
        else:
            inputs, rows = _padded(sequences, with_mask=self._needs_padding_mask)
        width = inputs["input_ids"].shape[1]
        scoring = _scoring_rows(rows, sampled)
        inputs["logits_to_keep"], column = (scoring % width).unique(return_inverse=True)
        logit_rows = scoring // width * len(inputs["logits_to_keep"]) + column
        shape = (len(inputs["input_ids"]), len(inputs["logits_to_keep"]))
        device = self._policy.device
        if is_sharded(self._policy) and torch.cuda.is_initialized():  # it may be offloaded
            device = torch.device("cuda", torch.cuda.current_device())
        on_device = {name: tensor.to(device) for name, tensor in inputs.items()}
        given = on_device | {"use_cache": False}
        return Packed(given, rows, logit_rows.to(device), scoring.to(device), shape)


class MegatronPacker:
    """Packs sequences for a Megatron model, padded to a multiple of the tensor-parallel size."""

    logit_transform = LogitTransform()

    def __init__(self, chunk: Any, vocab_size: int) -> None:
        self._chunk = unwrapped(chunk)
        self._vocab_size = vocab_size

    def pack(self, sequences: Sequence[Sequence[int]], sampled: Sequence[Tensor]) -> Packed:
        device = next(self._chunk.parameters()).device
        shards = self._chunk.config.tensor_model_parallel_size
        size, length = len(sequences), -(-max(map(len, sequences)) // shards) * shards
        input_ids = torch.tensor([[*tokens, *[0] * (length - len(tokens))] for tokens in sequences])
        rows = [i * length + torch.arange(len(tokens)) for i, tokens in enumerate(sequences)]
        # Transformer Engine is causal by itself, and Megatron's own attention needs the mask.
        is_local = any(
            type(part).__name__ == "DotProductAttention" for part in self._chunk.modules()
        )
        future = None
        if is_local:
            future = torch.ones(1, 1, length, length, dtype=torch.bool, device=device).triu(1)
        inputs = {
            "input_ids": input_ids.to(device),
            "position_ids": torch.arange(length, device=device).expand(size, length),
            "attention_mask": future,
            "runtime_gather_output": True,
        }
        scoring = _scoring_rows(rows, sampled).to(device)
        return Packed(inputs, rows, scoring, scoring, (size, length), self._vocab_size)


BatchPacker = HuggingFacePacker | MegatronPacker
