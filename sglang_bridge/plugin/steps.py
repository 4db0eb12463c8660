"""Counts and times decode steps, for the handshake and for the choice of their depth."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from sglang_bridge.adaptive_steps import Choice
from sglang_bridge.hooks import Hook
from sglang_bridge.plugin import depth, plain_pass, prefix_cache, ranks, speculation
from sglang_bridge.plugin.depth import is_pinned
from sglang_bridge.protocol import DecodeStats
from sglang_bridge.savings import SavingsMeter, Seconds
from sglang_bridge.stopwatch import Stopwatch

_RESULTS = "managers.scheduler_components.batch_result_processor.SchedulerBatchResultProcessor"
_DRAFT = "speculative.eagle_worker_v2.EagleDraftWorker"


@dataclass
class _Pass:
    """A batch whose result is to come."""

    choice: Choice | None
    whole: Stopwatch
    drafts: list[Stopwatch] = field(default_factory=list)
    target: Stopwatch | None = None
    """The target's pass that verified the draft tokens."""
    plain_s: float = 0.0
    """The time of an extra pass without them, if there was one."""

    @property
    def draft_s(self) -> float:
        return sum(stopwatch.seconds() for stopwatch in self.drafts)


_steps: Counter[int | None] = Counter()
"""Verify steps by their number of accepted draft tokens. None counts steps that drafted nothing."""
_running: _Pass | None = None
_meter: SavingsMeter | None = None
_totals = Seconds()
_last_result_at = _drafting_s = 0.0


def _forward(original: Hook, worker: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a batch at the chosen depth, and attaches its timings to the result."""
    global _running, _meter
    # Only the overlap scheduler passes this. SGLang can turn that off, whatever the flags say.
    with depth.chosen(worker, batch, overlaps=kwargs.get("on_publish") is not None) as choice:
        _meter = _meter or SavingsMeter()
        _running = _Pass(choice, Stopwatch(worker.device))
        with _running.whole:
            result = original(worker, batch, *args, **kwargs)
    result.specroll_pass, _running = _running, None
    return result


def _time_draft(original: Hook, worker: Any, *args: Any, **kwargs: Any) -> Any:
    if not _running:
        return original(worker, *args, **kwargs)
    with Stopwatch(worker.device) as stopwatch:
        _running.drafts.append(stopwatch)
        return original(worker, *args, **kwargs)


def _time_target(original: Hook, runner: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    if not (_running and batch.forward_mode.is_target_verify()):
        return original(runner, batch, *args, **kwargs)
    if not depth.policy and plain_pass.is_due(runner, batch):
        _running.plain_s = plain_pass.seconds(original, runner, batch)
    with Stopwatch(runner.device) as _running.target:
        return original(runner, batch, *args, **kwargs)


def _pass_of(result: Any) -> _Pass | None:
    return getattr(result, "specroll_pass", None)  # other workers leave none


def _seconds_since_last_result() -> float:
    """Returns the time since the previous batch result, and restarts the clock.

    This measures a step whether or not the scheduler overlaps with the GPU.
    """
    global _last_result_at
    before, _last_result_at = _last_result_at, time.perf_counter()
    return _last_result_at - before


def _after_prefill(
    original: Hook, processor: Any, batch: Any, result: Any, *args: Any, **kwargs: Any
) -> Any:
    prefix_cache.on_prefill()
    outcome = original(processor, batch, result, *args, **kwargs)
    if _meter and (done := _pass_of(result)) and not any(map(is_pinned, batch.reqs)):
        _meter.add_overhead(done.draft_s)
    _seconds_since_last_result()
    return outcome


def _after_idle(original: Hook, processor: Any, batch: Any, result: Any) -> Any:
    """Times a step in which only other ranks of DP attention had requests."""
    outcome = original(processor, batch, result)
    seconds, done = _seconds_since_last_result(), _pass_of(result)
    if depth.policy and done and done.choice:
        depth.policy.record(done.choice, (), seconds, done.draft_s)
    return outcome


def _record(
    done: _Pass, width: int, lengths: dict[Any, int], accepted: list[int], seconds: float
) -> None:
    """Takes a step, with the length that each of its requests' replies had before."""
    assert _meter
    draft_s = done.draft_s
    if depth.policy and done.choice:
        counted = accepted if ranks.leads_requests() else ()
        depth.policy.record(done.choice, counted, seconds, draft_s)
    if lengths and done.target and not any(map(is_pinned, lengths)):
        # Draft tokens that are accepted beyond a reply's end save no step.
        ends = {r: r.finished_len or len(r.output_ids) for r in lengths}
        used = {r.rid: max(0, ends[r] - had - 1) for r, had in lengths.items()}
        context = sum(request.seqlen for request in lengths)
        target_s = done.target.seconds()
        sampling_s = done.whole.seconds() - draft_s - target_s - done.plain_s
        rows_s = target_s - done.plain_s if done.plain_s else None
        _meter.add(used, seconds - done.plain_s, draft_s, width, context, sampling_s, rows_s)
        _meter.add_overhead(done.plain_s)


def _count_decode_step(
    original: Hook, processor: Any, batch: Any, result: Any, *args: Any, **kwargs: Any
) -> Any:
    """Counts a decode step's accepted draft tokens.

    A step that drafted nothing stays out of a request's histogram, where it would look rejected.
    """
    global _drafting_s
    if not (width := result.speculative_num_draft_tokens):
        return original(processor, batch, result, *args, **kwargs)
    live = [request for request in batch.reqs if not (request.finished() or request.is_retracted)]
    drafts = width > 1
    before = [request.spec_num_correct_drafts for request in live]
    lengths = {request: len(request.output_ids) for request in live}
    if not drafts and (speculation.has_own_draft() or depth.policy):
        for request in live:  # in advance, because SGLang counts the step and replies in one call
            histogram = request.spec_correct_drafts_histogram
            histogram[:1] = [sum(histogram[:1]) - 1]
    outcome = original(processor, batch, result, *args, **kwargs)
    accepted = [r.spec_num_correct_drafts - had for r, had in zip(live, before, strict=True)]
    _steps.update(count if drafts else None for count in accepted)
    seconds = _seconds_since_last_result()
    could_gain = drafts or (depth.policy and depth.policy.nearly_pays)
    if could_gain and not any(map(is_pinned, batch.reqs)):  # a probe is no part of a rollout
        _drafting_s += seconds
    if done := _pass_of(result):
        _record(done, width, lengths, accepted, seconds)
    return outcome


def totals() -> tuple[list[int], int]:
    """Returns the engine's cumulative accept histogram, and its count of steps without drafts.

    It is a collective, because each rank of DP attention runs other requests.
    """
    steps = sum(ranks.gather(_steps if ranks.leads_requests() else Counter()), Counter())
    longest = max((accepted for accepted in steps if accepted is not None), default=-1)
    return [steps[accepted] for accepted in range(longest + 1)], steps[None]


def drafting_s() -> float:
    """Returns the seconds of the steps that drafted, or would have with a somewhat better draft."""
    return _drafting_s


def decode_stats() -> DecodeStats | None:
    """Returns what the draft has gained so far. It is a collective."""
    global _totals
    # Ranks of DP attention step together, for as long as any has requests.
    spent_s, plain_s = map(
        max, zip(*ranks.gather(_meter.take() if _meter else Seconds()), strict=True)
    )
    _totals = Seconds(_totals.spent + spent_s, _totals.plain + plain_s)
    if _meter is None:
        return None
    speedups = depth.policy.speedups() if depth.policy else {}
    return DecodeStats(speedups=speedups, spent_s=_totals.spent, plain_s=_totals.plain)


HOOKS: dict[str, Hook] = {
    "speculative.eagle_worker_v2.EAGLEWorkerV2.forward_batch_generation": _forward,
    "model_executor.model_runner.ModelRunner.forward": _time_target,
    f"{_DRAFT}.draft": _time_draft,
    f"{_DRAFT}._draft_extend_for_decode": _time_draft,
    f"{_DRAFT}._draft_extend_for_prefill": _time_draft,
    f"{_RESULTS}.process_batch_result_prefill": _after_prefill,
    f"{_RESULTS}.process_batch_result_idle": _after_idle,
    f"{_RESULTS}.process_batch_result_decode": _count_decode_step,
}
