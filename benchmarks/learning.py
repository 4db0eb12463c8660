"""Does a run learn, and does speculation change what it learns?

    python -m benchmarks.learning [--draft DRAFT] [--plot docs/learning.png]

First, configs/word-problems.yaml is trained, and scored on the prompts that it holds out. Then a
tiny model is taught to use a word that its draft never proposes, over several seeds, on an engine
with speculation and on one without. Exits with 1 unless the held-out reward gains 3 standard
errors, and the two tiny curves' means are within 3 of theirs.
"""

import argparse
import asyncio
import sys
import tempfile
from contextlib import closing, nullcontext
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import sem

from rollout import RolloutManager, read_prompts
from sglang_bridge.launch import EngineProcess
from specroll import Session, load_config
from specroll.bench.arms import PlainSession
from specroll.cli import QUICKSTART
from specroll.console import silence_transformers
from specroll.engines import engine_spec
from specroll.grpo import Learner, iterate
from specroll.hub import local_folder
from specroll.task import Task
from tests.support.runs import write_config
from tests.support.tiny import Tiny

CONFIG = Path(__file__).parents[1] / "configs" / "word-problems.yaml"
HELD_OUT, SAMPLES, EVERY = f"{QUICKSTART.parent}/prompts.jsonl@[192:]", 2, 10
SEEDS, TINY_STEPS = 8, 12
TINY = ["data.prompts_per_step=4", "train.learning_rate=3e-4", "wandb.mode=disabled"]


def held_out_curve(overrides, out):
    """For every tenth iteration, each held-out prompt's mean reward."""
    config = load_config(CONFIG, overrides)
    task, prompts, curve = Task.load(config), read_prompts(HELD_OUT), {}
    learner, parts = Learner(config, task.prompts), {"tools": task.tools, "reward": task.reward}
    judge = RolloutManager(local_folder(config.model), config.rollout, **parts)
    with Session(config, policy=learner.policy, out=out, **parts) as session:
        for step in range(config.steps + 1):
            if step % EVERY == 0:
                playing = judge.rollout(session.engines, prompts, samples_per_prompt=SAMPLES)
                curve[step] = np.mean([[e.reward for e in g] for g in asyncio.run(playing)], 1)
                print(f"step {step}: {curve[step].mean():.2f} ± {sem(curve[step]):.2f}", flush=True)
            if step < config.steps:
                iterate(session, learner)
    return curve


def says_the_rare_word(episode):
    return float("right" in episode.response)


def tiny_curve(config, url, out):
    task = Task.load(config)
    task = Task(task.prompts, task.tools, says_the_rare_word)
    learner, rewards = Learner(config, task.prompts), []
    parts = {"policy": learner.policy, "tools": task.tools, "reward": task.reward}
    with (
        Session(config, engines=[url], out=out, **parts)
        if config.draft.path
        else nullcontext(PlainSession(config, learner.policy, task, url))
    ) as session:
        for _ in range(TINY_STEPS):
            batch = session.rollout(learner.next_prompts())
            rewards.append(np.mean([episode.reward for episode in batch.trajectories]))
            with session.capture(batch):
                learner.backward(batch)
            learner.step()
            session.sync()
    return rewards


def tiny_curves(work):
    tiny, curves = Tiny.build(work, "qwen3", tied=False), {}
    file = write_config(work, tiny)
    for name, draft in (("no speculation", None), ("online draft", tiny.draft)):
        settings = [*TINY, f"draft.path={draft or 'null'}"]
        spec = engine_spec(load_config(file, settings), tiny.model, draft, key=None)
        with closing(EngineProcess(spec, work / "engine.log")) as engine:
            url = engine.wait_until_ready()
            configs = [load_config(file, [*settings, f"seed={seed}"]) for seed in range(SEEDS)]
            curves[name] = np.array([tiny_curve(c, url, work / f"run-{c.seed}") for c in configs])
    return curves


def plot(held_out, tiny, path):
    figure = Figure(figsize=(8, 3.2), dpi=120, layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    scores = np.array(list(held_out.values()))
    left.errorbar(list(held_out), scores.mean(1), 2 * sem(scores, 1), marker="o", capsize=3)
    left.set(title="SmolLM2-135M, held-out prompts", ylabel="reward, ± 2 standard errors")
    left.set(xticks=list(held_out), ylim=(0, 1.02))
    for (name, runs), colour in zip(tiny.items(), ("grey", "tab:blue"), strict=True):
        mean, error = runs.mean(0), 2 * sem(runs)
        right.plot(mean, label=name, color=colour)
        right.fill_between(range(TINY_STEPS), mean - error, mean + error, color=colour, alpha=0.2)
    right.set_title(f"A tiny model, {SEEDS} seeds each")
    right.legend(frameon=False, loc="lower right")
    for axes in (left, right):
        axes.set_xlabel("iteration")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--draft", help="Saves distilling one.")
    parser.add_argument("--out", help="The folder of the first run.")
    parser.add_argument("--plot", type=Path, default=Path("learning.png"))
    options = parser.parse_args()
    silence_transformers()
    with tempfile.TemporaryDirectory() as work:
        tiny = tiny_curves(Path(work))
    plain, drafted = (runs.mean(1) for runs in tiny.values())
    gap, gap_error = drafted.mean() - plain.mean(), np.hypot(sem(plain), sem(drafted))
    for name, runs in tiny.items():
        print(
            f"{name}: from {runs[:, 0].mean():.2f} to {runs[:, -1].mean():.2f}, {runs.mean():.3f}"
        )
    print(f"Speculation changes the curve's mean by {gap:+.3f} ± {gap_error:.3f}.", flush=True)

    held_out = held_out_curve([f"draft.path={options.draft}"] * bool(options.draft), options.out)
    gains = held_out[max(held_out)] - held_out[0]
    print(f"Held-out reward gains {gains.mean():.2f} ± {sem(gains):.2f}.")
    plot(held_out, tiny, options.plot)
    return bool(gains.mean() < 3 * sem(gains) or abs(gap) > 3 * gap_error)


if __name__ == "__main__":
    sys.exit(main())
