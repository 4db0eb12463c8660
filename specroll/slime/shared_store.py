"""A named Ray actor that passes data between slime's rollout manager and its trainers.

Drafts and trainer reports go to the rollout manager. Sample metadata and a description of the
engines go to the trainers.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy
import ray
import xxhash
from ray.exceptions import RayActorError

from draft import Draft
from draft.eagle3.config import DraftConfig
from rollout.grammar.constraint import Constraint
from rollout.metrics import Metrics
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.protocol import Layout, TargetModelInfo

_NAME = "specroll-exchange"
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


@dataclass(frozen=True)
class TargetStatus:
    """What the rollout manager knows about the engines' target."""

    is_trusted: bool
    """False until it first matches the trainer's, and from any sign of a fault until it does."""
    first_rollout_id: int


@dataclass(frozen=True)
class PublishedDraft:
    draft: Draft
    data_rollout_id: int | None = None
    """The latest rollout that it was trained on, or None for the draft that a run starts from."""


@dataclass(frozen=True)
class FleetInfo:
    """What the trainer needs to know about the engines."""

    served: TargetModelInfo
    layouts: Sequence[Layout]
    """The target's distinct weight layouts among the engines."""
    draft_steps: int | None


@dataclass
class TrainerReport:
    """The results of one train-step hook, for the rollout manager."""

    rollout_id: int
    metrics: Metrics = field(default_factory=dict)
    target_digests: Sequence[tuple[Layout, list[str]]] = ()
    cannot_compare: bool = False
    """Whether the trainer has found that it cannot compute the target's digests."""
    measured: AcceptCounts = field(default_factory=AcceptCounts)
    expected: AcceptCounts = field(default_factory=AcceptCounts)


class _Store:
    """The actor's state."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._queues: dict[str, list[Any]] = defaultdict(list)
        self._metadata: deque[dict[bytes, SampleMetadata]] = deque(maxlen=_ROLLOUTS_KEPT)

    def put(self, name: str, value: Any) -> None:
        self._values[name] = value

    def get(self, name: str) -> Any:
        return self._values.get(name)

    def append(self, name: str, value: Any) -> None:
        self._queues[name].append(value)

    def drain(self, name: str) -> list[Any]:
        return self._queues.pop(name, [])

    def publish(self, new: PublishedDraft) -> None:
        if "draft" not in self._values or new.draft.version > self._values["draft"].draft.version:
            self._values |= {"draft": new, "draft_config": new.draft.config}

    def draft(self, known: int | None) -> PublishedDraft | None:
        newest: PublishedDraft | None = self._values.get("draft")
        return newest if newest and newest.draft.version != known else None

    def add_metadata(self, metadata: dict[bytes, SampleMetadata]) -> None:
        self._metadata.appendleft(metadata)

    def metadata(self, keys: list[bytes]) -> list[SampleMetadata | None]:
        return [
            next((metadata[key] for metadata in self._metadata if key in metadata), None)
            for key in keys
        ]


@cache
def _store() -> Any:
    """Returns the actor, which is created on first use.

    The handle is cached, because the actor ends when the process that created it drops its handle.
    """
    return ray.remote(_Store).options(name=_NAME, get_if_exists=True, num_cpus=0).remote()


def _call(method: str, *args: Any) -> Any:
    try:
        return ray.get(getattr(_store(), method).remote(*args))
    except RayActorError:  # slime has released the trainer that made it
        _store.cache_clear()
        return ray.get(getattr(_store(), method).remote(*args))


def publish_draft(draft: Draft, data_rollout_id: int | None = None) -> None:
    """Stores a draft for the rollout manager, unless its version is not the newest."""
    _call("publish", PublishedDraft(draft, data_rollout_id))


def newest_draft(known: int | None = None) -> PublishedDraft | None:
    """Returns the newest draft, or None if there is none or its version is `known`."""
    newest: PublishedDraft | None = _call("draft", known)
    return newest


def draft_config() -> DraftConfig:
    """Returns the newest draft's config, without transferring its weights."""
    config: DraftConfig = _call("get", "draft_config")
    return config


def publish_fleet(fleet: FleetInfo) -> None:
    _call("put", "fleet", fleet)


def fleet() -> FleetInfo | None:
    """Returns the description of the engines, or None if none has been published."""
    described: FleetInfo | None = _call("get", "fleet")
    return described


def publish_target_status(status: TargetStatus) -> None:
    _call("put", "target_status", status)


def target_status() -> TargetStatus:
    """Returns the status, which is published before `publish_fleet` is first called."""
    status: TargetStatus = _call("get", "target_status")
    return status


def add_metadata(metadata: dict[bytes, SampleMetadata]) -> None:
    """Stores one rollout's sample metadata, by `key_of`. Only the last few rollouts are kept."""
    _call("add_metadata", metadata)


def metadata_for(keys: Iterable[bytes]) -> list[SampleMetadata | None]:
    """Returns the metadata for each key, or None where there is none."""
    return list(_call("metadata", list(keys)))


def report(trainer_report: TrainerReport) -> None:
    """Queues a report for the rollout manager."""
    _call("append", "trainer_reports", trainer_report)


def take_trainer_reports() -> list[TrainerReport]:
    """Removes the queued reports and returns them."""
    return list(_call("drain", "trainer_reports"))
