"""The reference loop behind `specroll train`: GRPO on the public `Session` API."""

import random
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from specroll import Batch, Config, ConfigError, Part, Prompt, Session
from specroll.config import with_models
from specroll.console import note, progress
from specroll.hub import load_model, local_folder
from specroll.session.engines import policy_device
from specroll.storage.revisions import resolve_revisions
from specroll.task import Task

CLIP_RANGE = 0.2
MAX_GRAD_NORM = 1.0
SUMMARY = {
    "rollout/reward": "reward {:.2f}",
    "spec/accept_length": "accept {:.2f}",
    "spec/estimated_speedup": "speed-up {:.2f}",
    "tools/valid_call_rate": "valid calls {:.0%}",
    "train/logprob_gap": "logprob gap {:.0e}",
    "sync/verified_engines": "verified engines {:d}",
    "rollout/tokens_per_s": "{:.0f} tokens/s",
}


class Learner:
    """The policy, its optimizer, and its place in the prompts."""

    def __init__(self, config: Config, prompts: list[Prompt]) -> None:
        torch.manual_seed(config.seed)
        self._config, self._all_prompts = config, prompts
        # In 16 bits, an update of this size would round to nothing.
        self.policy = load_model(local_folder(config.model_name), torch.float32).to(
            policy_device(config)
        )
        self._optimizer = torch.optim.AdamW(
            self.policy.parameters(), lr=config.train.learning_rate, weight_decay=0.0, fused=True
        )
        self._prompts = shuffled_forever(prompts, config.seed)
        self._prompts_learnt = 0
        self.steps_begun = 0

    def next_prompts(self) -> list[Prompt]:
        return list(islice(self._prompts, self._config.data.prompts_per_step))

    def backward(self, batch: Batch) -> None:
        parts = batch.split(self._config.train.micro_batch)
        with progress("Training", len(parts)) as advance:
            for part in parts:
                logits = self.policy(**part.inputs).logits
                grpo_loss(part.log_probs(logits), part, batch).backward()
                advance()

    def step(self) -> dict[str, float]:
        self.steps_begun += 1
        self._prompts_learnt += self._config.data.prompts_per_step
        grad_norm = torch.nn.utils.clip_grad_norm_(self.policy.parameters(), MAX_GRAD_NORM)
        if grad_norm.isfinite():
            self._optimizer.step()
        self._optimizer.zero_grad()
        return {"train/grad_norm": float(grad_norm)}

    def write(self, folder: Path) -> None:
        self.policy.save_pretrained(folder / "policy")
        tokenizer = AutoTokenizer.from_pretrained(local_folder(self._config.model_name))
        tokenizer.save_pretrained(folder / "policy")
        state = {
            "optimizer": self._optimizer.state_dict(),
            "steps": self.steps_begun,
            "prompts": self._prompts_learnt,
        }
        with (folder / "trainer.pt").open("wb") as file:
            torch.save(state, file)

    def read(self, folder: Path) -> None:
        self.policy.load_state_dict(load_model(folder / "policy", torch.float32).state_dict())
        try:
            state = torch.load(folder / "trainer.pt", "cpu", weights_only=True)
        except Exception as error:  # a damaged file can fail in any way
            raise ConfigError(
                f"Cannot read {folder / 'trainer.pt'} ({error!r:.200}). Move its folder away to go "
                "back to the checkpoint before."
            ) from None
        self._optimizer.load_state_dict(state["optimizer"])
        self._optimizer.param_groups[0]["lr"] = self._config.train.learning_rate
        self.steps_begun, self._prompts_learnt = state["steps"], state["prompts"]
        order = shuffled_forever(self._all_prompts, self._config.seed)
        self._prompts = islice(order, self._prompts_learnt, None)


def iterate(session: Session, learner: Learner) -> dict[str, float]:
    batch = session.rollout(learner.next_prompts())
    if session.config.engine.offload:
        session.sleep()
    with session.capture(batch):
        learner.backward(batch)
    return session.sync(learner.step())


def train(config: Config, task: Task, out: Path | None, *, resume: bool = False) -> None:
    config = with_models(config, *resolve_revisions(config, out if resume else None))
    learner = Learner(config, task.prompts)
    with Session(
        config, policy=learner.policy, tools=task.tools, reward=task.reward, out=out, resume=resume
    ) as session:
        if session.load(learner.read):
            note(f"Resumed after step {session.step}.")
        started, tried = time.monotonic(), session.step
        try:
            while session.step < config.steps:
                metrics = iterate(session, learner)
                if session.step % config.checkpoint.every == 0:
                    tried = session.step
                    session.save(learner.write)
                shown = [form.format(metrics[k]) for k, form in SUMMARY.items() if k in metrics]
                elapsed = f"{time.monotonic() - started:.0f} s"
                print(f"step {session.step}/{config.steps}", *shown, elapsed, sep=" | ", flush=True)
        finally:
            # An error or Ctrl-C must not cost the steps so far, but half a step cannot be kept.
            if tried < session.step == learner.steps_begun:
                session.save(learner.write)
    policy = session.out / "checkpoints" / f"{session.step:06d}" / "policy"
    note(f"Done. The run is in {session.out}, and its policy in {policy}.")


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
