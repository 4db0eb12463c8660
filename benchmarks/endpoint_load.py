"""The CPU time that the endpoint adds to a turn, against stub engines in other processes.

    python -m benchmarks.endpoint_load

1,000 episodes at once play the quickstart's two turns, with its own tools and through an agent. The
time is that of the rollout's thread, which has the endpoint, and neither the agents nor the audit.
It exits with 1 if over 3 ms are added, or over ten times as much to a history ten times as long.
"""

import asyncio
import sys
import time
from contextlib import ExitStack, closing
from statistics import median

import aiohttp

from benchmarks.manager_load import CALL, ENGINES, GROUP
from rollout import Prompt, RolloutManager
from rollout.chat.chat_template import ChatTemplate
from rollout.tools import Tool
from specroll.cli import QUICKSTART
from specroll.config.settings import load_config
from specroll.hub import TOKENIZER_FILES, local_folder
from specroll.task import Task
from tests.support.stub_engine import StubEngine

EPISODES, ROUNDS, LENGTHS = 1000, 3, (1, 10)


def agent_with(tools):
    barriers = {}

    async def agent(prompt, base_url):
        body = {"messages": prompt.messages, "tools": tools}
        async with aiohttp.ClientSession() as http:
            while True:
                async with http.post(f"{base_url}/chat/completions", json=body) as reply:
                    message = (await reply.json())["choices"][0]["message"]
                if "tool_calls" not in message:
                    return 1
                count = prompt.metadata["episodes"]  # which are thus all under way at once
                await barriers.setdefault(count, asyncio.Barrier(count)).wait()
                result = {"tool_call_id": message["tool_calls"][0]["id"], "content": "124"}
                body["messages"] += [message, {"role": "tool", **result}]

    return agent


def measure(manager, urls, prompts):
    """Returns the milliseconds per turn, and the tokens of a prompt."""
    prompts = [Prompt(one, metadata={"episodes": len(prompts) * GROUP}) for one in prompts]
    started = time.thread_time()
    groups = asyncio.run(manager.rollout(urls, prompts, samples_per_prompt=GROUP))
    spent = time.thread_time() - started
    episodes = [episode for group in groups for episode in group]
    assert all(len(e.turns) == 2 and e.tool_calls[0].result == "124" for e in episodes)
    return 1000 * spent / (2 * len(episodes)), len(episodes[0].prompt_tokens)


def main():
    config = load_config(QUICKSTART, [f"rollout.episodes_per_engine={EPISODES}"])
    model, task = local_folder(config.model_name, TOKENIZER_FILES), Task.load(config)
    settings, chat = config.rollout.model_copy(update={"preamble": ()}), ChatTemplate(model)
    agent = agent_with([Tool.of(tool).definition for tool in task.tools])
    managers = [
        RolloutManager(model, settings, **o) for o in ({"tools": task.tools}, {"agent": agent})
    ]
    added = []
    print("| Messages | Tokens | Own tools, ms per turn | Agent | Added |\n|---|---|---|---|---|")
    with ExitStack() as stubs:
        plan = (chat.encode(CALL), chat.grammar_stops[0], (3, 11))
        urls = [stubs.enter_context(closing(StubEngine(*plan))).url for _ in range(ENGINES)]
        for length in LENGTHS:
            history = [*config.rollout.preamble * length]
            prompts = [history + p.messages for p in task.prompts[: EPISODES // GROUP]]
            (_, tokens), _ = (measure(one, urls, prompts[:1]) for one in managers)  # warms up
            rounds = [[measure(one, urls, prompts)[0] for one in managers] for _ in range(ROUNDS)]
            own, agents = map(median, zip(*rounds, strict=True))
            added.append(agents - own)
            print(f"| {len(history) + 1} | {tokens} | {own:.2f} | {agents:.2f} | {added[-1]:.2f} |")
    return int(added[0] > 3 or added[1] > added[0] * LENGTHS[1])


if __name__ == "__main__":
    sys.exit(main())
