"""The rollout manager's own CPU time, against stub engines in other processes.

    python -m benchmarks.manager_load

Each episode is the quickstart's prompt, a call after reasoning, its result and an answer, with
SmolLM2's tokenizer. All episodes are in flight at once. It exits with 1 if a turn costs over 2 ms
without its audit, or an episode costs over 1.25 times as much among 4,000 as among 400.
"""

import asyncio
import sys
import time
from contextlib import ExitStack, closing
from statistics import median
from unittest import mock

from rollout import RolloutManager
from rollout.chat.chat_template import ChatTemplate
from rollout.grammar.constraint import Grammars
from specroll.cli import QUICKSTART
from specroll.config.settings import load_config
from specroll.hub import TOKENIZER_FILES, local_folder
from specroll.task import Task
from tests.support.stub_engine import StubEngine

CALL = (
    "<think>I need to add 60 and 64.</think>\n\n<tool_call>\n"
    '{"name": "calculator", "arguments": {"expression": "60 + 64"}}\n</tool_call>'
)
SIZES, ROUNDS, ENGINES, GROUP = (400, 4000), 5, 4, 8


def measure(manager, urls, prompts):
    """Milliseconds of CPU per turn, over all threads: without the audit, and of the audit."""
    audit, audits = Grammars.audit, []

    def timed(*args):
        started = time.thread_time()
        masks = audit(*args)
        audits.append(time.thread_time() - started)
        return masks

    with mock.patch.object(Grammars, "audit", timed):
        started = time.process_time()
        groups = asyncio.run(manager.rollout(urls, prompts, samples_per_prompt=GROUP))
        spent = time.process_time() - started
    episodes = [episode for group in groups for episode in group]
    assert all(len(e.turns) == 2 and e.tool_calls[0].result == "124" for e in episodes)
    turns = 2 * len(episodes)
    return 1000 * (spent - sum(audits)) / turns, 1000 * sum(audits) / turns


def main():
    config = load_config(QUICKSTART, ["rollout.episodes_per_engine=1000"])
    model, task = local_folder(config.model_name, TOKENIZER_FILES), Task.load(config)
    manager = RolloutManager(model, config.rollout, reward=task.reward, tools=task.tools)
    chat, found = ChatTemplate(model), {size: [] for size in SIZES}
    with ExitStack() as stubs:
        plan = (chat.encode(CALL), chat.grammar_stops[0], (3, 11))
        urls = [stubs.enter_context(closing(StubEngine(*plan))).url for _ in range(ENGINES)]
        measure(manager, urls, task.prompts[:4])  # compiles the grammars
        for _ in range(ROUNDS):
            for size in SIZES:
                found[size].append(measure(manager, urls, (task.prompts * 2)[: size // GROUP]))
    print("| Episodes | Manager, ms per turn | Audit, ms per turn |\n|---|---|---|")
    own, audited = ({n: median(run[i] for run in found[n]) for n in SIZES} for i in (0, 1))
    for size in SIZES:
        print(f"| {size} | {own[size]:.2f} | {audited[size]:.2f} |")
    growth = own[SIZES[1]] / own[SIZES[0]]
    print(f"Cost per episode at {SIZES[1]} over that at {SIZES[0]}: {growth:.2f}")
    return int(max(own.values()) > 2 or growth > 1.25)


if __name__ == "__main__":
    sys.exit(main())
