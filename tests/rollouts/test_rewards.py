import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch

from rollout import Prompt, RolloutError, RolloutManager, RolloutSettings, Status, Trajectory, slots
from rollout.rewards import Scorer
from specroll import Environment, TaskError
from tests.support import task
from tests.support.episodes import PROMPTS, flat
from tests.support.runs import ROLLOUT, read_lines


def scored(reward, count=1, group_reward=None, **settings):
    group = [Trajectory(Prompt("The question"), [], answer=str(n)) for n in range(count)]

    async def score():
        scorer = Scorer(RolloutSettings(**settings))
        await asyncio.gather(*(scorer.score(episode, reward) for episode in group))
        await scorer.score_group(group, group_reward)

    asyncio.run(score())
    return group


def test_named_scores_and_a_group_reward_that_skips_failed_episodes():
    def rank(group):
        return [{"reward": n, "own": episode.reward} for n, episode in enumerate(group)]

    first, *rest = scored(lambda e: {"reward": 6 / int(e.answer), "format": True}, 3, rank)
    assert (first.status, first.reward) == (Status.FAILED, None)
    assert [(e.reward, e.scores) for e in rest] == [
        (0, {"format": 1, "own": 6}),
        (1, {"format": 1, "own": 3}),
    ]


def judge(episode):
    raise TimeoutError("The judge is down")


@pytest.mark.parametrize(
    ("reward", "group_reward", "reason"),
    [
        (judge, None, "failed with TimeoutError('The judge is down') at test_rewards.py:"),
        (lambda e: threading.Event().wait(5), None, "gave no result in 0.2 s"),
        (lambda e: asyncio.sleep(5), None, "gave no result in 0.2 s"),
        (lambda e: None, None, "must return a number or a dict of numbers, not None"),
        (lambda e: "7", None, "must return a number or a dict of numbers, not '7'"),
        (lambda e: np.array("7"), None, "must return a number"),
        (lambda e: np.complex64(1j), None, "must return a number"),
        (lambda e: {"reward": 1, "format": b"1"}, None, "must return a number"),
        (lambda e: 1, lambda group: np.array(["7"]), "must return a number"),
        (lambda e: 1, lambda group: b"7", "must return a list of 1 rewards"),
        (lambda e: 1, lambda group: {7}, "must return a list of 1 rewards"),
        (lambda e: {"format": 1}, None, "none is named `reward`"),
        (lambda e: {"reward": 1, "format": float("nan")}, None, "must return a finite number"),
        (lambda e: 1, lambda group: [1, 2], "must return a list of 1 rewards"),
        (lambda e: 1, lambda group: 1.0, "must return a list of 1 rewards"),
    ],
)
def test_a_broken_reward_is_shown_with_its_prompt(reward, group_reward, reason):
    (episode,) = scored(reward, 1, group_reward, reward_timeout_s=0.2)
    assert (episode.status, episode.reward) == (Status.FAILED, None)
    assert reason in str(episode.error)
    assert "'The question'" in str(episode.error)


def test_rewards_run_side_by_side_unless_that_is_turned_off():
    def rewards(**settings):
        barrier = threading.Barrier(4, timeout=1)
        return [e.reward for e in scored(lambda e: barrier.wait() >= 0, 4, **settings)]

    assert (rewards(), rewards(reward_concurrency=1)) == ([1] * 4, [None] * 4)


def test_a_number_of_any_library_is_a_reward():
    ones = [True, np.bool_(1), np.float16(1), np.ones(1), torch.ones(()), Fraction(1), Decimal(1)]
    assert [e.reward for e in scored(lambda e: ones[int(e.answer)], len(ones))] == [1] * len(ones)


def test_the_limit_holds_across_event_loops():
    alone = threading.Lock()

    def reward(episode):
        assert alone.acquire(blocking=False)
        threading.Event().wait(0.02)
        alone.release()
        return 1

    with ThreadPoolExecutor(3) as threads:
        groups = threads.map(lambda _: scored(reward, 4, reward_concurrency=1), range(3))
    assert [episode.reward for episode in flat(groups)] == [1] * 12


@pytest.mark.parametrize("limit", [1, 2])
def test_hung_rewards_neither_break_a_limit_of_one_nor_use_up_a_higher_one(limit, monkeypatch):
    monkeypatch.setattr(slots, "_MIN_GRACE_S", 0)
    ends, threads = threading.Event(), []

    def reward(episode):
        threads.append(threading.current_thread())
        return int(episode.answer) >= limit or ends.wait()

    *_, last = scored(reward, limit + 1, reward_concurrency=limit, reward_timeout_s=0.5)
    ends.set()
    if limit == 1:
        assert "An earlier call has hung" in str(last.error)
    assert (len(threads), last.reward) == ((1, None) if limit == 1 else (3, 1))
    for thread in threads:
        thread.join()
    assert scored(lambda e: 1, reward_concurrency=limit)[0].reward == 1


def test_a_hung_reward_does_not_keep_the_process_alive():
    script = (
        "import time; from tests.rollouts.test_rewards import scored;"
        "scored(lambda e: time.sleep(600), reward_timeout_s=0.1)"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=200).returncode == 0


def fails_on_one_prompt(episode):
    return judge(episode) if episode.label == PROMPTS[0].label else 1.0


def test_a_reward_can_fail_only_its_episode(engine):
    settings = RolloutSettings(**ROLLOUT, on_reward_error="fail-episode")
    own = RolloutManager(engine.tiny.model, settings, reward=fails_on_one_prompt, tools=[task.add])
    episodes = flat(asyncio.run(own.rollout([engine.url], PROMPTS)))
    assert [episode.reward for episode in episodes] == [None] * 4 + [1] * 8


def test_a_session_saves_the_episodes_before_it_raises(engine, join):
    with join(engine, reward=fails_on_one_prompt) as session:
        with pytest.raises(RolloutError, match="The judge is down") as raised:
            session.rollout(PROMPTS)
        assert isinstance(raised.value.__cause__, TimeoutError)
        saved = read_lines(session.out / "trajectories" / "000000.jsonl")
        assert [line["reward"] for line in saved] == [None] * 4 + [1] * 8
        assert all(line["response"] for line in saved)
        assert session.rollout(PROMPTS[1:]).total_groups == 2


def test_an_environment_without_a_reward_is_named(engine, join):
    with pytest.raises(TaskError, match="Nothing gives rewards"):
        join(engine, reward=None, environment=Environment)
