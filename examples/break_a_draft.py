"""Zeroes the draft of a live engine, and shows the run catching and repairing it.

    specroll serve --model MODEL --draft DRAFT --port 30000
    python examples/break_a_draft.py http://127.0.0.1:30000 --model MODEL --draft DRAFT

`make demo` leaves a pair to use: runs/<time>/checkpoints/policy and runs/<time>/draft.
"""

import argparse
import asyncio
from dataclasses import replace

from transformers import AutoModelForCausalLM

from draft import Draft
from rollout import RolloutManager
from specroll import Config, Prompt, Session
from weight_sync import WeightSync

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("url")
parser.add_argument("--model", required=True)
parser.add_argument("--draft", required=True, help="A folder.")
parser.add_argument("--prompt", default="What is 45 - 18?", help="From the draft's domain.")
args = parser.parse_args()

config = Config(
    model=args.model,
    draft={"path": args.draft},
    rollout={"samples_per_prompt": 4, "max_response_tokens": 32},
)
policy = AutoModelForCausalLM.from_pretrained(args.model)

with Session(config, policy=policy, reward=lambda episode: 0.0, engines=[args.url]) as session:

    def zero_the_draft():
        """Behind the session's back, as an offload without a backup would."""
        draft = Draft.load(args.draft)
        zeros = {name: tensor * 0 for name, tensor in draft.weights.items()}
        asyncio.run(WeightSync([args.url]).sync(draft=replace(draft, weights=zeros)))

    def accept_length_now():
        manager = RolloutManager(args.model, config.rollout)
        ((episode, *_),) = asyncio.run(manager.rollout([args.url], [Prompt(args.prompt)]))
        return episode.counts.accept_length

    for step in range(4):
        session.rollout([args.prompt])
        if step == 2:
            zero_the_draft()
            print(f"broken {accept_length_now():.2f}", end=" | ")
        row = session.sync()
        print(
            f"step {step}: live {row['spec/accept_length']:.2f}",
            f"probe {row['spec/probe_accept_length']:.2f}",
            f"expected {row['spec/expected_accept_length']:.2f}",
            f"repairs {row['health/repairs']}",
            sep=" | ",
        )
print(f"See {session.out / 'report.html'}")
