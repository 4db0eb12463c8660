"""Does a run learn?

    python -m benchmarks.learning [--draft DRAFT] [--plot docs/learning.png]

Trains configs/word-problems.yaml, and scores it on the prompts that it holds out. Exits with 1
unless their reward gains 3 standard errors.
"""

import argparse
import asyncio
import sys
from pathlib import Path

import numpy as np
from scipy.stats import sem

from benchmarks.plots import reward_plot
from rollout import RolloutManager, read_prompts
from specroll import Session, load_config
from specroll.cli import QUICKSTART
from specroll.console import silence_transformers
from specroll.grpo import Learner, iterate
from specroll.hub import local_folder
from specroll.task import Task

CONFIG = Path(__file__).parents[1] / "configs" / "word-problems.yaml"
HELD_OUT, SAMPLES, EVERY = f"{QUICKSTART.parent}/prompts.jsonl@[192:]", 2, 10


def held_out_curve(overrides, out):
    """For every tenth iteration, each held-out prompt's mean reward."""
    config = load_config(CONFIG, overrides)
    task, prompts, curve = Task.load(config), read_prompts(HELD_OUT), {}
    learner, parts = Learner(config, task.prompts), {"tools": task.tools, "reward": task.reward}
    judge = RolloutManager(local_folder(config.model_name), config.rollout, **parts)
    with Session(config, policy=learner.policy, out=out, **parts) as session:
        for step in range(config.steps + 1):
            if step % EVERY == 0:
                playing = judge.rollout(session.engines, prompts, samples_per_prompt=SAMPLES)
                curve[step] = np.mean([[e.reward for e in g] for g in asyncio.run(playing)], 1)
                print(f"step {step}: {curve[step].mean():.2f} ± {sem(curve[step]):.2f}", flush=True)
            if step < config.steps:
                iterate(session, learner)
    return curve


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--draft", help="Saves distilling one.")
    parser.add_argument("--out", help="The run's folder.")
    parser.add_argument("--plot", type=Path, default=Path("learning.png"))
    options = parser.parse_args()
    silence_transformers()
    curve = held_out_curve([f"draft.path={options.draft}"] * bool(options.draft), options.out)
    gains = curve[max(curve)] - curve[0]
    print(f"Held-out reward gains {gains.mean():.2f} ± {sem(gains):.2f}.", flush=True)
    scores = {"online draft": np.array(list(curve.values())).T}
    reward_plot("SmolLM2-135M, held-out prompts", list(curve), scores).savefig(options.plot)
    return bool(gains.mean() < 3 * sem(gains))


if __name__ == "__main__":
    sys.exit(main())
