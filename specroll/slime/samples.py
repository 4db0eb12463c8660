"""Reads metadata and metrics from slime's samples, and corrects some of their fields."""

import math
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress, groupby
from numbers import Real
from statistics import fmean
from typing import Any

from rollout import ToolCall
from rollout.grammar.constraint import Constraint
from rollout.metrics import Metrics, Outcome, rollout_metrics
from sglang_bridge.counts import AcceptCounts
from specroll.monitor.episodes import EpisodeRow
from specroll.slime import framework
from specroll.slime.shared_store import SampleMetadata, TurnSpan

METADATA_KEY = "specroll"
"""The key in a sample's metadata for what specroll knows of its episode, as plain data."""
_EVALUATION_KEY = "specroll_evaluation_set"


def label_evaluation_sets(args: Namespace) -> None:
    """Has slime put an evaluation set's name into its samples, which otherwise don't know it."""
    for dataset in getattr(args, "eval_datasets", None) or ():
        dataset.metadata_overrides = {**dataset.metadata_overrides, _EVALUATION_KEY: dataset.name}


def evaluation_set_of(args: Namespace, sample: Any) -> Any | None:
    """Returns slime's config of the evaluation set that a sample is from, or None in training."""
    name = sample.metadata.get(_EVALUATION_KEY)
    return name and next(dataset for dataset in args.eval_datasets if dataset.name == name)


def flattened(samples: Any) -> Iterator[Any]:
    """Yields every sample in nested groups, which arise when an episode gives several samples."""
    if isinstance(samples, list | tuple):
        for item in samples:
            yield from flattened(item)
    else:
        yield samples


def counts_of(sample: Any) -> AcceptCounts:
    info = sample.spec_info
    if framework.has_renamed_counts(info):
        return AcceptCounts(info.spec_verify_ct, info.spec_num_correct_drafts)
    return AcceptCounts(info.spec_verify_ct, info.spec_accept_token_num)


def fix_spec_info(sample: Any, draft_tokens: int) -> None:
    """Fills in a sample's accepted and drafted token counts.

    slime 0.3.1 reads them from keys that SGLang no longer sends, but they follow from others.
    """
    info = sample.spec_info
    if info.spec_verify_ct and not (
        framework.has_renamed_counts(info) or info.spec_draft_token_num
    ):
        # A request's prefill gives one token, and each verify step one besides its drafts.
        undrafted = info.spec_verify_ct + max(1, len(sample.weight_versions))
        info.spec_accept_token_num = max(0, info.completion_token_num - undrafted)
        info.spec_draft_token_num = info.spec_verify_ct * (draft_tokens - 1)


def status_of(sample: Any) -> str:
    """Returns a sample's status as text. Some generate functions set it as text, not an enum."""
    return str(getattr(sample.status, "value", sample.status)).lower()


def own_data(sample: Any) -> dict[str, Any]:
    """Returns what specroll's generate function has recorded in a sample, if it has run."""
    metadata = sample.metadata  # a column of the user's prompts, which may be text
    own: dict[str, Any] = metadata.get(METADATA_KEY, {}) if isinstance(metadata, Mapping) else {}
    return own


def has_failed(sample: Any) -> bool:
    """Returns whether specroll generated this sample and its episode failed."""
    return bool(own_data(sample)) and status_of(sample) == "failed"


def drop_failed_samples(dataset: dict[str, Any], group_size: int = 1) -> None:
    """Removes from an evaluation's results each group with a failed sample, unless all have one.

    An engine's fault would otherwise count as a wrong answer. Pass rates need whole groups.
    """
    failed = list(map(has_failed, dataset.get("samples") or ()))
    starts = (index - index % group_size for index in range(len(failed)))
    kept = [not any(failed[start : start + group_size]) for start in starts]
    if any(kept) and not all(kept):
        for name in dataset.keys() & {"rewards", "truncated", "samples"}:
            dataset[name] = list(compress(dataset[name], kept))


def neutralise_failed_rewards(groups: Sequence[Any]) -> None:
    """Gives each failed sample the mean reward of the other samples in its group.

    slime scores a failed sample too, which would shift the advantages of its group.
    """
    for group in (list(flattened(group)) for group in groups):
        failed = list(filter(has_failed, group))
        rewards = [sample.reward for sample in group if not has_failed(sample)]
        if rewards and isinstance(rewards[0], Mapping):
            numbers = [key for key, value in rewards[0].items() if isinstance(value, int | float)]
            for sample in failed:
                sample.reward = {**rewards[0], **{k: fmean(r[k] for r in rewards) for k in numbers}}
        elif rewards:
            for sample in failed:
                sample.reward = fmean(rewards)


def turn_spans(sample: Any) -> Iterator[TurnSpan]:
    """Yields a sample's turns, from specroll's metadata or else from its loss mask."""
    if own := own_data(sample):
        for turn in own["turns"]:
            fields = turn["constraint"]
            yield TurnSpan(turn["start"], turn["stop"], fields and Constraint(**fields))
        return
    start = len(sample.tokens) - sample.response_length
    for is_sampled, run in groupby(sample.loss_mask or [1] * sample.response_length):
        stop = start + len(list(run))
        if is_sampled:
            yield TurnSpan(start, stop, None)
        start = stop


def sampled_positions(sample: Any) -> list[int]:
    return [at for span in turn_spans(sample) for at in range(span.start, span.stop)]


def metadata_of(sample: Any, draft_version: int | None, *, is_suspect: bool) -> SampleMetadata:
    """Returns what the trainer needs to know about a sample.

    `draft_version` is the one draft that served its rollout, or None if that is not known.
    """
    has_one_draft = draft_version is not None and "start_rollout_id" not in (sample.metadata or {})
    steps = sample.spec_info.spec_verify_ct if has_one_draft else 0
    return SampleMetadata(list(turn_spans(sample)), steps, draft_version, is_suspect)


def _reward(sample: Any, reward_key: str | None) -> float | None:
    reward = sample.reward[reward_key] if reward_key and sample.reward else sample.reward
    return float(reward) if isinstance(reward, Real) and math.isfinite(reward) else None


def _scores(sample: Any, reward_key: str | None) -> dict[str, float]:
    """Returns the environment's named scores, or else the other numbers of a dict reward."""
    named = sample.reward if isinstance(sample.reward, Mapping) else {}
    others = {k: float(v) for k, v in named.items() if k != reward_key and isinstance(v, Real)}
    return own_data(sample).get("scores") or others


def episode_row(sample: Any, reward_key: str | None) -> EpisodeRow:
    own = own_data(sample)
    return EpisodeRow(
        sample.prompt,
        sample.response,
        str(sample.label),
        status_of(sample),
        _reward(sample, reward_key),
        _scores(sample, reward_key),
        own.get("messages", ()),
    )


def _outcome(sample: Any, reward_key: str | None) -> Outcome:
    calls = own_data(sample).get("tool_calls", ())
    branch_turns = own_data(sample).get("branch_turn_lengths", ())
    # slime trains on a sample that a user's own function has marked as failed.
    is_others_failure = status_of(sample) == "failed" and not has_failed(sample)
    return Outcome(
        "completed" if is_others_failure else status_of(sample),
        _reward(sample, reward_key),
        _scores(sample, reward_key),
        (sum(sample.loss_mask) if sample.loss_mask else sample.response_length) + sum(branch_turns),
        len(list(turn_spans(sample))) + len(branch_turns),
        [ToolCall(**call) for call in calls],
    )


def sample_metrics(groups: Sequence[Any], reward_key: str | None, seconds: float) -> Metrics:
    """Returns the `rollout/`, `tools/` and version metrics of a rollout's groups of samples."""
    outcomes = [[_outcome(sample, reward_key) for sample in flattened(group)] for group in groups]
    versions = [v for s in flattened(groups) for v in framework.versions_of(s) if v.isdecimal()]
    newest = max(map(int, versions), default=None)
    return rollout_metrics(outcomes, seconds) | {"sync/target_version": newest}
