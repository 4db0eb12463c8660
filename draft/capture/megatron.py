"""Captures hidden states from a megatron-core GPTModel, however it is sharded.

Hooks only copy to the host. All communication waits until the schedule is over, so that it cannot
interleave with the pipeline's.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from draft.base import DraftShape
from draft.capture.megatron_recorder import FINAL, Recorder, Recording, SequenceId
from draft.features import Features, Window
from draft.windows import WindowChooser
from specroll_core.errors import DraftError
from specroll_core.masks import TokenMasks
from specroll_core.megatron_utils import rows_of_sequences, unwrapped


@dataclass(frozen=True, eq=False)
class SequenceStates:
    """The tokens and hidden states of one sequence in a micro-batch, with any trailing padding."""

    tokens: Tensor
    aux: Tensor
    final: Tensor
    positions: Tensor | None = None
    """The positions of the rows of `aux` and `final`, if those are only a window of `tokens`."""

    def features(self, sampled: Tensor, masks: TokenMasks | None = None) -> Features:
        """Builds the features of this sequence, up to its last sampled token.

        They have no padding, and those of a window have only the sampled tokens in it.

        Args:
            sampled: The ascending positions of the tokens that the policy sampled.
            masks: The grammar's mask at each of those positions. None allows every token.
        """
        masks = masks or TokenMasks.unconstrained(len(sampled))
        tokens = self.tokens[: int(sampled[-1]) + 1 if len(sampled) else 0]
        positions = history = None
        if self.positions is not None:
            tokens, sampled, chosen = Window.of(self.tokens, sampled, self.positions)
            masks, positions = masks.take(chosen), self.positions[: len(tokens)]
            history = self.tokens
        aux, final = self.aux[: len(tokens)].clone(), self.final[sampled - 1]
        return Features(tokens, aux, sampled, final, masks, positions=positions, history=history)


class MegatronTarget:
    """Captures a Megatron model's hidden states, embedding and head for draft training.

    Every rank must make every call. Each data-parallel replica's results go to its leader: the rank
    that is 0 in the tensor-, context- and pipeline-parallel groups.

    Args:
        model: This rank's `GPTModel` or its list of chunks, with or without wrappers such as DDP.
        draft: The config of the draft to be trained, which selects the aux layers.

    Attributes:
        is_leader: Whether this rank receives its replica's results.
        group: The data-parallel process group. On a leader, it consists of all leaders.
        embedding: On a leader, the unsharded embedding as of the last `capture`.
        head: On a leader, the unsharded output matrix as of the last `capture`.
        skipped: On a leader, the tokens of the sequences of which the last `capture` kept nothing.

    Raises:
        DraftError: The draft is for another target, or `overlap_moe_expert_parallel_comm` is on.
    """

    def __init__(self, model: nn.Module | Sequence[nn.Module], draft: DraftShape) -> None:
        from megatron.core import parallel_state as state

        self._chunks = [
            unwrapped(chunk) for chunk in (model if isinstance(model, Sequence) else [model])
        ]
        self._config = config = self._chunks[0].config
        if config.overlap_moe_expert_parallel_comm:
            raise DraftError(
                "With overlap_moe_expert_parallel_comm, Megatron skips the model's forward method, "
                "so nothing can be captured. Turn it off."
            )
        padded = self._chunks[0].vocab_size
        self._vocab_size = draft.vocab_size
        self._layers = draft.layers_in(
            min(padded, draft.vocab_size), config.hidden_size, config.num_layers
        )
        self._tp = state.get_tensor_model_parallel_group()
        self._cp = state.get_context_parallel_group()
        self._pp = state.get_pipeline_model_parallel_group()
        self._device = next(self._chunks[0].parameters()).device
        self._is_stage_leader = self._tp.rank() == self._cp.rank() == 0
        self.is_leader = self._is_stage_leader and self._pp.rank() == 0
        self.group = state.get_data_parallel_group()
        self.embedding = self.head = torch.empty(0, device=self._device)
        self.skipped: list[Tensor] = []

    def _attach(self, chunk: Any, recorder: Recorder, hooks: ExitStack) -> list[int]:
        """Registers the recorder's hooks on `chunk`, and returns the keys of its states."""
        hooks.enter_context(chunk.register_forward_pre_hook(recorder.begin, with_kwargs=True))
        hooks.enter_context(chunk.register_forward_hook(recorder.end))
        keys = []
        for layer in chunk.decoder.layers:
            if (key := layer.layer_number - 1) in self._layers:
                keep = partial(recorder.keep_input, key)
                hooks.enter_context(layer.register_forward_pre_hook(keep, with_kwargs=True))
                keys.append(key)
        if chunk.post_process:
            norm = chunk.decoder.final_layernorm
            hooks.enter_context(norm.register_forward_hook(recorder.keep_output))
            keys.append(FINAL)
        return keys

    @contextmanager
    def capture(
        self, max_bytes: int = 2**32, *, training_only: bool = False, sequences: int | None = None
    ) -> Iterator[list[SequenceStates]]:
        """Records the forward passes in the block, which must span whole pipeline schedules.

        The ranks communicate when the block ends. That also updates a leader's `embedding` and
        `head`.

        Args:
            max_bytes: The limit on hidden states.
            training_only: Whether to ignore forward passes that run without gradients.
            sequences: How many sequences this replica will see. Given that, a random sample is
                kept, with long ones cut to windows. By default the first that fit are kept.

        Yields:
            A list that is filled with the recorded sequences when the block ends. It stays empty on
            ranks that are not leaders.
        """
        config = self._config
        token_bytes = (len(self._layers) + 1) * config.hidden_size * config.params_dtype.itemsize
        shard, shards = self._cp.rank(), self._cp.size()
        if config.sequence_parallel:
            shard, shards = shard * self._tp.size() + self._tp.rank(), shards * self._tp.size()
        captured: list[SequenceStates] = []
        recorders, local_keys = [], []
        with ExitStack() as hooks:
            for chunk in self._chunks:
                # A whole sequence is needed to compare the engine's verify steps with a replay.
                chooser: WindowChooser[SequenceId] = WindowChooser(
                    max_bytes // token_bytes, sequences, one_whole=bool(sequences)
                )
                recorders.append(
                    Recorder(chooser, shard, shards, self._cp.size(), training_only=training_only)
                )
                local_keys += self._attach(chunk, recorders[-1], hooks)
            yield captured
        stages: list[Any] = [None] * self._pp.size()
        dist.all_gather_object(stages, local_keys, group=self._pp)
        stage_of = {key: stage for stage, keys in enumerate(stages) for key in keys}
        self._gather_weights(stage_of[FINAL])
        tokens = self._gather_tokens(recorders[0])
        for sequence, window in recorders[0].windows.items():
            recordings = [recorder.recordings.pop(sequence) for recorder in recorders]
            if states := self._assemble(recordings, stage_of):
                whole = tokens.pop(sequence)
                positions = window if len(window) < len(whole) else None
                captured.append(
                    SequenceStates(whole, torch.cat(states[:-1], -1), states[-1], positions)
                )
        self.skipped = list(tokens.values())

    def _all_gather(self, shard: Tensor, group: Any) -> Tensor:
        """Concatenates the shards of `group` along the first dimension, in rank order."""
        shard = shard.detach().to(self._device).contiguous()
        if group.size() == 1:
            return shard
        whole = shard.new_empty((group.size() * len(shard), *shard.shape[1:]))
        dist.all_gather(list(whole.chunk(group.size())), shard, group=group)
        return whole

    def _to_leader(
        self, tensor: Tensor | None, stage: int, shape: tuple[int, ...]
    ) -> Tensor | None:
        """Sends `tensor` from pipeline stage `stage` to the leader. Other ranks get None."""
        if self._is_stage_leader and stage > 0 and tensor is not None:
            dist.send(tensor.contiguous(), group=self._pp, group_dst=0)
        elif self.is_leader and stage > 0:
            tensor = torch.empty(shape, dtype=self._config.params_dtype, device=self._device)
            dist.recv(tensor, group=self._pp, group_src=stage)
        return tensor if self.is_leader else None

    def _gather_weights(self, last_stage: int) -> None:
        """Gathers the embedding and the head on the leader, without vocabulary padding."""
        first, last, rows = self._chunks[0], self._chunks[-1], slice(self._vocab_size)
        if first.pre_process:
            embedding = self._all_gather(first.embedding.word_embeddings.weight, self._tp)[rows]
            if self.is_leader:
                self.embedding = self.head = embedding
        if not first.share_embeddings_and_output_weights:
            head = None
            if last.post_process:
                head = self._all_gather(last.output_layer.weight, self._tp)[rows]
            head = self._to_leader(head, last_stage, (self._vocab_size, self._config.hidden_size))
            if head is not None:
                self.head = head

    def _gather_tokens(self, recorder: Recorder) -> dict[SequenceId, Tensor]:
        """Returns the tokens of every sequence on the leader, and nothing on the other ranks."""
        found = {}
        for call, (local, boundaries) in enumerate(recorder.micro_batches):
            tokens = self._all_gather(local, self._cp).cpu()
            if not self.is_leader:
                continue
            sequences = rows_of_sequences(len(tokens), boundaries, self._cp.size())
            for index, rows in enumerate(sequences):
                for column in range(tokens.shape[1]):
                    found[SequenceId(call, column, index)] = tokens[rows, column]
        return found

    def _assemble(self, recordings: list[Recording], stage_of: dict[int, int]) -> list[Tensor]:
        """Returns one window's aux and final states on the leader, and nothing on other ranks."""
        is_local, config = recordings[0].is_local, self._config
        held = {key: state for recording in recordings for key, state in recording.states.items()}
        shape, states = (len(is_local), config.hidden_size), []
        for key in (*self._layers, FINAL):
            state = None
            if key in held:
                # Each row is on one rank, and zero on the others, so their sum is exact.
                state = torch.zeros(shape, dtype=config.params_dtype, device=self._device)
                state[is_local.nonzero()[:, 0]] = held[key].to(state)
                for group in (self._tp, self._cp) if config.sequence_parallel else (self._cp,):
                    dist.all_reduce(state, group=group)
            state = self._to_leader(state, stage_of[key], shape)
            if state is not None:
                states.append(state.cpu())
        return states
