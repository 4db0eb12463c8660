"""Gives a session one interface to Hugging Face and Megatron policies."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from draft import Features, MegatronTarget
from draft.capture.hf import HuggingFaceTarget, TargetWeights
from draft.capture.megatron_utils import context_group, data_group, forward_only
from draft.eagle3.config import DraftConfig
from specroll.config import Config
from specroll.errors import ConfigError
from specroll.trainer.batch import Batch, Capture
from specroll.trainer.distill import DistillSample, inference, read_features
from specroll.trainer.packing import BatchPacker, HuggingFacePacker, MegatronPacker
from weight_sync.sources.megatron import is_megatron

Keep = Callable[[list[Features]], None]


class Policy(Protocol):
    """The interface through which a session uses the trainer's model."""

    source: Any
    """The model in the form that `WeightSync.sync` takes as its target."""
    learns: bool
    """Whether this rank trains a replica of the draft."""
    replicas: Any
    """The data-parallel group, or None."""

    @property
    def packer(self) -> BatchPacker: ...

    @property
    def target(self) -> TargetWeights: ...

    def capture(self, batch: Batch, keep: Keep) -> AbstractContextManager[list[float]]:
        """Passes the features of the block's forward passes over `batch` to `keep`.

        After the block, the yielded list holds this rank's per-token log-prob gaps.
        """

    def features(self, episodes: Sequence[DistillSample]) -> list[Features]:
        """Runs a separate forward pass over `episodes`, and returns their features on rank 0.

        All ranks must call this.
        """


def _nothing_captured() -> RuntimeError:
    return RuntimeError(
        "Nothing was captured, so the draft cannot learn. Inside `capture`, call "
        "`policy(**part.inputs)` for the parts of `batch.split(n)`."
    )


def unwrapped_hugging_face(policy: nn.Module) -> HuggingFaceTarget:
    """Returns a Hugging Face policy as a draft's target, without any DDP wrapper."""
    return HuggingFaceTarget(_without_ddp(policy))


def _without_ddp(policy: Any) -> Any:
    return policy.module if isinstance(policy, DistributedDataParallel) else policy


class PlainPolicy:
    """A Hugging Face model, plain or under DDP, or Megatron chunks, with nothing captured."""

    packer: BatchPacker

    def __init__(
        self, policy: nn.Module | Sequence[nn.Module], vocab_size: int, config: Config
    ) -> None:
        self.source: Any = (chunks := megatron_chunks(policy)) or policy
        if chunks:
            if context_group().size() > 1 or config.train.share_prefixes:
                raise ConfigError(
                    "A Session's inputs for Megatron are whole sequences, one to a row. Turn off "
                    "context parallelism and train.share_prefixes."
                )
            self.replicas, self.packer = data_group(), MegatronPacker(chunks[0], vocab_size)
            return
        is_one_of_many = dist.is_initialized() and dist.get_world_size() > 1
        if is_one_of_many and not isinstance(policy, DistributedDataParallel):
            raise ConfigError("With several ranks, give the policy under DDP, or Megatron chunks.")
        self.replicas = dist.group.WORLD if is_one_of_many else None
        self.packer = HuggingFacePacker(_without_ddp(self.source), config.train.share_prefixes)

    @contextmanager
    def measuring(self, batch: Batch) -> Iterator[list[float]]:
        """Yields a list that gets the log-prob gaps of `batch` after the block."""
        gaps: list[float] = []
        yield gaps
        gaps += (gap for part in batch._parts for gap in part._seen_gaps)


class HuggingFacePolicy(PlainPolicy):
    """The `Policy` for a Hugging Face model, plain or under DDP."""

    learns = True
    packer: HuggingFacePacker

    def __init__(self, policy: nn.Module, draft: DraftConfig, config: Config) -> None:
        super().__init__(policy, draft.vocab_size, config)
        self.target = unwrapped_hugging_face(policy)
        self._layers = self.target.layers_for(draft)

    @contextmanager
    def capture(self, batch: Batch, keep: Keep) -> Iterator[list[float]]:
        capture = Capture(batch, keep)
        with self.target.capture(self._layers, capture):
            yield capture.logprob_gaps
        if not capture.logprob_gaps:
            raise _nothing_captured()

    def features(self, episodes: Sequence[DistillSample]) -> list[Features]:
        if self.replicas and dist.get_rank() != 0:
            return []
        return read_features(self.target, self.packer, self._layers, episodes)


class MegatronPolicy(PlainPolicy):
    """The `Policy` for the chunks of a megatron-core `GPTModel`."""

    def __init__(self, chunks: Sequence[nn.Module], draft: DraftConfig, config: Config) -> None:
        super().__init__(chunks, draft.vocab_size, config)
        self.target = MegatronTarget(chunks, draft)
        self.learns = self.target.is_leader
        self._max_bytes = config.draft.buffer_mb * 2**19

    @contextmanager
    def capture(self, batch: Batch, keep: Keep) -> Iterator[list[float]]:
        with self.measuring(batch) as gaps, self.target.capture(self._max_bytes) as sequences:
            yield gaps
        if self.learns and not sequences:
            raise _nothing_captured()
        unseen = set(batch.trajectories)
        for states in sequences:
            tokens = states.tokens.tolist()
            if found := next((e for e in unseen if e.tokens == tokens[: len(e.tokens)]), None):
                unseen.remove(found)
                episode = DistillSample.of(found)
                keep([states.features(episode.sampled, episode.masks)])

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
