"""Memory, file handles and shared memory over 200 iterations of a tiny model.

    python -m benchmarks.long_run

It is `specroll train`'s loop, with Ray, an engine, wandb and a checkpoint after each iteration.
Exits with 1 if any of the three grows by over 3% from iteration 50 to 200.
"""

import sys
import tempfile
from dataclasses import astuple
from pathlib import Path

import psutil

from specroll import Session, load_config
from specroll.console import silence_transformers
from specroll.grpo import Learner, iterate
from specroll.task import Task
from tests.support.leftovers import ResourceUsage
from tests.support.runs import write_config
from tests.support.tiny import Tiny

ITERATIONS, EVERY = 200, 50
# The feature buffer grows up to its limit, so it gets one that is soon reached.
SETTINGS = ["draft.buffer_mb=4", "wandb.mode=offline", "train.learning_rate=1e-5"]


def resource_usage():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return ResourceUsage.of(*(process for process in family if process.status() != "zombie"))


def main():
    silence_transformers()
    with tempfile.TemporaryDirectory() as work:
        tiny, seen = Tiny.build(Path(work), "qwen3", tied=False), []
        settings = [*SETTINGS, f"draft.path={tiny.draft}", "engine.adaptive_steps=true"]
        config = load_config(write_config(Path(work), tiny), settings)
        task = Task.load(config)
        learner, parts = Learner(config, task.prompts), {"tools": task.tools, "reward": task.reward}
        print("| Iteration | Memory, MB | File handles | Shared memory, kB |\n|---|---|---|---|")
        with Session(config, policy=learner.policy, out=Path(work, "run"), **parts) as session:
            while session.step < ITERATIONS:
                iterate(session, learner)
                session.save(learner.write)
                if session.step % EVERY == 0:
                    seen.append(now := resource_usage())
                    row = (session.step, now.memory_bytes >> 20, now.files, now.shared_bytes >> 10)
                    print(f"| {' | '.join(map(str, row))} |", flush=True)
    pairs = zip(astuple(seen[0]), astuple(seen[-1]), strict=True)
    return any(last > 1.03 * first for first, last in pairs)


if __name__ == "__main__":
    sys.exit(main())
