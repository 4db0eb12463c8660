"""A named Ray actor that passes data between slime's rollout manager and its trainers.

Drafts and trainer reports go to the rollout manager. Sample metadata and a description of the
engines go to the trainers.
"""

import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Generic, TypeVar

import numpy
import torch.distributed as dist
import xxhash

from draft.base import BaseDraft, DraftShape
from draft.drafting import Drafting
from draft.training.schedule import DraftUse
from rollout.grammar.constraint import Constraint
from rollout.metrics import Metrics
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.protocol import Layout, TargetModelInfo
from specroll.monitor.alarms import Alarm
from specroll.slime.store_actor import call, job_id
from weight_sync.distributed import broadcast_from_rank0

# The trainer reads a rollout's metadata one iteration late, and an asynchronous run is one ahead.
ROLLOUTS_KEPT = 4

T = TypeVar("T")
LayoutDigests = Mapping[str, list[str]]
"""The digests that engines should report, by the id of their layout."""
Scores = dict[tuple[bytes, int], list[float]]
"""The trainer's rows of `Surprisal`, by sample key and position."""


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
    matched_rollouts: Sequence[int] = ()
    """Recent rollouts whose target was right, so that even their suspect samples are."""


@dataclass(frozen=True)
class PublishedDraft:
    draft: BaseDraft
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
    """The dtype in which all engines hold a pushed draft, if there is one."""


@dataclass(frozen=True)
class ScoreRequest:
    """The tokens of a batch that the trainer is to score."""

    rollout_id: int
    positions: Mapping[bytes, Sequence[int]]
    """By `key_of`."""
    is_raw: bool
    """Whether they are wanted at temperature 1 and without masks, and not as they were sampled."""


@dataclass(frozen=True)
class Briefing:
    """What the rollout manager has left for the start of a trainer's iteration."""

    fleet: FleetInfo | None
    status: TargetStatus | None
    requests: Sequence[ScoreRequest | None]
    """One for each of `SCORE_CHANNELS`."""
    stop: str | None
    """Why the run is to save and stop, if it is."""
    draft_use: DraftUse | None


@dataclass
class TrainerReport:
    """The results of one train-step hook, for the rollout manager."""

    rollout_id: int
    metrics: Metrics = field(default_factory=dict)
    target_digests: LayoutDigests = field(default_factory=dict)
    mtp_digests: LayoutDigests = field(default_factory=dict)
    cannot_compare: bool = False
    """Whether the trainer has found that it cannot compute the target's digests."""
    measured: AcceptCounts = field(default_factory=AcceptCounts)
    expected: AcceptCounts = field(default_factory=AcceptCounts)
    expected_first: AcceptCounts = field(default_factory=AcceptCounts)
    """What one step of the network alone should accept, where steps vary or lookup is on."""
    skipped_its_steps: bool = False
    """Whether the last iteration took no optimizer step, as when gradients are not finite."""
    needs_saving: bool = False
    """Whether the trainer must save the run, if that is to stop after this iteration."""
    alarms: list[Alarm] = field(default_factory=list)
    seconds: float = 0.0
    """How long the hook kept the trainer from its step."""


def _unpickled(value: bytes | None) -> Any:
    return value and pickle.loads(value)


class Slot(Generic[T]):
    """A value in the store. A value with a version replaces only one with a lower version."""

    def __init__(self, name: str) -> None:
        self.name = name

    def put(self, value: T, version: int | None = None) -> None:
        call("put", self.name, pickle.dumps(value), version)

    def get(self, known_version: int | None = None) -> T | None:
        """Returns the value, or None if there is none or it has `known_version`."""
        value: T | None = _unpickled(call("get", self.name, known_version))
        return value


class Queue(Generic[T]):
    def __init__(self, name: str) -> None:
        self._name = name

    def add(self, value: T) -> None:
        call("append", self._name, pickle.dumps(value))

    def take_all(self) -> list[T]:
        return list(map(pickle.loads, call("drain", self._name)))


class ScoreChannel:
    """Takes a check's request for each rollout to the trainer, and the scores back."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._answers = Queue[tuple[int, Scores]](f"{name}_scores")

    def _slot(self, rollout_id: int) -> Slot[ScoreRequest]:
        return Slot(f"{self._name}_request-{rollout_id % ROLLOUTS_KEPT}")

    def ask(self, request: ScoreRequest) -> None:
        self._slot(request.rollout_id).put(request)

    def request_for(self, rollout_id: int) -> ScoreRequest | None:
        request = self._slot(rollout_id).get()
        return request if request and request.rollout_id == rollout_id else None

    def answer(self, rollout_id: int, scores: Scores) -> None:
        self._answers.add((rollout_id, scores))

    def take_all(self) -> dict[int, Scores]:
        """Returns the scores that have arrived since the last call, by rollout."""
        scored: dict[int, Scores] = {}
        for rollout_id, scores in self._answers.take_all():
            scored.setdefault(rollout_id, {}).update(scores)
        return scored


DRAFT = Slot[PublishedDraft]("draft")
DRAFT_SHAPE = Slot[DraftShape]("draft_config")
"""That of `DRAFT`, for the ranks that need no weights."""
FLEET = Slot[FleetInfo | None]("fleet")
"""It is None if no engine has the plugin."""
TARGET_STATUS = Slot[TargetStatus]("target_status")
DRAFT_USE = Slot[DraftUse]("draft_use")
"""That of the latest rollout."""
REPORTS = Queue[TrainerReport]("trainer_reports")
GAP, SAMPLING = SCORE_CHANNELS = ScoreChannel("gap"), ScoreChannel("sampling")
STOPS = Queue[str]("stops")


def publish_draft(draft: BaseDraft, data_rollout_id: int | None = None) -> None:
    """Stores a draft for the rollout manager, unless this job has published a newer one.

    A resubmitted job goes back to its checkpoint's draft, whatever the failed one published.
    """
    call("take_over", job_id(), [DRAFT.name, DRAFT_SHAPE.name])
    DRAFT.put(PublishedDraft(draft, data_rollout_id), draft.version)
    DRAFT_SHAPE.put(draft.config, draft.version)


def publish_fleet(fleet: FleetInfo | None, layouts: Mapping[str, Layout]) -> None:
    """Stores the description of the engines, and any of its `layouts` that are new."""
    for key in call("missing", [*fleet.layouts, *fleet.mtp_layouts] if fleet else []):
        call("put", key, layouts[key].model_dump_json().encode())
    FLEET.put(fleet)


@cache
def layout(key: str) -> Layout:
    """Returns the layout with this id. It can be large, so only a rank that digests should ask."""
    return Layout.model_validate_json(call("get", key))


def briefing(rollout_id: int) -> Briefing:
    """Every trainer rank calls this, and only the first asks.

    So all get the same, although an asynchronous rollout may change it.
    """
    found = None
    if dist.get_rank() == 0:
        requests = [channel.request_for(rollout_id) for channel in SCORE_CHANNELS]
        stop = next(iter(STOPS.take_all()), None)
        found = Briefing(FLEET.get(), TARGET_STATUS.get(), requests, stop, DRAFT_USE.get())
    shared: Briefing = broadcast_from_rank0(found)
    return shared


def add_metadata(metadata: dict[bytes, SampleMetadata], replayed: int) -> None:
    """Stores one rollout's sample metadata, by `key_of`.

    Only the last few rollouts are kept, and as many more as may be `replayed` after a restart.
    """
    batch = {key: pickle.dumps(value) for key, value in metadata.items()}
    call("add_batch", batch, ROLLOUTS_KEPT + replayed)


def metadata_for(keys: Iterable[bytes]) -> list[SampleMetadata | None]:
    """Returns the metadata for each key, or None where there is none."""
    return list(map(_unpickled, call("look_up", list(keys))))
