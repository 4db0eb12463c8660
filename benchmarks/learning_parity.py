"""Does speculation change what a run learns?

    python -m benchmarks.learning_parity [--plot FILE]

A tiny model is taught to use a rare word, over many seeds, on an engine with speculation and on
one without. Exits with 1 unless both learn, and the two curves' means are within 3 standard errors
of each other.
"""

import argparse
import sys
import tempfile
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.stats import sem

from benchmarks.plots import reward_plot
from sglang_bridge.launch.process import EngineProcess
from specroll import Session, load_config
from specroll.bench.arms import PlainSession
from specroll.console import silence_transformers
from specroll.grpo import Learner
from specroll.session.engines import engine_spec
from specroll.task import Task
from tests.support.runs import write_config
from tests.support.tiny import Tiny

SEEDS, STEPS = 32, 12
SETTINGS = ["data.prompts_per_step=4", "train.learning_rate=3e-4", "wandb.mode=disabled"]


def says_the_rare_word(episode):
    return float("right" in episode.response)


def reward_curve(config, url, out):
    task = Task.load(config)
    task = replace(task, reward=says_the_rare_word)
    learner, rewards = Learner(config, task.prompts), []
    parts = {"policy": learner.policy, "tools": task.tools, "reward": task.reward}
    with (
        Session(config, engines=[url], out=out, **parts)
        if config.draft.path
        else nullcontext(PlainSession(config, learner.policy, task, url))
    ) as session:
        for _ in range(STEPS):
            batch = session.rollout(learner.next_prompts())
            rewards.append(np.mean([episode.reward for episode in batch.trajectories]))
            with session.capture(batch):
                learner.backward(batch)
            learner.step()
            session.sync()
    return rewards


def reward_curves(work):
    tiny, curves = Tiny.build(work, "qwen3", tied=False), {}
    file = write_config(work, tiny)
    for name, draft in (("online draft", tiny.draft), ("no speculation", None)):
        settings = [*SETTINGS, f"draft.path={draft or 'null'}"]
        spec = engine_spec(load_config(file, settings), tiny.model, draft, key=None)
        with closing(EngineProcess(spec, work / "engine.log")) as engine:
            url = engine.wait_until_ready()
            configs = [load_config(file, [*settings, f"seed={seed}"]) for seed in range(SEEDS)]
            runs = np.array([reward_curve(c, url, work / f"run-{c.seed}") for c in configs])
        print(
            f"{name}: from {runs[:, 0].mean():.2f} to {runs[:, -1].mean():.2f},"
            f" mean {runs.mean():.3f} ± {sem(runs.mean(1)):.3f}",
            flush=True,
        )
        curves[name] = runs
    return curves


def learns(runs):
    gains = runs[:, -1] - runs[:, 0]
    return gains.mean() > 3 * sem(gains)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--plot", type=Path, default=Path("learning-parity.png"))
    options = parser.parse_args()
    silence_transformers()
    with tempfile.TemporaryDirectory() as work:
        curves = reward_curves(Path(work))
    drafted, plain = (runs.mean(1) for runs in curves.values())
    gap, error = drafted.mean() - plain.mean(), np.hypot(sem(plain), sem(drafted))
    print(f"Speculation changes the curve's mean by {gap:+.3f} ± {error:.3f}.", flush=True)
    reward_plot(f"A tiny model, {SEEDS} seeds each", range(STEPS), curves).savefig(options.plot)
    return bool(abs(gap) > 3 * error or not all(map(learns, curves.values())))


if __name__ == "__main__":
    sys.exit(main())
