"""Accept length on a real engine when the traffic moves from word problems to Python.

    python -m benchmarks.domain_shift [--plot docs/domain-shift.png]

A draft is distilled on word problems until its held-out accept length stops rising. Three copies
then serve the same prompts in turn, on one engine: frozen, trained online, and trained online with
re-mapping. The policy is fixed, so the two that learn share all of an iteration's episodes. Exits
with 1 unless the last ends at least 30% above the frozen one.
"""

import argparse
import asyncio
import itertools
import random
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import fmean

import torch
from matplotlib.figure import Figure

from draft import OnlineDraft, OnlineSettings
from draft.capture.hf import HuggingFaceTarget
from draft.drafting import Drafting, LossConfig
from draft.eagle3.config import DraftConfig
from draft.training.trainer import DraftTrainer
from rollout import Prompt, RolloutManager, RolloutSettings, read_prompts
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.launch.process import EngineProcess
from sglang_bridge.launch.spec import EngineSpec, default_device
from specroll.cli import QUICKSTART
from specroll.hub import load_model, local_folder
from specroll.trainer.distill import DistillSample, read_features, untrained_for
from specroll.trainer.packing import HuggingFacePacker
from weight_sync import WeightSync

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
VOCAB_SIZE, LOSS_CONFIG = 1024, LossConfig(Drafting(3), 1.0)
BEFORE, AFTER, PROMPTS, RESPONSE_TOKENS = 2, 8, 24, 48
# A fixed count in place of a time budget, so that the result doesn't depend on the hardware.
ONLINE = {"time_share": 1e9, "max_updates": 40, "learning_rate": 5e-4, "good_acceptance": 1}
ACTIONS = [
    "sorts",
    "reverses",
    "counts",
    "removes duplicates from",
    "finds the longest of",
    "merges",
]
ACTIONS += ["shuffles", "finds the most common of", "groups", "filters empty items from"]
THINGS = ["a list of names", "a list of numbers", "the words in a string", "the lines of a file"]
THINGS += ["the keys of a dictionary", "a list of tuples", "the rows of a matrix", "a set of tags"]
FORMS = [
    "Write a Python function that {} {}.",
    "Show Python code that {} {}.",
    "I need a Python function that {} {}.",
]


def traffic():
    """No prompt is used twice."""
    problems = read_prompts(QUICKSTART.parent / "prompts.jsonl")
    coding = [
        Prompt(form.format(*task)) for form in FORMS for task in itertools.product(ACTIONS, THINGS)
    ]
    random.Random(0).shuffle(coding)
    return iter(problems), iter(coding)


class Bench:
    def __init__(self):
        self.folder = local_folder(MODEL)
        policy = load_model(self.folder, torch.float32).to(default_device())
        self.target = HuggingFaceTarget(policy)
        self._packer = HuggingFacePacker(policy, share_prefixes=True)
        self.shape = DraftConfig.for_target(policy.config.to_dict(), VOCAB_SIZE)
        settings = RolloutSettings(samples_per_prompt=1, max_response_tokens=RESPONSE_TOKENS)
        self._manager = RolloutManager(self.folder, settings)

    def sample(self, url, prompts):
        played = [episode for (episode,) in asyncio.run(self._manager.rollout([url], prompts))]
        return list(map(DistillSample.of, played)), AcceptCounts.total(
            e.counts for e in played
        ).accept_length

    def features(self, episodes):
        layers = self.target.layers_for(self.shape)
        parts = (episodes[start : start + 12] for start in range(0, len(episodes), 12))
        found = (read_features(self.target, self._packer, layers, part) for part in parts)
        return [item for part in found for item in part if len(item.anchors)]

    def distil_to_plateau(self, episodes):
        """Halves the learning rate at each round that gains nothing, and stops at the third."""
        features = self.features(episodes)
        held_out, pool = features[:24], features[24:]
        best = untrained_for(episodes[24:], self.shape, self.target.head, seed=0)
        trainer, rate, record, misses = DraftTrainer(best, self.target, LOSS_CONFIG), 1e-3, 0.0, 0
        while misses < 3:
            for _ in range(50):
                trainer.update(trainer.choose(pool), rate)
            reached = trainer.score(held_out).accept_length
            print(f"distilling: held-out accept length {reached:.3f}", file=sys.stderr)
            if reached < 1.01 * record:
                rate, misses = rate / 2, misses + 1
            if reached > record:
                best, record = trainer.snapshot(1), reached
        return best, pool


def run(bench, url):
    problems, coding = traffic()
    episodes, _ = bench.sample(url, list(itertools.islice(problems, 192)))
    frozen, pool = bench.distil_to_plateau(episodes)
    learners = {
        name: OnlineDraft(frozen, bench.target, OnlineSettings(**ONLINE, min_coverage=coverage))
        for name, coverage in (("online", 0), ("online with re-mapping", 0.98))
    }
    for learner in learners.values():
        learner.remember(pool)
    weights, curves = WeightSync([url]), {name: [] for name in ("frozen", *learners)}
    for iteration in range(BEFORE + AFTER):
        prompts = list(itertools.islice(problems if iteration < BEFORE else coding, PROMPTS))
        played = []
        for name, curve in curves.items():
            asyncio.run(weights.sync(draft=learners[name].current if name in learners else frozen))
            episodes, accept_length = bench.sample(url, prompts)
            played.append(episodes)
            curve.append(accept_length)
        print(
            iteration,
            *(f"{name}: {curve[-1]:.2f}" for name, curve in curves.items()),
            sep=" | ",
            flush=True,
        )
        if iteration < BEFORE + AFTER - 1:
            # Prompt by prompt, so that the held-out episodes have prompts of their own.
            features = bench.features([e for same in zip(*played, strict=True) for e in same])
            for learner in learners.values():
                learner.observe(features)
                learner.update()
    return curves


def plot(curves, path):
    figure = Figure(figsize=(7, 3.6), dpi=120, layout="constrained")
    axes = figure.add_subplot(xlabel="iteration", ylabel="accept length, out of 4")
    for (name, curve), colour in zip(
        curves.items(), ("grey", "tab:orange", "tab:blue"), strict=True
    ):
        axes.plot(curve, marker="o", label=name, color=colour)
    axes.axvline(BEFORE - 0.5, color="black", linewidth=0.8, linestyle=":")
    for text, side in (("word problems  ", "right"), ("  Python", "left")):
        axes.text(BEFORE - 0.5, 0.03, text, ha=side, transform=axes.get_xaxis_transform())
    axes.set(ylim=(0.9, None), xlim=(-0.6, None), xticks=range(BEFORE + AFTER))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--plot", type=Path, default=Path("domain-shift.png"))
    options, bench = parser.parse_args(), Bench()
    with tempfile.TemporaryDirectory() as work:
        untrained_for([], bench.shape, bench.target.head, seed=0).save(Path(work, "draft"))
        spec = EngineSpec(bench.folder, Path(work, "draft"), default_device(), seed=0)
        with closing(EngineProcess(spec, Path(work, "engine.log"))) as engine:
            curves = run(bench, engine.wait_until_ready())
    plot(curves, options.plot)
    frozen, online, remapped = (fmean(curve[-2:]) for curve in curves.values())
    print(f"The last two iterations: {frozen:.2f}, {online:.2f} and {remapped:.2f}.")
    print(f"With re-mapping it ends {remapped / frozen - 1:.0%} above the frozen draft.")
    return remapped < 1.3 * frozen


if __name__ == "__main__":
    sys.exit(main())
