from functools import partial, wraps

import pytest

from rollout import Environment, TaskError
from rollout.task_checks import check_returns, reward_functions


def score(episode, scale=1):
    return scale


def as_in_trl(completions, answers):
    return 1


def yields(episode):
    yield 1


def forgets(episode):
    float(episode.answer)


def environment(**methods):
    return type("World", (Environment,), methods)


def method(self, episode):
    return 1


class Game(Environment):
    def reset(self, prompt):
        self.tools = [self.stop]

    def stop(self, reason: str):
        """A tool whose name is close to `step`."""

    reward = staticmethod(score)


@pytest.mark.parametrize(
    ("reward", "factory", "group_reward", "reason"),
    [
        (as_in_trl, None, None, r"called with \(episode\), .* 'answers'"),
        (lambda completions, **kwargs: [1], None, None, r"TRL.*`episode.answer`.*take \(episode\)"),
        (lambda prompts, completions, **kwargs: [1], None, None, "as in TRL"),
        (None, None, lambda completions, **kwargs: [1], r"TRL.*take \(episodes\)"),
        (None, environment(reward=lambda self, completions, **_: 1), None, "as in TRL"),
        (lambda: 1, None, None, "too many"),
        (yields, None, None, "it yields"),
        ("task.py:score", None, None, "not a function"),
        (None, None, as_in_trl, r"called with \(episodes\)"),
        (score, lambda prompt: Game(), None, r"`environment` is called with \(\)"),
        (score, dict, None, "must make an `Environment`"),
        (score, environment(reset=lambda self: None), None, "World.reset is called with"),
        (score, environment(setp=method), None, "World.setp would never be called. Name it `step`"),
        (None, environment(rewards=method), None, "Name it `reward`"),
        (None, environment(reward=lambda self: 1), None, "World.reward is called with"),
        (None, environment(score=method), None, "Nothing gives rewards"),
        (None, lambda: environment()(), None, "Nothing gives rewards"),
        (None, lambda: 1 / 0, None, "failed with ZeroDivisionError"),
    ],
)
def test_a_task_that_can_give_no_reward_is_refused(reward, factory, group_reward, reason):
    with pytest.raises(TaskError, match=reason):
        reward_functions(reward, factory, group_reward)


def test_sound_functions_pass_in_any_form():
    supplied = wraps(as_in_trl)(lambda episode: as_in_trl(episode, None))
    for reward in (score, supplied, partial(as_in_trl, answers=1), len, lambda *args: 1):
        assert reward_functions(reward, Environment, None) == [reward]
        check_returns(reward)
    in_constructor = environment(__init__=lambda self: setattr(self, "reward", score))
    for factory in (Game, partial(Game), lambda: Game(), in_constructor):
        assert reward_functions(None, factory, None) == [score]


def test_a_reward_without_a_return_is_found():
    with pytest.raises(TaskError, match="forgets returns nothing"):
        check_returns(forgets)
