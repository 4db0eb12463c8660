"""The share of a policy's bf16 elements that each real GRPO step changes.

    python -m benchmarks.delta_share [--learning-rate 1e-6]

It trains all of the quickstart's model, with float32 weights and AdamW as slime does.
"""

import argparse
import tempfile
from pathlib import Path

import torch

from specroll import Session, grpo, load_config
from specroll.cli import QUICKSTART
from specroll.task import Task


def served(policy):
    return [parameter.detach().bfloat16().view(torch.int16) for parameter in policy.parameters()]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--learning-rate", type=float, default=1e-6)
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()
    settings = ["draft.kind=none", "train.only_train=[]", "wandb.mode=disabled"]
    config = load_config(QUICKSTART, [*settings, f"train.learning_rate={options.learning_rate:f}"])
    task = Task.load(config)
    learner = grpo.Learner(config, task.prompts)
    parts = {"policy": learner.policy, "tools": task.tools, "reward": task.reward}
    with tempfile.TemporaryDirectory() as work, Session(config, **parts, out=Path(work)) as session:
        for step in range(1, options.steps + 1):
            before = served(learner.policy)
            norm = grpo.iterate(session, learner)["train/grad_norm"]
            pairs = zip(before, served(learner.policy), strict=True)
            share = sum(int((a != b).sum()) for a, b in pairs) / sum(t.numel() for t in before)
            print(
                f"Step {step}: {share:.2%} changed, with a gradient norm of {norm:.2f}", flush=True
            )


if __name__ == "__main__":
    main()
