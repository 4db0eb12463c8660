"""Copies this rank's part of some windows to the host, in a Megatron chunk's forward hooks."""

from dataclasses import dataclass, field
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from draft.windows import WindowChooser
from specroll_core.megatron_utils import boundaries_of, rows_of_sequences

FINAL = -1
"""The key of the final hidden state. Aux hidden states are keyed by their layer's index."""


class SequenceId(NamedTuple):
    """Names a sequence: its micro-batch, its column, and its place among that column's."""

    call: int
    column: int
    place: int


@dataclass
class Recording:
    """The part of one sequence's window that this rank holds."""

    is_local: Tensor
    """Whether this rank has each position of the window."""
    rows: Tensor
    """The rows of this rank's hidden states that those are."""
    states: dict[int, Tensor] = field(default_factory=dict)


class Recorder:
    """The forward hooks that record windows of one model chunk's hidden states.

    Every chunk sees the micro-batches in the same order, and so chooses the same windows. Each
    micro-batch's rows are in `shards` equal parts over the ranks, and this rank has part `shard`.
    """

    def __init__(
        self,
        chooser: WindowChooser[SequenceId],
        shard: int,
        shards: int,
        cp_size: int,
        *,
        training_only: bool,
    ) -> None:
        self.windows = chooser.kept
        self.recordings: dict[SequenceId, Recording] = {}
        self.micro_batches: list[tuple[Tensor, Tensor | None]] = []
        """On the first stage, this rank's tokens and the sequence boundaries of each."""
        self._chooser = chooser
        self._shard, self._shards, self._cp_size = shard, shards, cp_size
        self._training_only = training_only
        self._calls = 0
        self._current: list[SequenceId] = []

    def begin(self, chunk: Any, args: Any, kwargs: Any) -> None:
        if self._training_only and not torch.is_grad_enabled():
            return
        given = signature(chunk.forward).bind_partial(*args, **kwargs).arguments
        boundaries = boundaries_of(given.get("packed_seq_params"))
        if chunk.pre_process:
            size, length = given["input_ids"].shape
            length *= self._cp_size
            self.micro_batches.append((given["input_ids"].T.to("cpu", copy=True), boundaries))
        else:
            length, size, _ = chunk.decoder.input_tensor.shape
            length *= self._shards
        layout, local = rows_of_sequences(length, boundaries, self._cp_size), length // self._shards
        offered = [SequenceId(self._calls, c, i) for c in range(size) for i in range(len(layout))]
        for sequence in offered:
            self._chooser.offer(sequence, len(layout[sequence.place]))
        self.recordings = {key: one for key, one in self.recordings.items() if key in self.windows}
        self._current = [sequence for sequence in offered if sequence in self.windows]
        for sequence in self._current:
            rows = layout[sequence.place][self.windows[sequence]]
            is_local = rows // local == self._shard
            self.recordings[sequence] = Recording(is_local, rows[is_local] % local)
        self._calls += 1

    def end(self, chunk: Any, args: Any, output: Any) -> None:
        self._current = []  # so a recomputation in the backward pass is not recorded

    def _keep(self, key: int, state: Tensor) -> None:
        for sequence in self._current:
            recording = self.recordings[sequence]
            recording.states[key] = state.detach()[recording.rows, sequence.column].cpu()

    def keep_input(self, key: int, layer: nn.Module, args: Any, kwargs: Any) -> None:
        self._keep(key, args[0] if args else kwargs["hidden_states"])

    def keep_output(self, norm: nn.Module, args: Any, output: Tensor) -> None:
        self._keep(FINAL, output)
