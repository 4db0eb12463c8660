"""Whether the rollout time that a run logs as saved is the time that it saves.

    python -m benchmarks.logged_saving CONFIG DRAFT [--rounds N] [--batch N] [--tokens N]

Three reproducible CPU engines run: with no draft, with a chain of 3 steps, and with adaptive steps.
They sample the very same episodes, so no time has to be scaled to a number of tokens. They run at
once, each on a third of one core, because a shared machine's speed drifts by more than a draft
saves. It exits with 1 if a logged time differs from the measured one by more than its target.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import stdev

from benchmarks.targets import report
from rollout import RolloutManager
from specroll import load_config
from specroll.hub import local_folder
from specroll.monitor.trends import SpeedupWatch
from specroll.task import Task
from tests.support.engines import Engine
from tests.support.tiny import Tiny

ARMS = {
    "none": {"draft": None},
    "fixed": {"draft_steps": 3},
    "adaptive": {"draft_steps": 7, "adaptive_steps": True},
}
CORE = {max(os.sched_getaffinity(0))}
BUSY_LOOP = f"import os\nwhile os.getppid() == {os.getpid()}: pass"  # ends if this is killed


def pin(engine):
    for process in engine.processes():
        for thread in process.threads():
            os.sched_setaffinity(thread.id, CORE)


async def race(rollouts):
    """Returns the seconds of each rollout. A busy loop takes over the share of one that ends."""

    async def timed(rollout):
        started = time.perf_counter()
        await rollout
        took_s = time.perf_counter() - started
        loop = subprocess.Popen([sys.executable, "-c", BUSY_LOOP])
        loops.enter_context(loop)
        loops.callback(loop.kill)
        os.sched_setaffinity(loop.pid, CORE)
        return took_s

    with ExitStack() as loops:
        return await asyncio.gather(*map(timed, rollouts))


def measure(config, engines, options):
    """Returns each arm's seconds, and those that it logs as saved, by round."""
    task, sizes = Task.load(config), {"samples_per_prompt": 1, "workers": 0}
    sizes["max_response_tokens"] = options.tokens or config.rollout.max_response_tokens
    settings, model = config.rollout.model_copy(update=sizes), local_folder(config.model_name)
    managers = {
        one.url: RolloutManager(model, settings, tools=task.tools) for one in engines.values()
    }
    watches, seconds, logged = defaultdict(SpeedupWatch), defaultdict(list), defaultdict(list)
    for number in range(1 + options.rounds):
        prompts = task.prompts[::-1][number * options.batch :][: options.batch]
        rollouts = [one.rollout([url], prompts, seed=number) for url, one in managers.items()]
        for (arm, engine), took_s in zip(engines.items(), asyncio.run(race(rollouts)), strict=True):
            _, saved_s, _ = watches[arm].observe([engine.handshake()], took_s)
            if number:  # the first round compiles grammars and warms up
                seconds[arm].append(took_s)
                logged[arm].append(saved_s)
                saving = "" if saved_s is None else f", and it logs {saved_s:.1f} s as saved"
                print(f"Round {number}, {arm}: {took_s:.1f} s{saving}", flush=True)
    return seconds, logged


def main():
    parser = ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("config", type=Path)
    parser.add_argument("draft", type=Path)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tokens", type=int, help="a lower limit than the config's")
    options = parser.parse_args()
    config = load_config(options.config)
    pair = Tiny(local_folder(config.model_name), options.draft)
    with tempfile.TemporaryDirectory() as logs, ExitStack() as running:
        engines = {}
        for arm, spec in ARMS.items():
            engine = Engine(pair, Path(logs, arm), reproducible=True, **spec)
            engines[arm] = running.enter_context(closing(engine))
            pin(engine)
        seconds, logged = measure(config, engines, options)
    plain, errors = seconds.pop("none"), {}
    print(f"With no draft, the rollouts took {sum(plain):.1f} s.")
    for arm, own in seconds.items():
        saved = [one - other for one, other in zip(plain, own, strict=True)]
        misses = [one - other for one, other in zip(logged[arm], saved, strict=True)]
        noise = stdev(misses) * len(misses) ** 0.5
        print(f"{arm}: logged {sum(logged[arm]):.1f} s, saved {sum(saved):.1f} ± {noise:.1f} s")
        errors[f"Error of the logged saving, {arm}"] = (abs(sum(misses) / sum(saved)), 0.15)
    return report(errors)


if __name__ == "__main__":
    sys.exit(main())
