"""The reference loop behind `specroll train`: GRPO on the public `Session` API."""

import random
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from specroll import Batch, Config, Part, Prompt, Session
from specroll.console import note, progress
from specroll.engines import engine_device
from specroll.hub import load_model, local_folder
from specroll.task import Task

CLIP_RANGE = 0.2
MAX_GRAD_NORM = 1.0
SUMMARY = {
    "rollout/reward": "reward {:.2f}",
    "spec/accept_length": "accept {:.2f}",
    "tools/valid_call_rate": "valid calls {:.0%}",
    "train/logprob_gap": "logprob gap {:.0e}",
    "sync/verified_engines": "verified engines {:d}",
    "rollout/tokens_per_s": "{:.0f} tokens/s",
}


def train(config: Config, task: Task, out: Path | None) -> None:
    torch.manual_seed(config.seed)
    model = local_folder(config.model)
    # In 16 bits, an update of this size would round to nothing.
    policy = load_model(model, torch.float32).to(engine_device(config))
    optimizer = torch.optim.AdamW(
        policy.parameters(), lr=config.train.learning_rate, weight_decay=0.0, fused=True
    )
    prompts = shuffled_forever(task.prompts, config.seed)

    with Session(config, policy=policy, tools=task.tools, reward=task.reward, out=out) as session:
        started, trained = time.monotonic(), False
        try:
            for step in range(1, config.steps + 1):
                batch = session.rollout(islice(prompts, config.data.prompts_per_step))
                parts = batch.split(config.train.micro_batch)
                with session.capture(batch), progress("Training", len(parts)) as advance:
                    for part in parts:
                        logits = policy(**part.inputs).logits
                        grpo_loss(part.log_probs(logits), part, batch).backward()
                        advance()
                grad_norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), MAX_GRAD_NORM)
                if grad_norm.isfinite():
                    optimizer.step()
                    trained = True
                optimizer.zero_grad()
                metrics = session.sync({"train/grad_norm": float(grad_norm)})

                shown = [form.format(metrics[k]) for k, form in SUMMARY.items() if k in metrics]
                elapsed = f"{time.monotonic() - started:.0f} s"
                print(f"step {step}/{config.steps}", *shown, elapsed, sep=" | ", flush=True)
        finally:
            if trained:  # an error or Ctrl-C must not cost the steps so far
                checkpoint = session.out / "checkpoints" / "policy"
                policy.save_pretrained(checkpoint)
                AutoTokenizer.from_pretrained(model).save_pretrained(checkpoint)
    note(f"Done. Metrics, trajectories, policy and draft are in {session.out}.")


def grpo_loss(log_probs: torch.Tensor, part: Part, batch: Batch) -> Any:
    """This part's share of the clipped objective, averaged over the batch's sampled tokens."""
    ratio = (log_probs - part.rollout_log_probs).exp()
    clipped = ratio.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE)
    gain = torch.minimum(ratio * part.advantages, clipped * part.advantages)
    return -gain.sum() / batch.sampled_tokens


def shuffled_forever(prompts: list[Prompt], seed: int) -> Iterator[Prompt]:
    order = random.Random(seed)
    while True:
        yield from order.sample(prompts, len(prompts))
