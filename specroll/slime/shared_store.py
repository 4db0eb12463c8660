"""A named Ray actor that passes data between slime's rollout manager and its trainers.

Drafts and trainer reports go to the rollout manager. Sample metadata and a description of the
engines go to the trainers.
"""

import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy
import ray
import torch.distributed as dist
import xxhash
from ray.exceptions import RayActorError

from draft import Draft
from draft.drafting import Drafting
from draft.eagle3.config import DraftConfig
from rollout.grammar.constraint import Constraint
from rollout.metrics import Metrics
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.protocol import Layout, TargetModelInfo
from specroll.storage.memory_store import MemoryStore
from weight_sync.distributed import broadcast_from_rank0

_NAME = "specroll-store"
# The trainer reads a rollout's metadata one iteration late, and an asynchronous run is one ahead.
_ROLLOUTS_KEPT = 4


def key_of(tokens: Any) -> bytes:
    """Returns the key of a sample: a hash of its tokens, without trailing padding.

    slime drops a sample's metadata on the way to the trainer, so only the tokens can identify it.
    """
    ids = numpy.trim_zeros(numpy.asarray(tokens, dtype=numpy.int64), "b")
    return xxhash.xxh3_128_digest(ids.tobytes()) if len(ids) else b""


@dataclass(frozen=True)
class TurnSpan:
    """Tokens `start:stop` of a sample, which the policy sampled in one turn."""

    start: int
    stop: int
    constraint: Constraint | None


@dataclass(frozen=True)
class SampleMetadata:
    """What the trainer needs to know about how a sample was generated."""

    spans: Sequence[TurnSpan]
    verify_steps: int
    """The sample's verify steps, or 0 unless `draft_version` drafted all of it."""
    draft_version: int | None
    is_suspect: bool = False
    """Whether the target that sampled it was, or seemed to be, not the trainer's."""
    rollout_s: float | None = None
    """The duration of the whole rollout that it is part of."""


@dataclass(frozen=True)
class TargetStatus:
    """What the rollout manager knows about the engines' target."""

    is_trusted: bool
    """False until it first matches the trainer's, and from any sign of a fault until it does."""
    first_rollout_id: int
    matched_rollouts: Sequence[int] = ()
    """Recent rollouts whose target was right, so that even their suspect samples are."""


@dataclass(frozen=True)
class PublishedDraft:
    draft: Draft
    data_rollout_id: int | None = None
    """The latest rollout that it was trained on, or None for the draft that a run starts from."""


@dataclass(frozen=True)
class FleetInfo:
    """What the trainer needs to know about the engines."""

    served: TargetModelInfo
    layouts: Sequence[str]
    """The ids of the target's distinct weight layouts among the engines."""
    drafting: Drafting | None
    mtp_layouts: Sequence[str] = ()
    draft_dtype: str | None = None
    """The dtype in which all engines hold an EAGLE3 draft, if there is one."""


@dataclass
class TrainerReport:
    """The results of one train-step hook, for the rollout manager."""

    rollout_id: int
    metrics: Metrics = field(default_factory=dict)
    target_digests: Mapping[str, list[str]] = field(default_factory=dict)
    """The digests that engines should report, by the id of their layout."""
    mtp_digests: Mapping[str, list[str]] = field(default_factory=dict)
    cannot_compare: bool = False
    """Whether the trainer has found that it cannot compute the target's digests."""
    measured: AcceptCounts = field(default_factory=AcceptCounts)
    expected: AcceptCounts = field(default_factory=AcceptCounts)


@cache
def _store() -> Any:
    """Returns the actor, which is created on first use.

    The handle is cached, because the actor ends when the process that created it drops its handle.
    """
    actor = ray.remote(MemoryStore).options(name=_NAME, get_if_exists=True, num_cpus=0)
    return actor.remote(_ROLLOUTS_KEPT)


def _call(method: str, *args: Any) -> Any:
    try:
        return ray.get(getattr(_store(), method).remote(*args))
    except RayActorError:  # slime has released the trainer that made it
        _store.cache_clear()
        return ray.get(getattr(_store(), method).remote(*args))


def _unpickled(value: bytes | None) -> Any:
    return value and pickle.loads(value)


def publish_draft(draft: Draft, data_rollout_id: int | None = None) -> None:
    """Stores a draft for the rollout manager, unless its version is not the newest."""
    _call("put", "draft", pickle.dumps(PublishedDraft(draft, data_rollout_id)), draft.version)
    _call("put", "draft_config", pickle.dumps(draft.config), draft.version)


def newest_draft(known: int | None = None) -> PublishedDraft | None:
    """Returns the newest draft, or None if there is none or its version is `known`."""
    newest: PublishedDraft | None = _unpickled(_call("get", "draft", known))
    return newest


def draft_config() -> DraftConfig:
    """Returns the newest draft's config, without transferring its weights."""
    config: DraftConfig = _unpickled(_call("get", "draft_config"))
    return config


def publish_fleet(fleet: FleetInfo, layouts: Mapping[str, Layout]) -> None:
    """Stores the description of the engines, and any of its `layouts` that are new."""
    for key in _call("missing", [*fleet.layouts, *fleet.mtp_layouts]):
        _call("put", key, layouts[key].model_dump_json().encode())
    _call("put", "fleet", pickle.dumps(fleet))


def fleet() -> FleetInfo | None:
    """Returns the description of the engines, or None if none has been published."""
    described: FleetInfo | None = _unpickled(_call("get", "fleet"))
    return described


@cache
def layout(key: str) -> Layout:
    """Returns the layout with this id. It can be large, so only a rank that digests should ask."""
    return Layout.model_validate_json(_call("get", key))


def publish_target_status(status: TargetStatus) -> None:
    _call("put", "target_status", pickle.dumps(status))


def target_status() -> TargetStatus:
    """Returns the status, which is published before `publish_fleet` is first called."""
    status: TargetStatus = _unpickled(_call("get", "target_status"))
    return status


def briefing() -> tuple[FleetInfo | None, TargetStatus]:
    """Returns `fleet` and `target_status`. Every trainer rank calls this, and only the first asks.

    So all get the same, although an asynchronous rollout may change them.
    """
    found: tuple[FleetInfo | None, TargetStatus] = broadcast_from_rank0(
        (fleet(), target_status()) if dist.get_rank() == 0 else None
    )
    return found


def add_metadata(metadata: dict[bytes, SampleMetadata]) -> None:
    """Stores one rollout's sample metadata, by `key_of`. Only the last few rollouts are kept."""
    _call("add_batch", {key: pickle.dumps(value) for key, value in metadata.items()})


def metadata_for(keys: Iterable[bytes]) -> list[SampleMetadata | None]:
    """Returns the metadata for each key, or None where there is none."""
    return list(map(_unpickled, _call("look_up", list(keys))))


def report(trainer_report: TrainerReport) -> None:
    """Queues a report for the rollout manager."""
    _call("append", "trainer_reports", pickle.dumps(trainer_report))


def take_trainer_reports() -> list[TrainerReport]:
    """Removes the queued reports and returns them."""
    return list(map(_unpickled, _call("drain", "trainer_reports")))
