"""Applies the engine's grammar masks to a Megatron model's logits, in every pass of slime's."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor

from draft import TokenMasks
from rollout import RolloutError
from rollout.chat.chat_template import ChatTemplate
from rollout.grammar.constraint import Grammars
from specroll.hub import TOKENIZER_FILES, local_folder
from specroll.slime import shared_store
from specroll.slime.settings import SlimeSettings, constrains
from specroll.slime.shared_store import TurnSpan
from specroll_core.megatron_utils import (
    boundaries_of,
    context_group,
    rows_of_sequences,
    unwrapped,
    vocabulary_shard,
)

# A masked logit. Its probability is exactly 0 in float32; -inf would make slime's entropy NaN.
FILL = -1e4
_ROWS_PER_CHUNK = 512

_masked: WeakSet[Any] = WeakSet()


class LogitRow:
    """A rank's logits for one row of a micro-batch: packed sequences, or a padded one."""

    def __init__(self, own_tokens: Tensor, boundaries: Tensor | None, logits: Tensor) -> None:
        group, width = context_group(), logits.shape[1]
        shards = [own_tokens.contiguous()]
        if group.size() > 1:
            shards = [torch.empty_like(shards[0]) for _ in range(group.size())]
            dist.all_gather(shards, own_tokens.contiguous(), group=group)
        tokens = torch.cat(shards).cpu()
        self._layout = rows_of_sequences(len(tokens), boundaries, group.size())
        self._first_row = group.rank() * len(logits)
        self.sequences = [tokens[rows] for rows in self._layout]
        """The whole sequences, of which other context-parallel ranks score a part."""
        self.logits = logits
        self.token_ids = torch.arange(width, device=logits.device) + vocabulary_shard() * width
        """The token of each column."""

    def scoring(self, sequence: int, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns which of a sequence's positions this rank scores, and their rows in `logits`."""
        rows = self._layout[sequence][positions - 1] - self._first_row
        own = ((rows >= 0) & (rows < len(self.logits))).nonzero()[:, 0]
        return own, rows[own].to(self.logits.device)


def logit_rows(kwargs: Any, output: Tensor) -> Iterator[LogitRow]:
    """Takes a forward hook's arguments. Writing to the logits bypasses autograd."""
    boundaries = boundaries_of(kwargs.get("packed_seq_params"))
    for own_tokens, logits in zip(kwargs["input_ids"], output.data, strict=True):
        yield LogitRow(own_tokens, boundaries, logits)


class _Replayed:
    """The masks of this iteration's samples, by key, since slime makes several passes over them."""

    def __init__(self) -> None:
        self._masks: dict[bytes, tuple[Tensor, TokenMasks]] = {}
        self._has_trained = False

    def begin_pass(self, *, trains: bool) -> None:
        """Forgets all masks at the first hook after a training pass, which starts an iteration."""
        if self._has_trained:
            self._masks.clear()
        self._has_trained = trains

    def of(self, model: str, sequences: Sequence[Tensor]) -> list[tuple[Tensor, TokenMasks]]:
        """Returns each sequence's constrained positions, and their masks."""
        keys = list(map(shared_store.key_of, sequences))
        new = {k: tokens for k, tokens in zip(keys, sequences, strict=True) if k not in self._masks}
        for key, metadata in zip(new, shared_store.metadata_for(new) if new else (), strict=True):
            if key and metadata is None:
                raise RolloutError(
                    "The trainer has a sample that specroll's rollout function did not return, so "
                    "its grammar is unknown. Don't change a sample's tokens after the rollout. If "
                    "slime is replaying a batch, specroll's Ray actor was lost with its grammars: "
                    "resume from the checkpoint under a new --rollout-session-id."
                )
            constrained = [span for span in (metadata.spans if metadata else ()) if span.constraint]
            self._masks[key] = sampled_under(model, new[key], constrained)
        return [self._masks[key] for key in keys]


_replayed = _Replayed()


def _mask(model: str, chunk: Any, args: Any, kwargs: Any, output: Tensor) -> None:
    """Masks, in place, the logits that score constrained tokens. This is a forward hook."""
    # Bypassing autograd is safe: a logit with probability 0 already has gradient 0.
    for row in logit_rows(kwargs, output):
        is_padding = row.token_ids >= grammars_of(model).vocab_size
        for sequence, (positions, masks) in enumerate(_replayed.of(model, row.sequences)):
            own, rows = row.scoring(sequence, positions)
            for start in range(0, len(own), _ROWS_PER_CHUNK):
                some = slice(start, start + _ROWS_PER_CHUNK)
                is_masked = ~masks.take(own[some]).allowed(row.token_ids) | is_padding
                row.logits[rows[some]] = row.logits[rows[some]].masked_fill_(is_masked, FILL)


def mask_logits(
    args: Namespace, settings: SlimeSettings, model: Sequence[Any], *, trains: bool
) -> None:
    """Installs the masking hook on the model's last stage, once, for all later passes.

    That covers the reference and old policies, which are the same modules with other weights.
    `trains` says whether the coming pass is the first training step, or one for log-probs.
    """
    _replayed.begin_pass(trains=trains)
    for chunk in map(unwrapped, model):
        if constrains(args, settings) and chunk.post_process and chunk not in _masked:
            chunk.register_forward_hook(partial(_mask, args.hf_checkpoint), with_kwargs=True)
            _masked.add(chunk)


@cache
def grammars_of(model: str) -> Grammars:
    return Grammars(ChatTemplate(local_folder(model, TOKENIZER_FILES)))


def sampled_under(
    model: str, tokens: Tensor, spans: Sequence[TurnSpan]
) -> tuple[Tensor, TokenMasks]:
    """Returns the positions of the tokens in `spans`, and the mask that each was sampled under."""
    positions = torch.tensor([at for s in spans for at in range(s.start, s.stop)], dtype=torch.long)
    if not any(span.constraint for span in spans):
        return positions, TokenMasks.unconstrained(len(positions))
    masks = [
        mask
        for span in spans
        for mask in grammars_of(model).audit(
            span.constraint, tokens[span.start : span.stop].tolist()
        )
    ]
    return positions, TokenMasks.from_bytes(masks)
