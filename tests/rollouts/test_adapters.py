"""Tools and rewards in other projects' forms."""

import pytest
from ray import cloudpickle

from rollout import Environment, Prompt, RolloutError, TaskError, json_tool, trl_reward
from tests.support.scripted_engine import ScriptedEngine

NUMBER = {"type": "object", "properties": {"n": {"type": "integer", "multipleOf": 2}}}
HALVE = {"name": "halve", "description": "Halves a number.", "inputSchema": NUMBER}


async def halve(n):
    return n // 2


def halving(text):
    calls = (
        f'<tool_call>\n{{"name": "halve", "arguments": {{"n": {n}}}}}\n</tool_call>' for n in "87"
    )
    return "Done." if "<|im_start|>tool" in text else "\n".join(calls)


@pytest.mark.parametrize("handler", [halve, lambda n: n // 2])
def test_an_environment_offers_a_schema_with_a_handler(make_chat, handler):
    class Own(Environment):
        def reset(self, prompt):
            self.tools = [cloudpickle.loads(cloudpickle.dumps(json_tool(HALVE, handler)))]

    even, odd = ScriptedEngine(make_chat(), halving).play(environment=Own)[0].tool_calls
    assert (even.result, even.valid, odd.valid) == ("4", True, False)
    assert "not a multiple of 2" in odd.result


def test_a_definition_without_a_handler_is_refused(make_chat):
    with pytest.raises(TaskError, match="json_tool"):
        ScriptedEngine(make_chat()).play(tools=[HALVE])
    with pytest.raises(TaskError, match="handler is a function"):
        json_tool(HALVE, "halve")


@pytest.mark.parametrize("is_chat", [False, True])
def test_trls_rewards_get_completions_and_columns_and_are_summed(make_chat, is_chat):
    chat, text = make_chat(), "<think>hm</think>\n\n7"
    content = [{"role": "user", "content": "Go"}] if is_chat else "Go"
    expected = [{"role": "assistant", "content": text}] if is_chat else text

    def accuracy(prompts, completions, completion_ids, solution, **columns):
        assert (prompts, completions, columns) == ([content], [expected], {"level": [3]})
        assert completion_ids == [[*chat.encode(text), chat.answer_end]]
        return [float(one) for one in solution]

    async def level(level, **columns):
        return level

    reward = trl_reward(accuracy, level, lambda **_: [None], weights=[1, 0.5, 9], label="solution")
    prompts = [Prompt(content, "7", {"level": 3})]
    episode = ScriptedEngine(chat, lambda _: text).play(prompts, reward=reward)[0]
    assert (episode.reward, episode.scores) == (8.5, {"accuracy": 7, "level": 3})


def test_a_trl_reward_that_returns_no_list_is_a_broken_reward(make_chat):
    with pytest.raises(RolloutError, match="one reward for each completion"):
        ScriptedEngine(make_chat()).play(reward=trl_reward(lambda **_: 1.0))
    with pytest.raises(TaskError, match="a weight for each"):
        trl_reward(len, weights=[1, 2])
