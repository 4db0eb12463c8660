"""The part of a session that runs on every rank."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Event
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn

from draft.base import BaseDraft
from draft.capture.hf import is_sharded
from draft.drafting import Drafting
from rollout import Trajectory
from rollout.metrics import Metrics
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.host_memory import trim_heap
from specroll.asyncio_utils import run_sync
from specroll.config.settings import Config
from specroll.hub import local_folder
from specroll.session import engines
from specroll.session.eagle3 import Eagle3Worker
from specroll.session.placement import TrainerGpu
from specroll.storage.checkpoints import Checkpoint
from specroll.trainer.backends import PlainPolicy, Policy
from specroll.trainer.batch import Batch
from specroll.trainer.distill import DistillSample
from specroll.trainer.dropout import turn_off_dropout
from specroll.trainer.gaps import GapMeter, StaleScores
from specroll.trainer.packing import without_ddp
from specroll_core.target_folder import TargetFolder
from weight_sync import EngineReport


class TrainerWorker:
    """Holds one rank's share of the policy and of any EAGLE3 draft, and pushes them.

    All ranks must call each method together.
    """

    def __init__(
        self,
        config: Config,
        policy: nn.Module | Sequence[nn.Module],
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self._config = config
        self.rollout_ended = Event()
        self._model = model = local_folder(config.model_name)
        turn_off_dropout(policy if isinstance(policy, Sequence) else [policy])
        is_eagle3 = config.draft.kind == "eagle3"
        self.eagle3 = Eagle3Worker(config, policy, checkpoint) if is_eagle3 else None
        self.policy: Policy | PlainPolicy = (
            self.eagle3.policy
            if self.eagle3
            else PlainPolicy(policy, TargetFolder(model).vocab_size, config)
        )
        source = self.policy.source
        self._modules = nn.ModuleList(source if isinstance(source, Sequence) else [source])
        self.meter = GapMeter(self._modules)
        self._batches: WeakSet[Batch] = WeakSet()

    @property
    def draft(self) -> BaseDraft | None:
        return self.eagle3.draft if self.eagle3 else None

    def gpu(self) -> TrainerGpu | None:
        """Describes this rank's GPU, if the policy is on one."""
        draft = self.draft
        size = sum(tensor.numel() for tensor in draft.weights.values()) if draft else 0
        return TrainerGpu.of(self._modules.parameters(), size)

    def start(self, urls: Sequence[str], key: str | None, drafting: Drafting | None) -> None:
        """Sets up weight sync and online draft training, once the engines are running."""
        self.steps = drafting.steps if drafting else 0
        self.weights = engines.weight_sync(self._config, urls, key)
        if self.eagle3 and drafting:
            self.eagle3.start(drafting)

    def push(self, urls: Sequence[str], version: int) -> list[EngineReport]:
        """Syncs the policy and the current draft into the engines, and returns their reports."""
        self.weights.set_engines(urls)
        mtp = self._model if self._config.draft.kind == "mtp" else None
        reports = run_sync(
            self.weights.sync(target=self.policy.source, draft=self.draft, version=version, mtp=mtp)
        )
        self.meter.synced(version)
        return reports

    def free_cached_memory(self) -> None:
        """Releases the memory that training left cached, which a waking engine needs."""
        trim_heap()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
            if dist.is_initialized():
                dist.barrier()

    def batch_of(self, groups: list[list[Trajectory]]) -> Batch:
        """Returns this rank's share of a rollout's groups."""
        policy, replicas = self.policy, self.policy.replicas
        place = (replicas.rank(), replicas.size()) if replicas else (0, 1)
        temperature = self._config.rollout.temperature
        return Batch(
            groups, policy.packer, temperature, *place, meter=self.meter, related=self._batches
        )

    @contextmanager
    def capture(self, batch: Batch) -> Iterator[None]:
        """Keeps the features and the log-prob gaps of the block's forward passes."""
        with ExitStack() as capturing:
            if not self.meter.is_listening:  # or an outer block sees to this batch too
                self.meter.is_listening = True
                capturing.callback(setattr, self.meter, "is_listening", False)
                if self.eagle3:
                    self.eagle3.has_captured |= bool(batch.total_groups)
                    capturing.enter_context(self.eagle3.policy.capture(batch, self.eagle3))
            yield

    def stale_scores(self) -> list[StaleScores]:
        return self.meter.stale_scores()

    @property
    def is_float32(self) -> bool:
        dtypes = {parameter.dtype for parameter in self._modules.parameters()}
        return dtypes == {torch.float32} and not self.meter.has_seen_16_bits

    def expect(
        self, prompts: Sequence[Sequence[int]], replies: Sequence[Sequence[int]]
    ) -> AcceptCounts:
        """Predicts the accept counts for an engine's replies to the probe, for an EAGLE3 draft."""
        return self.eagle3.expect(prompts, replies) if self.eagle3 else AcceptCounts()

    def distill(self, episodes: Sequence[DistillSample], step: int) -> None:
        assert self.eagle3
        self.eagle3.distill(episodes, step)

    def train_during_rollout(self, step: int) -> None:
        """Trains any EAGLE3 draft until rank 0's `rollout_ended` is set."""
        if self.eagle3:
            self.eagle3.train_until(self.rollout_ended.is_set, step)

    def update(self, sampled: Tensor, step: int, rollout_s: float) -> Metrics:
        """Trains any EAGLE3 draft, and returns the `draft/` metrics."""
        return self.eagle3.update(sampled, step, rollout_s) if self.eagle3 else {}

    def save(self, folder: Path) -> None:
        if self.eagle3:
            self.eagle3.save(folder)

    def save_weights(self, folder: Path) -> str | None:
        """Writes this rank's state of the policy, less frozen parameters, or says why it cannot."""
        replicas = self.policy.replicas
        if replicas and replicas.rank() and not self._is_split_over_replicas:
            return None
        states = []
        for chunk in map(without_ddp, self._modules):
            frozen = {name for name, p in chunk.named_parameters() if not p.requires_grad}
            states.append({k: v for k, v in chunk.state_dict().items() if k not in frozen})
        rank = dist.get_rank() if dist.is_initialized() else 0
        try:
            for number, state in enumerate(states):
                torch.save(state, folder / f"rank{rank}-chunk{number}.pt")
        except (OSError, RuntimeError) as error:  # torch raises the second for a failed write
            return repr(error)
        return None

    @property
    def _is_split_over_replicas(self) -> bool:
        """Whether data-parallel ranks hold different weights: FSDP2's shards, or experts."""
        has_experts = any(not getattr(p, "allreduce", True) for p in self._modules.parameters())
        return has_experts or is_sharded(self.policy.source)
