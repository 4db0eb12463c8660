"""Captures hidden states from a megatron-core GPTModel, however it is sharded.

Hooks only copy to the host. All communication waits until the schedule is over, so that it cannot
interleave with the pipeline's.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from inspect import signature
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from draft.capture.megatron_utils import boundaries_of, rows_of_sequences, unwrapped
from draft.eagle3.config import DraftConfig
from draft.errors import DraftError
from draft.features import Features
from draft.masks import TokenMasks

# The key of the final hidden state. Aux hidden states are keyed by their layer's index.
_FINAL = -1


@dataclass(frozen=True, eq=False)
class SequenceStates:
    """The tokens and hidden states of one sequence in a micro-batch, with any trailing padding."""

    tokens: Tensor
    aux: Tensor
    final: Tensor

    def features(self, sampled: Tensor, masks: TokenMasks | None = None) -> Features:
        """Builds the features of this sequence, up to its last sampled token.

        Args:
            sampled: The ascending positions of the tokens that the policy sampled.
            masks: The grammar's mask at each of those positions. None allows every token.

        Returns:
            The features, without padding.
        """
        end = int(sampled[-1]) + 1 if len(sampled) else 0
        masks = masks or TokenMasks.unconstrained(len(sampled))
        return Features(
            self.tokens[:end], self.aux[:end].clone(), sampled, self.final[sampled - 1], masks
        )


@dataclass
class _MicroBatch:
    """The part of one micro-batch that this rank recorded.

    Only the first pipeline stage is sure to see the tokens and the sequence boundaries.
    """

    length: int = 0
    size: int = 0
    tokens: Tensor | None = None
    boundaries: Tensor | None = None
    states: dict[int, Tensor] = field(default_factory=dict)


class _Recorder:
    """The forward hooks that record one model chunk's hidden states.

    Every chunk sees the micro-batches in the same order, so the count of calls identifies each.
    """

    def __init__(
        self, batches: dict[int, _MicroBatch], max_tokens: int, shards: int, training_only: bool
    ) -> None:
        self._batches = batches
        self._remaining_tokens = max_tokens
        self._shards = shards
        self._training_only = training_only
        self._calls = 0
        self._current: _MicroBatch | None = None

    def begin(self, chunk: Any, args: Any, kwargs: Any) -> None:
        if self._training_only and not torch.is_grad_enabled():
            return
        given = signature(chunk.forward).bind_partial(*args, **kwargs).arguments
        if chunk.pre_process:
            size, length = given["input_ids"].shape
        else:
            length, size, _ = chunk.decoder.input_tensor.shape
            length *= self._shards
        self._calls += 1
        self._remaining_tokens -= size * length
        if self._remaining_tokens < 0:
            return
        self._current = batch = self._batches[self._calls]
        batch.length, batch.size = length, size
        if chunk.pre_process:
            batch.tokens = given["input_ids"].T.to("cpu", copy=True)
            batch.boundaries = boundaries_of(given.get("packed_seq_params"))

    def end(self, chunk: Any, args: Any, output: Any) -> None:
        self._current = None  # so a recomputation in the backward pass is not recorded

    def _keep(self, key: int, state: Tensor) -> None:
        if self._current:
            self._current.states[key] = state.detach().to("cpu", copy=True)

    def keep_input(self, key: int, layer: nn.Module, args: Any, kwargs: Any) -> None:
        self._keep(key, args[0] if args else kwargs["hidden_states"])

    def keep_output(self, norm: nn.Module, args: Any, output: Tensor) -> None:
        self._keep(_FINAL, output)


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

    Raises:
        DraftError: The draft is for another target, or `overlap_moe_expert_parallel_comm` is on.
    """

    def __init__(self, model: nn.Module | Sequence[nn.Module], draft: DraftConfig) -> None:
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

    def _attach(self, chunk: Any, recorder: _Recorder, hooks: ExitStack) -> list[int]:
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
            keys.append(_FINAL)
        return keys

    @contextmanager
    def capture(
        self, max_bytes: int = 2**32, *, training_only: bool = False
    ) -> Iterator[list[SequenceStates]]:
        """Records the forward passes in the block, which must span whole pipeline schedules.

        The ranks communicate when the block ends. That also updates a leader's `embedding` and
        `head`.

        Args:
            max_bytes: The limit on hidden states. Only the first micro-batches that fit are kept.
            training_only: Whether to ignore forward passes that run without gradients.

        Yields:
            A list that is filled with the recorded sequences when the block ends. It stays empty on
            ranks that are not leaders.
        """
        config = self._config
        token_bytes = (len(self._layers) + 1) * config.hidden_size * config.params_dtype.itemsize
        max_tokens = max_bytes // token_bytes // self._cp.size()
        shards = self._tp.size() if config.sequence_parallel else 1
        sequences: list[SequenceStates] = []
        batches: dict[int, _MicroBatch] = defaultdict(_MicroBatch)
        with ExitStack() as hooks:
            recorders = [
                (chunk, _Recorder(batches, max_tokens, shards, training_only))
                for chunk in self._chunks
            ]
            local_keys = [
                key for chunk, recorder in recorders for key in self._attach(chunk, recorder, hooks)
            ]
            yield sequences
        stages: list[Any] = [None] * self._pp.size()
        dist.all_gather_object(stages, local_keys, group=self._pp)
        stage_of = {key: stage for stage, keys in enumerate(stages) for key in keys}
        self._gather_weights(stage_of[_FINAL])
        for index in sorted(batches):
            sequences += self._assemble(batches.pop(index), stage_of)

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
            head = (
                self._all_gather(last.output_layer.weight, self._tp)[rows]
                if last.post_process
                else None
            )
            head = self._to_leader(head, last_stage, (self._vocab_size, self._config.hidden_size))
            if head is not None:
                self.head = head

    def _assemble(self, batch: _MicroBatch, stage_of: dict[int, int]) -> list[SequenceStates]:
        """Gathers one micro-batch on the leader, and splits it into sequences."""
        shape = (batch.length * self._cp.size(), batch.size, self._config.hidden_size)
        states = []
        for key in (*self._layers, _FINAL):
            if (state := batch.states.get(key)) is not None:
                state = state.to(self._config.params_dtype)
                if self._config.sequence_parallel:
                    state = self._all_gather(state, self._tp)
                state = self._all_gather(state, self._cp)
            if (state := self._to_leader(state, stage_of[key], shape)) is not None:
                states.append(state.cpu())
        if batch.tokens is None:
            return []
        tokens = self._all_gather(batch.tokens, self._cp).cpu()
        if not self.is_leader:
            return []
        aux, final = torch.cat(states[:-1], -1), states[-1]
        return [
            SequenceStates(tokens[rows, column], aux[rows, column], final[rows, column])
            for column in range(batch.size)
            for rows in rows_of_sequences(len(tokens), batch.boundaries, self._cp.size())
        ]
