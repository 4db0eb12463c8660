"""What each rule of acceptance gives on a chain and a tree, and whether seeded episodes agree.

    python -m benchmarks.coupled_sampling CONFIG DRAFT ARM... [--rounds N]

Each arm is a CPU engine. They take turns on the config's last prompts, with the same seeds. Speeds
are relative to the first arm, and episodes are compared with the first reproducible arm's.
"""

import asyncio
import tempfile
import time
from argparse import ArgumentParser
from collections import Counter, defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

from rollout import RolloutManager
from sglang_bridge.counts import AcceptCounts
from specroll import load_config
from specroll.hub import local_folder
from specroll.task import Task
from tests.support.engines import Engine
from tests.support.tiny import Tiny

TREE = {"draft_steps": 3, "draft_topk": 2, "draft_tokens": 6}
ARMS = {
    "none": {"draft": None},
    "seeded-none": {"draft": None, "reproducible": True},
    "greedy-chain": {"draft_steps": 3, "rejection_sampling": False},
    "rejection-chain": {"draft_steps": 3},
    "coupled-chain": {"draft_steps": 3, "reproducible": True},
    "greedy-tree": TREE | {"plugin": False},
    "coupled-tree": TREE | {"reproducible": True},
}
PROMPTS_BY_BATCH, TOKENS = {1: 2, 16: 16}, 96


def report(batch, seconds, episodes):
    speeds = {arm: sum(e.response_length for e in episodes[arm]) / seconds[arm] for arm in seconds}
    seeded = [arm for arm in speeds if ARMS[arm].get("reproducible")]
    for arm, speed in speeds.items():
        length = AcceptCounts.total(e.counts for e in episodes[arm]).accept_length or 1
        line = f"batch {batch}, {arm}: accept length {length:.2f}, {speed:.1f} tokens/s"
        line += f", speed {speed / next(iter(speeds.values())):.2f}"
        if arm in seeded[1:]:
            pairs = zip(episodes[arm], episodes[seeded[0]], strict=True)
            line += f", {sum(a.tokens == b.tokens for a, b in pairs)} of {len(episodes[arm])} equal"
        print(line, flush=True)


def measure(config, engines, batch, rounds):
    sizes = {"episodes_per_engine": batch, "samples_per_prompt": 1, "max_response_tokens": TOKENS}
    model, prompts = local_folder(config.model_name), Task.load(config).prompts[::-1]
    manager = RolloutManager(model, config.rollout.model_copy(update=sizes), check_engines=False)
    seconds, episodes, count = Counter(), defaultdict(list), PROMPTS_BY_BATCH[batch]
    for number in range(rounds):
        chosen = prompts[number * count :][:count]
        for arm, engine in list(engines.items())[:: -1 if number % 2 else 1]:
            started = time.perf_counter()
            groups = asyncio.run(manager.rollout([engine.url], chosen, seed=number))
            seconds[arm] += time.perf_counter() - started
            episodes[arm] += [episode for (episode,) in groups]
    report(batch, seconds, episodes)


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("draft", type=Path)
    parser.add_argument("arms", nargs="+", choices=ARMS)
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    config = load_config(options.config)
    pair = Tiny(local_folder(config.model_name), options.draft)
    with tempfile.TemporaryDirectory() as logs, ExitStack() as running:
        engines = {
            arm: running.enter_context(closing(Engine(pair, Path(logs, arm), **ARMS[arm])))
            for arm in options.arms
        }
        for engine in engines.values():
            engine.generate([[1, 2, 3]] * 4, max_new_tokens=8, ignore_eos=True)  # to warm up
        for batch in PROMPTS_BY_BATCH:
            measure(config, engines, batch, options.rounds)


if __name__ == "__main__":
    main()
