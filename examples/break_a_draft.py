"""Zeroes the draft of a live engine in mid-rollout, and shows the run catching and repairing it.

With the draft that `make demo` leaves:

    MODEL=HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac
    specroll serve --model $MODEL --draft runs/TIME/draft --port 30000
    python examples/break_a_draft.py http://127.0.0.1:30000 runs/TIME/draft
"""

import argparse
import asyncio
from dataclasses import replace

from transformers import AutoModelForCausalLM

from draft import Draft
from specroll import Session, load_config
from specroll.cli import QUICKSTART
from specroll.task import Task
from weight_sync import WeightSync

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("url")
parser.add_argument("draft")
parser.add_argument("--config", default=QUICKSTART)
args = parser.parse_args()

full_probe = ["monitor.probe_every=1", "monitor.probe_context=2048", "monitor.probe_tokens=32"]
config = load_config(
    args.config, [f"draft.path={args.draft}", "rollout.episodes_per_engine=1", *full_probe]
)
task, policy = (
    Task.load(config),
    AutoModelForCausalLM.from_pretrained(config.model, revision=config.revision, dtype="float32"),
)
draft = Draft.load(args.draft)
zeroed = replace(draft, weights={name: tensor * 0 for name, tensor in draft.weights.items()})
sabotage = []


def reward(episode):
    while sabotage:  # behind the session's back, once the rollout is under way
        asyncio.run(WeightSync([args.url]).sync(draft=sabotage.pop()))
    return task.reward(episode)


with Session(config, policy=policy, tools=task.tools, reward=reward, engines=[args.url]) as session:
    for step in range(6):
        sabotage += [zeroed] if step == 3 else []
        session.rollout([task.prompts[step]])
        row = session.sync()
        print(
            f"step {step}: live {row['spec/accept_length']:.2f}",
            f"probe {row['spec/probe_accept_length']:.2f}",
            f"expected {row['spec/expected_accept_length']:.2f}",
            f"repairs {row['health/repairs']}",
            sep=" | ",
        )
print(f"See {session.out / 'report.html'}")
