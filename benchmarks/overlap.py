"""Do rollouts that overlap training give more iterations a minute, when tools are slow?

    python -m benchmarks.overlap

A tiny model is trained with `rollout.max_staleness` at 0 and at 1, in turns on one engine. Each
tool call takes up to three seconds. The trainer and the engine have one thread each, in place of
GPUs of their own. Exits with 1 if overlap gains less than 1.4 times.
"""

import asyncio
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import fmean

import torch

from benchmarks.targets import report
from sglang_bridge.launch.process import EngineProcess
from specroll import Session, load_config
from specroll.console import silence_transformers
from specroll.grpo import Learner, iterate
from specroll.session.engines import engine_spec
from specroll.task import Task
from tests.support.runs import write_config
from tests.support.task import Digit, reward
from tests.support.tiny import Tiny

ROUNDS, STEPS, MAX_TOOL_S = 2, 10, 3.0


def timed_run(config, url, out):
    """Returns the iterations a minute, and the rows of metrics."""
    delays = Random(0)

    async def add(a: Digit, b: Digit) -> int:
        """Add two digits."""
        await asyncio.sleep(delays.uniform(0, MAX_TOOL_S))
        return a + b

    learner = Learner(config, Task.load(config).prompts)
    parts = {"policy": learner.policy, "tools": [add], "reward": reward}
    with Session(config, engines=[url], out=out, **parts) as session:
        started = time.perf_counter()
        rows = [iterate(session, learner) for _ in range(STEPS)]
        return 60 * STEPS / (time.perf_counter() - started), rows


def main():
    silence_transformers()
    torch.set_num_threads(1)
    rates = {0: [], 1: []}
    with tempfile.TemporaryDirectory() as folder:
        tiny = Tiny.cached(work := Path(folder), "qwen3", tied=False)
        file, shared = write_config(work, tiny), [f"draft.path={tiny.draft}", f"steps={STEPS}"]
        spec = engine_spec(load_config(file, shared), tiny.model, tiny.draft, key=None)
        with closing(EngineProcess(replace(spec, cpu_threads=1), work / "engine.log")) as engine:
            url = engine.wait_until_ready()
            for number, staleness in enumerate([0, 1] * ROUNDS):
                settings = [*shared, f"rollout.max_staleness={staleness}", "wandb.mode=disabled"]
                rate, rows = timed_run(load_config(file, settings), url, work / f"run-{number}")
                rates[staleness].append(rate)
                waited, age = (
                    fmean(r[k] for r in rows) for k in ("time/rollout_s", "rollout/staleness")
                )
                print(
                    f"max_staleness {staleness}: {rate:.1f} iterations a minute, each waiting "
                    f"{waited:.1f} s for tokens that are {age:.2f} versions old",
                    flush=True,
                )
    gain = fmean(rates[1]) / fmean(rates[0])
    return report({}, {"Iterations a minute, with overlap over without": (gain, 1.4)})


if __name__ == "__main__":
    sys.exit(main())
