"""Computes the metrics of an iteration's episodes. A value that was not measured is None, not 0."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev

from rollout.errors import ConstraintError
from rollout.tools import ToolCall
from rollout.trajectory import Status, Trajectory, sequences_of
from sglang_bridge.counts import AcceptCounts

STEP_KEY = "rollout/step"
# Regular expressions for keys. Their one group is an evaluation's name.
EVALUATION_PATTERN = "eval/([^/]+)"
EPISODES_PATTERN = f"(?:rollout|{EVALUATION_PATTERN})"
HELD_OUT_REWARD_PATTERN = f"{EVALUATION_PATTERN}/reward"
FAILED_EPISODES_PATTERN = f"{EPISODES_PATTERN}/failed_episodes"

Metrics = dict[str, float | None]


def measured_only(metrics: Metrics) -> dict[str, float]:
    return {key: value for key, value in metrics.items() if value is not None}


def counts_by_engine(episodes: Iterable[Trajectory]) -> dict[str, AcceptCounts]:
    """Returns the total accept counts of `episodes` for each engine URL."""
    found = defaultdict(list)
    for turn in (turn for sequence in sequences_of(episodes) for turn in sequence.turns):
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


@dataclass(frozen=True)
class Outcome:
    """What the metrics need of an episode, whether it is a `Trajectory` or one of slime's."""

    status: str
    reward: float | None
    scores: Mapping[str, float]
    sampled_tokens: int
    turns: int
    calls: Sequence[ToolCall]

    @classmethod
    def of(cls, episode: Trajectory) -> "Outcome":
        turns = [turn for sequence in episode.sequences for turn in sequence.turns]
        counts = (sum(len(turn.tokens) for turn in turns), len(turns))
        return cls(episode.status, episode.reward, episode.scores, *counts, episode.tool_calls)


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None


def outcome_metrics(groups: Sequence[Sequence[Outcome]], prefix: str) -> Metrics:
    """Returns the metrics of rewards and lengths, under `prefix`. Failed episodes only count."""
    sound = [[one for one in group if one.status != Status.FAILED] for group in groups]
    episodes = [one for group in sound for one in group]
    by_group = [[one.reward for one in group if one.reward is not None] for group in sound]
    rewards = [reward for group in by_group for reward in group]
    metrics = {
        "reward": _mean(rewards),
        "reward_std": pstdev(rewards) if rewards else None,
        "reward_min": min(rewards, default=None),
        "equal_groups_share": _mean(len(set(group)) == 1 for group in by_group if group),
        "response_length": _mean(one.sampled_tokens for one in episodes),
        "truncated_share": _mean(one.status == Status.TRUNCATED for one in episodes),
        "turns": _mean(one.turns for one in episodes),
        "episodes": sum(map(len, groups)),
        "failed_episodes": sum(map(len, groups)) - len(episodes),
    }
    for name in dict.fromkeys(name for one in episodes for name in one.scores):
        metrics[f"scores/{name}"] = _mean(e.scores[name] for e in episodes if name in e.scores)
    return {f"{prefix}/{key}": value for key, value in metrics.items()}


def _tool_metrics(calls: Sequence[ToolCall]) -> Metrics:
    """Only tools with a function get keys of their own, since prompts may define thousands."""
    metrics = {"tools/valid_call_rate": _mean(call.valid for call in calls)}
    timed = [call for call in calls if call.seconds is not None]
    for name in dict.fromkeys(call.name for call in timed):
        own = [call for call in timed if call.name == name]
        metrics |= {
            f"tools/{name}/calls": len(own),
            f"tools/{name}/errors": sum(call.failed for call in own),
            f"tools/{name}/mean_s": _mean(call.seconds or 0 for call in own),
        }
    return metrics


def rollout_metrics(groups: Sequence[Sequence[Outcome]], seconds: float) -> Metrics:
    """Returns the `rollout/` and `tools/` metrics of groups whose sampling took `seconds`."""
    if not (episodes := [one for group in groups for one in group]):
        return {}
    return {
        **outcome_metrics(groups, "rollout"),
        "rollout/tokens_per_s": sum(one.sampled_tokens for one in episodes) / seconds,
        **_tool_metrics([call for one in episodes for call in one.calls]),
    }
