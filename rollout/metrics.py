"""Computes the metrics of an iteration's episodes. A value that was not measured is None, not 0."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from rollout.errors import ConstraintError
from rollout.trajectory import Trajectory
from sglang_bridge.counts import AcceptCounts

STEP_KEY = "rollout/step"

Metrics = dict[str, float | None]


def counts_by_engine(episodes: Iterable[Trajectory]) -> dict[str, AcceptCounts]:
    """Returns the total accept counts of `episodes` for each engine URL."""
    found = defaultdict(list)
    for turn in (turn for episode in episodes for turn in episode.turns):
        for engine, reply in turn.replies:
            found[engine].append(reply.counts)
    return {engine: AcceptCounts.total(counts) for engine, counts in found.items()}


def grammar_failures(episodes: Iterable[Trajectory]) -> dict[str, str]:
    """Returns the reason for each engine URL whose reply failed the grammar audit."""
    faults = (fault for episode in episodes for fault in episode.faults)
    return {url: str(e).partition(". ")[0] for url, e in faults if isinstance(e, ConstraintError)}


def accept_metrics(counts: AcceptCounts, draft_steps: int) -> Metrics:
    """Returns accept length, the share of steps without speculation, and per-position rates."""
    return {
        "spec/accept_length": counts.accept_length,
        "spec/off_share": counts.off_share,
        **{f"spec/accept_rate_pos/{n}": counts.rate_at(n) for n in range(1, draft_steps + 1)},
    }


def fleet_accept_metrics(engines: Mapping[str, AcceptCounts], draft_steps: int) -> Metrics:
    """Returns `accept_metrics` over all engines, plus the lowest accept length of any engine."""
    lengths = [length for counts in engines.values() if (length := counts.accept_length)]
    fleet = accept_metrics(AcceptCounts.total(engines.values()), draft_steps)
    return fleet | {"spec/accept_length_min": min(lengths, default=None)}


def episode_metrics(episodes: Sequence[Trajectory], seconds: float) -> Metrics:
    """Returns the reward, failure, throughput and tool metrics of a rollout that took `seconds`."""
    if not episodes:
        return {}
    calls = [call.valid for episode in episodes for call in episode.tool_calls]
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    return {
        "rollout/reward": fmean(rewards) if rewards else None,
        "rollout/failed_episodes": sum(episode.error is not None for episode in episodes),
        "rollout/tokens_per_s": sum(sum(episode.loss_mask) for episode in episodes) / seconds,
        "tools/valid_call_rate": fmean(calls) if calls else None,
    }
