import asyncio
import time
from functools import partial

import pytest

from rollout import Environment, RolloutError, RolloutManager, RolloutSettings, Status, TaskError
from rollout.chat.rendering import TRIAL_TOOL
from sglang_bridge.launch.ray_instance import ray_instance
from tests.support.environments import Tally, states
from tests.support.episodes import PROMPTS, flat, log_prob_gaps
from tests.support.runs import ROLLOUT
from tests.support.templates import FAMILIES

LONG = ROLLOUT | {"max_turns": 5, "max_response_tokens": 400}


def manager(engine, environment, **settings):
    return RolloutManager(
        engine.tiny.model, RolloutSettings(**LONG | settings), environment=environment
    )


def play(engine, environment, **settings):
    return flat(
        asyncio.run(manager(engine, environment, **settings).rollout([engine.url], PROMPTS))
    )


@pytest.mark.essential
def test_each_episode_has_its_own_state_user_turns_and_clean_up(engine, tmp_path):
    episodes, policy = play(engine, partial(Tally, tmp_path)), engine.tiny.load()
    assert states(tmp_path) == (0, 12)
    asked_again = [
        e for e in episodes if {"role": "user", "content": "Again <|im_end|>"} in e.messages
    ]
    assert len(asked_again) > 6
    for episode in episodes:
        assert episode.scores["sums"] == sum(call.valid for call in episode.tool_calls) >= 1
        assert episode.reward == -len(episode.response) / 100
        assert log_prob_gaps(policy, episode)[0].max() < 1e-3
    for episode in asked_again:
        assert "<|im_start|>user\nAgain <|im_end|><|im_end|>\n" in episode.response
        # One ends each message and each finished turn, and the user's own is only text.
        ends = episode.tokens[-episode.response_length :].count(2)
        assert ends == episode.response.count("<|im_end|>") - 1
        roles = [message["role"] for message in episode.messages]
        assert roles[:3] == ["user", "assistant", "tool"]


def test_an_environment_can_open_and_end_an_episode_and_turns_are_a_budget(engine):
    class Short(Tally):
        def reset(self, prompt):
            return [{"role": "system", "content": "Hi"}, *prompt.messages]

        def add(self, a: int, b: int) -> int:
            """Add two digits."""
            self.done = True

    class Endless(Tally):
        def step(self, episode):
            return "More"

    called = [e for e in play(engine, Short) if e.tool_calls[0].valid]
    assert {(e.status, len(e.turns), e.messages[0]["content"]) for e in called} == {
        (Status.COMPLETED, 1, "Hi")
    }
    endless = play(engine, Endless, max_turns=2)
    assert {(e.status, e.loss_mask[-1]) for e in endless} == {(Status.TRUNCATED, 1)}


@pytest.mark.parametrize(
    ("method", "broken", "reason"),
    [
        ("reset", lambda *_: 1 / 0, "Broken.reset failed with ZeroDivisionError.* at test_envir"),
        ("reset", lambda *_: 7, "must return text, a list of messages or None, but it is 7"),
        ("step", lambda *_: time.sleep(60), "no result in 0.5 s"),
        ("step", lambda *_: [{"role": "judge", "content": ""}], "a role is system"),
        ("reward", lambda *_: {}["x"], "The reward function failed with KeyError"),
    ],
)
def test_a_broken_environment_is_named_and_closed(engine, tmp_path, method, broken, reason):
    def init(self):
        Tally.__init__(self, tmp_path)
        self.file.touch()

    environment = type("Broken", (Tally,), {"__init__": init, method: broken})
    with pytest.raises(RolloutError, match=reason):
        play(engine, environment, environment_timeout_s=0.5, samples_per_prompt=1, temperature=0.1)
    assert states(tmp_path)[0] == 0 < states(tmp_path)[1]


def test_what_is_no_factory_of_environments_is_refused(engine):
    with pytest.raises(TaskError, match="give its class"):
        manager(engine, Environment())
    with pytest.raises(TaskError, match="not a dict"):
        play(engine, dict)


async def cancel_when_all_are_open(own, engine, folder):
    rollout = asyncio.ensure_future(own.rollout([engine.url], PROMPTS))
    while states(folder)[0] < 12:
        assert not rollout.done(), rollout.result()
        await asyncio.sleep(0.01)
    while not rollout.done():  # as often as an impatient user
        rollout.cancel()
        await asyncio.sleep(0)


def test_a_cancelled_rollout_closes_its_environments_after_their_reset(engine, tmp_path):
    class Slow(Tally):
        def reset(self, prompt):
            super().reset(prompt)
            time.sleep(0.5)
            self.file.touch()

    own = manager(engine, partial(Slow, tmp_path))
    asyncio.run(cancel_when_all_are_open(own, engine, tmp_path))
    time.sleep(0.6)
    assert states(tmp_path) == (0, 12)


def test_environments_run_and_are_closed_on_ray_workers(engine, tmp_path):
    (folder := tmp_path / "files").mkdir()
    with ray_instance(tmp_path / "ray"):
        own = manager(engine, partial(Tally, folder, delay_s=2), workers=1)
        (group,) = asyncio.run(own.rollout([engine.url], PROMPTS[:1]))
        assert ([e.scores["sums"] >= 1 for e in group], states(folder)) == ([True] * 4, (0, 4))
        asyncio.run(cancel_when_all_are_open(own, engine, folder))
        own.close()
    assert states(folder) == (0, 16)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_user_turn_is_what_each_familys_template_writes(make_chat, name):
    family = FAMILIES[name]
    chat = make_chat(family.markers, family.template, list(family.ends))
    first, second = ({"role": "user", "content": text} for text in ("One?", "Two?"))
    whole = chat.render([first, {"role": "assistant", "content": "Found."}, second], [TRIAL_TOOL])
    written = chat.decode(chat.next_messages([second], [TRIAL_TOOL], after=chat.answer_end))
    end = chat.decode([chat.answer_end])
    assert whole.partition("Found.")[2].lstrip().removeprefix(end) == written
