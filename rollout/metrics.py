"""The metrics of an iteration's episodes. What was not measured is None, never 0."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from rollout.trajectory import Trajectory
from sglang_bridge.counts import AcceptCounts


def episode_metrics(
    episodes: Sequence[Trajectory], seconds: float, draft_steps: int
) -> dict[str, float | None]:
    if not episodes:
        return {}
    by_engine = defaultdict(list)
    for turn in (turn for episode in episodes for turn in episode.turns):
        for engine, counts in turn.counts:
            by_engine[engine].append(counts)
    engines = [AcceptCounts.total(counts) for counts in by_engine.values()]
    fleet = AcceptCounts.total(engines)
    calls = [call.valid for episode in episodes for call in episode.tool_calls]
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    return {
        "rollout/reward": fmean(rewards) if rewards else None,
        "rollout/failed_episodes": sum(episode.error is not None for episode in episodes),
        "rollout/tokens_per_s": sum(sum(episode.loss_mask) for episode in episodes) / seconds,
        "spec/accept_length": fleet.accept_length,
        "spec/accept_length_min": min(
            (length for counts in engines if (length := counts.accept_length)), default=None
        ),
        **{f"spec/accept_rate_pos/{n}": fleet.rate_at(n) for n in range(1, draft_steps + 1)},
        "tools/valid_call_rate": fmean(calls) if calls else None,
    }
