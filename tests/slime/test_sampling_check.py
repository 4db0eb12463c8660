"""What the rollout manager asks the trainer for, and what it makes of the answers."""

from argparse import Namespace
from types import SimpleNamespace

import pytest

from specroll.slime import sampling_check
from specroll.slime.sampling_check import SamplingCheck
from specroll.slime.settings import GENERATE, HOOKS, Chain
from specroll.trainer.sampling_bias import Tally


class Trainer:
    """Gives each token a log-prob of -1.5, an excess of its id, and a variance of 1."""

    def __init__(self):
        self.answers = {}

    def ask(self, request):
        self.request = request

    def score(self, sample):
        key, scores = sampling_check.shared_store.key_of(sample.tokens), {}
        for at in self.request.positions[key]:
            scores[key, at] = [-1.5, sample.tokens[at], 1]
        self.answers.setdefault(self.request.rollout_id, {}).update(scores)

    def take_all(self):
        answers, self.answers = self.answers, {}
        return answers


@pytest.fixture
def trainer(monkeypatch):
    monkeypatch.setattr(sampling_check, "SAMPLING", trainer := Trainer())
    return trainer


def check(function=None, **flags):
    args = Namespace(n_samples_per_prompt=2, rollout_batch_size=2, **flags)
    return SamplingCheck(args, Chain(rollout_function=function))


def sample(token, *versions):
    """One token of a prompt, one that was sampled, and one of a tool's result."""
    response = {"response_length": 2, "loss_mask": [1, 0], "rollout_log_probs": [-1.5 + 0.1, 0]}
    return SimpleNamespace(tokens=[9, token, 9], weight_versions=versions, metadata={}, **response)


def test_equal_samples_each_count_and_stale_ones_are_weighted(trainer):
    sampling = check(global_batch_size=3)
    batch = [sample(1, "7"), sample(1, "7"), sample(10, "6", "7"), sample(100, "7")]
    sampling.request(0, batch, 7)
    trainer.score(batch[0])
    assert sampling.take(1) == Tally()  # the trainer has not finished
    trainer.score(batch[2])
    tally = sampling.take(2)
    assert (tally.tokens, tally.episodes, tally.sampled_episodes) == (3, 3, 3)
    assert (tally.excess, tally.gap) == pytest.approx((2 + 9.048, 0.3), abs=1e-3)


@pytest.mark.parametrize(
    ("options", "is_known", "sampled"),
    [
        ({GENERATE: HOOKS[GENERATE], "over_sampling_batch_size": 2}, True, 1),
        ({"over_sampling_batch_size": 3}, True, 10),
        ({"dynamic_sampling_filter_path": "my.filter"}, True, 10),
        ({"function": "slime.rollout.fully_async_rollout.generate_rollout_fully_async"}, True, 10),
        ({"function": "my.rollout"}, False, 10),
        ({GENERATE: "my.generate"}, False, 10),
    ],
)
def test_filters_and_the_users_own_functions_are_allowed_for(trainer, options, is_known, sampled):
    sampling = check(**options)
    sampling.request(0, [one := sample(1, "7")], 7)
    trainer.score(one)
    assert sampling.settings_are_known == is_known
    assert sampling.take(1).sampled_episodes == pytest.approx(sampled)
