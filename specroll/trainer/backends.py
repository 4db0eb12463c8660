"""Gives a session one interface to Hugging Face and Megatron policies."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from draft import DraftError, Features, MegatronTarget
from draft.base import DraftShape
from draft.capture.hf import is_sharded
from specroll.config.settings import Config
from specroll.errors import ConfigError
from specroll.trainer.batch import Batch
from specroll.trainer.capture import Capture
from specroll.trainer.distill import DistillSample, inference, read_features
from specroll.trainer.draft_learner import DraftLearner, sampled_tokens
from specroll.trainer.packing import BatchPacker, HuggingFacePacker, MegatronPacker, without_ddp
from specroll_core.megatron_utils import context_group, data_group, forward_only
from weight_sync.sources.megatron import is_megatron


def _nothing_captured() -> RuntimeError:
    return RuntimeError(
        "Nothing was captured, so the draft cannot learn. Inside `capture`, call "
        "`policy(**part.inputs)` for the parts of `batch.split(n)`."
    )


def _is_data_parallel(policy: Any) -> bool:
    """Returns whether the policy is wrapped so that each rank can run it on other episodes."""
    meshes = (p.device_mesh for p in policy.parameters() if isinstance(p, DTensor))
    splits_tensors = any("tp" in (mesh.mesh_dim_names or ()) for mesh in meshes)
    is_wrapped = is_sharded(policy) or isinstance(policy, DistributedDataParallel)
    return is_wrapped and not splits_tensors


class PlainPolicy:
    """A Hugging Face model, under DDP, FSDP2 or neither, or Megatron chunks, with no capture."""

    packer: BatchPacker
    replicas: Any
    """The data-parallel group, or None."""

    def __init__(
        self, policy: nn.Module | Sequence[nn.Module], vocab_size: int, config: Config
    ) -> None:
        chunks = megatron_chunks(policy)
        self.source: Any = chunks or policy
        """The model in the form that `WeightSync.sync` takes as its target."""
        if chunks:
            if context_group().size() > 1 or config.train.share_prefixes:
                raise ConfigError(
                    "A Session's inputs for Megatron are whole sequences, one to a row. Turn off "
                    "context parallelism and train.share_prefixes."
                )
            self.replicas, self.packer = data_group(), MegatronPacker(chunks[0], vocab_size)
            return
        is_one_of_many = dist.is_initialized() and dist.get_world_size() > 1
        if is_one_of_many and not _is_data_parallel(self.source):
            raise ConfigError(
                "With several ranks, give Megatron chunks, or a policy under DDP or FSDP2 with no "
                "tensor parallelism. Apply `fully_shard` to the whole model, after its layers."
            )
        self.replicas = dist.group.WORLD if is_one_of_many else None
        self.packer = HuggingFacePacker(without_ddp(self.source), config.train.share_prefixes)
        if is_sharded(self.source):  # measuring takes a pass, which must not fall within another
            with suppress(DraftError):  # which is raised again wherever it matters
                _ = self.packer.logit_transform


class HuggingFacePolicy(PlainPolicy):
    """A Hugging Face model that a draft learns from."""

    learns = True
    """Whether this rank trains a replica of the draft."""
    packer: HuggingFacePacker

    def __init__(self, policy: nn.Module, draft: DraftShape, config: Config) -> None:
        super().__init__(policy, draft.vocab_size, config)
        self.target = self.packer.target
        self._layers = self.target.layers_for(draft)
        head = self.target.head
        token_bytes = (len(self._layers) + 1) * head.shape[1] * head.itemsize
        self._max_tokens = config.draft.capture_bytes // token_bytes

    @contextmanager
    def capture(self, batch: Batch, learner: DraftLearner | None, *, keeps: bool) -> Iterator[None]:
        """Watches the block's passes over batches. With `keeps`, `learner` gets their features."""
        assert learner
        self.target.gather_weights()
        capture = Capture(batch, self.target, self._max_tokens, learner if keeps else None)
        with self.target.capture(self._layers if keeps else (), capture):
            yield
        if batch.groups and not capture.saw_a_part:
            raise _nothing_captured()
        learner.skip(sampled_tokens(capture.without_room() if keeps else batch.trajectories))

    def features(self, episodes: Sequence[DistillSample]) -> list[Features]:
        """Runs a pass over `episodes` on all ranks, and returns their features on rank 0."""
        is_first = not self.replicas or dist.get_rank() == 0
        if not (is_first or self.target.is_sharded):
            return []
        found = read_features(self.packer, self._layers, episodes)
        self.target.gather_weights()
        return found if is_first else []


class MegatronPolicy(PlainPolicy):
    """The chunks of a megatron-core `GPTModel`, with the methods of `HuggingFacePolicy`."""

    def __init__(self, chunks: Sequence[nn.Module], draft: DraftShape, config: Config) -> None:
        super().__init__(chunks, draft.vocab_size, config)
        self.target = MegatronTarget(chunks, draft)
        self.learns = self.target.is_leader
        self._max_bytes = config.draft.capture_bytes

    @contextmanager
    def capture(self, batch: Batch, learner: DraftLearner | None, *, keeps: bool) -> Iterator[None]:
        if not keeps:
            yield
            if learner:
                learner.skip(sampled_tokens(batch.trajectories))
            return
        capture = self.target.capture(self._max_bytes, sequences=len(batch.trajectories))
        with capture as sequences:
            yield
            started = time.perf_counter()  # of gathering them from the other ranks
        if learner is None:
            return
        if batch.groups and not sequences:
            raise _nothing_captured()
        unseen = {episode for related in batch._related for episode in related.trajectories}
        for states in sequences:
            tokens = states.tokens.tolist()
            found = next((e for e in unseen if e.tokens == tokens[: len(e.tokens)]), None)
            if found:
                unseen.remove(found)
                episode = DistillSample.of(found)
                learner.keep([states.features(episode.sampled, episode.masks)])
        learner.skip(sampled_tokens(unseen.intersection(batch.trajectories)))
        learner.upkeep_s += time.perf_counter() - started

    def features(self, episodes: Sequence[DistillSample]) -> list[Features]:
        packed = self.packer.pack([e.tokens for e in episodes], [e.sampled for e in episodes])
        with inference(nn.ModuleList(self.source)), self.target.capture() as sequences:
            forward_only(self.source, packed.inputs | {"runtime_gather_output": False})
        return [s.features(e.sampled, e.masks) for s, e in zip(sequences, episodes, strict=False)]


def megatron_chunks(policy: nn.Module | Sequence[nn.Module]) -> list[nn.Module]:
    """Returns the policy's Megatron chunks, or an empty list for a Hugging Face model."""
    chunks = list(policy) if isinstance(policy, Sequence) else [policy]
    if isinstance(policy, Sequence) and not (chunks and all(map(is_megatron, chunks))):
        raise ConfigError("A list as `policy` must hold the chunks of a megatron-core GPTModel.")
    return chunks if is_megatron(chunks[0]) else []
