"""Stop strings and stop tokens of the user's, in episodes with tools."""

import asyncio

import pytest

from rollout import RolloutSettings, Status
from rollout.agent_loop import AgentLoopConfig
from rollout.runner import EpisodeRunner
from rollout.sampler import SamplingOptions
from tests.support import task
from tests.support.engines import ADMIN_KEY
from tests.support.episodes import PROMPTS, log_prob_gaps
from tests.support.runs import ROLLOUT

pytestmark = pytest.mark.contract


def run_episode(engine, **sampling):
    unlimited = {"max_reasoning_chars": None}  # for slime's xgrammar
    settings = RolloutSettings(**ROLLOUT | unlimited, retries=0)
    config = AgentLoopConfig(engine.tiny.model, settings, [task.add], admin_key=ADMIN_KEY)
    runner, options = EpisodeRunner(config), SamplingOptions({"temperature": 1.0, **sampling}, 128)
    (episode,) = runner.loop.start(PROMPTS[0], 1)

    async def run():
        async with runner.connect() as connections:
            pool = await connections.pool([engine.url])
            await runner.run(episode, pool.lease(0, 1), options)

    asyncio.run(run())
    assert episode.error is None
    assert log_prob_gaps(engine.tiny.load(), episode)[0].max() < 1e-3
    return episode, runner.loop.chat


def test_a_call_that_ends_at_a_stop_string_is_run_and_its_turn_closed(engine):
    episode, chat = run_episode(engine, stop=["never", "</tool_call>"])
    assert ([call.valid for call in episode.tool_calls], len(episode.turns)) == ([True], 2)
    assert chat.decode(episode.turns[0].tokens).endswith("</tool_call>")
    assert "</tool_call><|im_end|>\n<|im_start|>tool\n" in episode.response


def test_no_token_is_kept_beyond_a_stop_string(engine):
    episode, chat = run_episode(engine, stop='"name')
    (turn,) = episode.turns
    assert ['"name' in chat.decode(t) for t in (turn.tokens, turn.tokens[:-1])] == [True, False]
    assert (episode.status, [c.valid for c in episode.tool_calls]) == (Status.COMPLETED, [False])


def test_a_stop_token_ends_the_episode(engine):
    _, chat = run_episode(engine)
    stops = [token for token in range(chat.vocab_size) if "{" in chat.decode([token])]
    episode, _ = run_episode(engine, stop_token_ids=stops)
    assert (episode.tokens[-1] in stops, episode.response.count("{")) == (True, 1)
    assert episode.status is Status.COMPLETED
