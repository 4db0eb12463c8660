"""Many engines, their faults and load."""

import asyncio
import os
from collections import Counter
from contextlib import ExitStack, closing, suppress

import pytest

from rollout import Prompt, RolloutError, Status
from rollout.chat.chat_template import ChatTemplate
from sglang_bridge.errors import EngineError
from sglang_bridge.launch.ray_instance import ray_instance
from tests.support import patches, task
from tests.support.episodes import FREE, PROMPTS, flat, manager_for, metrics_of
from tests.support.stub_engine import StubEngine

CALL = (
    '<think>so</think>\n\n<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
)


@pytest.fixture
def stub(qwen3):
    chat = ChatTemplate(qwen3.model)
    start = len(chat.encode("<|im_start|>user\n"))
    with ExitStack() as stubs:
        yield lambda **plan: stubs.enter_context(
            closing(StubEngine(chat.encode(CALL), 2, (start, start + 4), **plan))
        )


def numbered(count):
    return [Prompt(f"{number:04d}", f"{number:04d}") for number in range(count)]


def run(model, stubs, count, version=None, **settings):
    manager = manager_for(model, **{"samples_per_prompt": 1} | settings)
    urls = [stub.url for stub in stubs]
    return flat(asyncio.run(manager.rollout(urls, numbered(count), weight_version=version)))


@pytest.mark.soak
def test_4096_episodes_at_once_survive_a_killed_engine(qwen3, stub):
    stubs, calls, finished = [stub(held=True) for _ in range(4)], [], Counter()

    def add(a: task.Digit, b: task.Digit) -> int:
        """Add."""
        calls.append(a + b)
        return a + b

    manager = manager_for(qwen3.model, tools=[add], episodes_per_engine=1024, **FREE)

    async def with_a_kill():
        playing = asyncio.create_task(
            manager.rollout(
                [s.url for s in stubs], numbered(1024), on_group=lambda i, _: finished.update([i])
            )
        )
        while sum(held := [await asyncio.to_thread(s.requests) for s in stubs]) < 4096:
            assert not playing.done()
            await asyncio.sleep(0.1)
        assert held == [1024] * 4
        stubs[0].close()
        for survivor in stubs[1:]:
            await asyncio.to_thread(survivor.release)
        return await playing

    groups = asyncio.run(with_a_kill())
    assert finished == Counter(range(1024))
    assert [[e.answer for e in group] for group in groups] == [
        [p.label] * 4 for p in numbered(1024)
    ]
    assert {(e.status, len(e.turns)) for e in flat(groups)} == {(Status.COMPLETED, 2)}
    assert (len(calls), sum(s.requests() for s in stubs[1:])) == (4096, 2 * 4096)
    assert all(len({span.engine for span in e.spans}) == 1 for e in flat(groups))


@pytest.mark.parametrize("limit", ["episodes_per_engine", "tool_concurrency"])
def test_rollouts_that_overlap_share_a_limit(qwen3, stub, limit):
    urls, running, counts = [stub().url], [], []

    async def add(a: task.Digit, b: task.Digit) -> int:
        """Add."""
        running.append(a)
        counts.append(len(running))
        await asyncio.sleep(0.05)
        return running.pop() + b

    async def overlapping():
        managers = [manager_for(qwen3.model, tools=[add], **{limit: 1}) for _ in range(2)]
        await asyncio.gather(*(manager.rollout(urls, numbered(1)) for manager in managers))

    asyncio.run(overlapping())
    assert counts == [1] * 8


def test_a_slow_engine_gets_less_and_a_group_stays_together(qwen3, stub):
    slow, quick = stub(held=True), stub()
    manager = manager_for(qwen3.model, episodes_per_engine=4)
    finished = []

    def release_at_last(index, group):
        finished.append({span.engine for episode in group for span in episode.spans})
        if len(finished) == 16:
            slow.release()

    asyncio.run(manager.rollout([slow.url, quick.url], numbered(20), on_group=release_at_last))
    assert finished[:16] == [{quick.url}] * 16
    assert {slow.url} in finished


@pytest.mark.parametrize("fault", [500, "garbage", 30.0])
def test_a_fault_is_retried_elsewhere(qwen3, stub, fault):
    faulty, sound = stub(script=[fault]), stub()
    (episode,) = run(qwen3.model, [faulty, sound], 1, request_timeout_s=2)
    assert (episode.answer, faulty.requests()) == ("0000", 1)
    assert {span.engine for span in episode.spans} == {sound.url}


def test_a_lone_engine_is_asked_again_after_a_fault_or_an_abort(qwen3, stub):
    (episode,) = run(qwen3.model, [stub(script=[503, "abort", "abort", None, 503])], 1, retries=1)
    assert (episode.answer, len(episode.tool_calls)) == ("0000", 1)


@pytest.mark.parametrize(("script", "retries"), [([500, 500], 1), ([400], 3)])
def test_an_episode_that_fails_is_labelled_and_has_no_reward(qwen3, stub, script, retries):
    options = {"retries": retries, "episodes_per_engine": 1, "reward": lambda episode: 1.0}
    failed, *others = episodes = run(qwen3.model, [stub(script=script)], 3, **options)
    assert (failed.status, failed.reward, "as scripted" in str(failed.error)) == (
        "failed",
        None,
        True,
    )
    assert [episode.reward for episode in others] == [1.0, 1.0]
    metrics = metrics_of(episodes, 1.0)
    assert (metrics["rollout/reward"], metrics["rollout/failed_episodes"]) == (1.0, 1)


def test_with_no_engine_left_the_rollout_stops_asking(qwen3, stub):
    broken = stub(script=[500] * 500)
    with pytest.raises(EngineError, match="answered 500"):
        run(qwen3.model, [broken], 500, retries=0, episodes_per_engine=2)
    assert broken.requests() < 10


def test_other_weights_than_those_synced_are_a_fault(qwen3, stub):
    assert run(qwen3.model, [stub()], 1, "1")[0].weight_versions == ["1", "1"]
    with pytest.raises(EngineError, match="weights '1', where '2' were synced"):
        run(qwen3.model, [stub()], 1, "2", retries=0)


def test_what_overshoots_a_stop_or_the_limit_is_trimmed(qwen3, stub):
    eager = stub(overshoot=[40, 41])
    (episode,) = run(qwen3.model, [eager], 1)
    assert [turn.tokens[-1] for turn in episode.turns] == [2, 2]
    assert episode.spans[-1].stop == episode.response_length
    (episode,) = run(qwen3.model, [eager], 1, max_response_tokens=5)
    assert (episode.response_length, episode.status) == (5, Status.TRUNCATED)


def test_an_engine_that_ignores_grammars_is_caught_even_if_the_model_obeys(engine, start_engine):
    lax = start_engine(engine.tiny, setup=patches.ignore_grammars)
    episodes, impatient = [], manager_for(lax.tiny.model, retries=0)
    asyncio.run(impatient.stream([lax.url], PROMPTS, lambda _, group: episodes.extend(group)))
    assert all("did not apply the grammar" in str(episode.error) for episode in episodes)
    assert any("forces has log-prob" in str(episode.error) for episode in episodes)
    groups = asyncio.run(manager_for(lax.tiny.model).rollout([lax.url, engine.url], PROMPTS))
    assert {span.engine for episode in flat(groups) for span in episode.spans} == {engine.url}


def test_the_grammar_arrives_although_the_router_would_drop_it(engine, start_router):
    router = start_router(engine)
    manager = manager_for(engine.tiny.model, temperature=4.0, max_response_tokens=256)
    episodes = flat(asyncio.run(manager.rollout([router.url], PROMPTS)))
    assert all(episode.tool_calls[0].valid for episode in episodes)
    assert {span.engine for episode in episodes for span in episode.spans} == {engine.url}

    request = episodes[0].turns[0].constraint.request
    routed = asyncio.run(router.generate(episodes[0].prompt_tokens, temperature=4.0, **request))
    assert "</tool_call>" not in ChatTemplate(engine.tiny.model).decode(routed.tokens)


def test_ray_workers_play_each_episode_once_although_one_dies(engine, tmp_path):
    died = tmp_path / "died"

    def add(a: task.Digit, b: task.Digit) -> int:
        """Say which process this is."""
        with suppress(FileExistsError):
            died.mkdir()
            os._exit(1)
        return os.getpid()

    finished, prompts = [], [Prompt(PROMPTS[0].content, str(n)) for n in range(6)]
    with closing(manager_for(engine.tiny.model, tools=[add], workers=2)) as manager:
        with pytest.raises(RolloutError, match="needs Ray"):
            asyncio.run(manager.rollout([engine.url], prompts))
        with ray_instance(tmp_path / "ray"):
            groups = asyncio.run(
                manager.rollout([engine.url], prompts, on_group=lambda i, _: finished.append(i))
            )
            broken = manager_for(engine.tiny.model, reward=lambda episode: None, workers=1)
            with pytest.raises(RolloutError, match="reward function must return"):
                asyncio.run(broken.rollout([engine.url], prompts))
    assert (sorted(finished), died.exists()) == (list(range(6)), True)
    assert [[e.prompt for e in group] for group in groups] == [[prompt] * 4 for prompt in prompts]
    assert all(len(e.masks.rows) == sum(e.loss_mask) for e in flat(groups))
    assert len({e.tool_calls[0].result for e in flat(groups)} - {str(os.getpid())}) == 2
