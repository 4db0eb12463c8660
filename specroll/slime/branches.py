"""Brings all sequences of an agent's episode to slime's trainer, as samples of one rollout id.

slime's rewards, filters and evaluations take one sample for an episode. So its branches travel
inside that sample, and come out only when the rollout is over.
"""

import copy
import pickle
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean, stdev
from typing import Any

from rollout import Trajectory
from rollout.chat.chat_template import ChatTemplate
from specroll.slime.sample_writer import write_episode
from specroll.slime.samples import flattened, own_data

_BRANCHES = "specroll_branches"
"""The attribute that holds them, pickled, since a sample may wait in a file."""
_STANDARDISED = ("grpo", "gspo", "cispo")
_CENTRED = (*_STANDARDISED, "reinforce_plus_plus_baseline")

_Rewards = tuple[list[Any], list[Any]]


def attach(args: Namespace, chat: ChatTemplate, sample: Any, episode: Trajectory) -> None:
    """Keeps an episode's branches in the sample that has its first sequence."""
    vars(sample).pop(_BRANCHES, None)
    others = [copy.copy(sample) for _ in episode.branches]
    for other, branch in zip(others, episode.branches, strict=True):
        other.metadata = dict(sample.metadata)
        write_episode(args, chat, other, branch)
        own_data(other)["is_branch"] = True
    if others:
        setattr(sample, _BRANCHES, pickle.dumps(others))
        turns = (turn for branch in episode.branches for turn in branch.turns)
        own_data(sample)["branch_turn_lengths"] = [len(turn.tokens) for turn in turns]


def _with_branches(sample: Any) -> list[Any]:
    kept = vars(sample).pop(_BRANCHES, None)
    others = pickle.loads(kept) if kept else []
    if others and sample.rollout_id is None:
        sample.rollout_id = sample.index
    for other in others:
        for name in ("reward", "status", "rollout_id", "remove_sample"):
            setattr(other, name, getattr(sample, name))
        if not any(sample.loss_mask):  # slime has masked it, as sampled by an earlier policy
            other.loss_mask = [0] * other.response_length
    return [sample, *others]


def expanded(groups: Sequence[Any]) -> list[list[Any]]:
    """Returns the groups with each sample followed by its branches, which get its reward."""
    return [[one for sample in flattened(g) for one in _with_branches(sample)] for g in groups]


def _normalised(args: Namespace, samples: list[Any]) -> _Rewards:
    raw = [sample.get_reward_value(args) for sample in samples]
    if not (args.advantage_estimator in _CENTRED and args.rewards_normalization):
        return raw, raw
    groups = defaultdict(list)
    for sample, reward in zip(samples, raw, strict=True):
        groups[sample.group_index].append(float(reward))
    divides = args.advantage_estimator in _STANDARDISED and args.grpo_std_normalization
    means = {key: fmean(own) for key, own in groups.items()}
    spreads = {key: stdev(own) + 1e-6 if divides and own[1:] else 1 for key, own in groups.items()}
    each = zip((sample.group_index for sample in samples), raw, strict=True)
    return raw, [(float(reward) - means[key]) / spreads[key] for key, reward in each]


def episode_rewards(
    args: Namespace, samples: list[Any], own: Callable[[Namespace, list[Any]], _Rewards] | None
) -> _Rewards:
    """Normalises the episodes' rewards. slime would take a batch with branches for one group."""
    firsts, places = [], []
    for sample in samples:
        if not own_data(sample).get("is_branch"):
            firsts.append(sample)
        places.append(len(firsts) - 1)
    raw, normalised = (own or _normalised)(args, firsts)
    return [raw[at] for at in places], [normalised[at] for at in places]
