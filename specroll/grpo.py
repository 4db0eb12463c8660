"""The reference loop behind `specroll train`: GRPO on the public `Session` API."""

import random
import re
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GradientCheckpointingLayer

from specroll import Batch, Config, ConfigError, Part, Prompt, Session
from specroll.config import with_models
from specroll.console import note, progress
from specroll.hub import load_model, local_folder
from specroll.session.engines import engine_device, policy_device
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


def _enable_gradient_checkpointing(policy: Any) -> None:
    """Has each layer recomputed in the backward pass, and leaves dropout off."""
    if not policy.supports_gradient_checkpointing:
        raise ConfigError(
            f"{type(policy).__name__} has no gradient checkpointing. Set "
            "train.gradient_checkpointing to false."
        )
    policy.gradient_checkpointing_enable({"use_reentrant": False})
    for module in policy.modules():
        # A layer checkpoints only in training mode, which `train()` would pass on to its dropout.
        if isinstance(module, GradientCheckpointingLayer):
            module.training = True


def _freeze_all_but(policy: torch.nn.Module, patterns: tuple[str, ...]) -> None:
    """Freezes every parameter whose name matches none of `patterns`."""
    # With duplicates, so that a tied output head can be chosen by either of its names.
    parameters = dict(policy.named_parameters(remove_duplicate=False))
    policy.requires_grad_(False)
    for pattern in patterns:
        names = list(filter(re.compile(pattern).search, parameters))
        if not names:
            raise ConfigError(
                f"train.only_train: {pattern!r} matches no parameter of the policy. Give regular "
                f"expressions for names such as {list(parameters)[len(parameters) // 2]}."
            )
        for name in names:
            parameters[name].requires_grad_(True)


class Learner:
    """Holds the policy, its optimizer, and its position in the prompts."""

    def __init__(self, config: Config, prompts: list[Prompt]) -> None:
        torch.manual_seed(config.seed)
        self._config, self._all_prompts = config, prompts
        # In 16 bits, an update of this size would round to nothing.
        self.policy = load_model(local_folder(config.model_name), torch.float32).to(
            policy_device(config)
        )
        if config.train.only_train:
            _freeze_all_but(self.policy, config.train.only_train)
        if config.train.gradient_checkpointing:
            _enable_gradient_checkpointing(self.policy)
        # A frozen parameter gets no state, but keeps its place for a resume that trains it.
        self._optimizer = torch.optim.AdamW(
            self.policy.parameters(), lr=config.train.learning_rate, weight_decay=0.0, fused=True
        )
        self._prompts = shuffled_forever(prompts, config.seed)
        self._prompts_consumed = 0
        self.steps_begun = 0

    def next_prompts(self) -> list[Prompt]:
        """Returns the next iteration's prompts."""
        return list(islice(self._prompts, self._config.data.prompts_per_step))

    def backward(self, batch: Batch) -> None:
        """Accumulates the gradient of the GRPO loss over `batch`."""
        parts = batch.split(self._config.train.micro_batch)
        with progress("Training", len(parts)) as advance:
            for part in parts:
                logits = self.policy(**part.inputs).logits
                grpo_loss(part.log_probs(logits), part, batch).backward()
                advance()

    def step(self) -> dict[str, float]:
        """Takes an optimizer step unless the gradient is not finite, and returns its metrics."""
        self.steps_begun += 1
        self._prompts_consumed += self._config.data.prompts_per_step
        grad_norm = torch.nn.utils.clip_grad_norm_(self.policy.parameters(), MAX_GRAD_NORM)
        if grad_norm.isfinite():
            self._optimizer.step()
        self._optimizer.zero_grad()
        return {"train/grad_norm": float(grad_norm)}

    def write(self, folder: Path) -> None:
        """Saves the policy, the optimizer and the position in the prompts into a checkpoint."""
        self.policy.save_pretrained(folder / "policy")
        tokenizer = AutoTokenizer.from_pretrained(local_folder(self._config.model_name))
        tokenizer.save_pretrained(folder / "policy")
        state = {
            "optimizer": self._optimizer.state_dict(),
            "steps": self.steps_begun,
            "prompts": self._prompts_consumed,
        }
        with (folder / "trainer.pt").open("wb") as file:
            torch.save(state, file)

    def read(self, folder: Path) -> None:
        """Restores what `write` saved."""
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
        self.steps_begun, self._prompts_consumed = state["steps"], state["prompts"]
        order = shuffled_forever(self._all_prompts, self._config.seed)
        self._prompts = islice(order, self._prompts_consumed, None)


def iterate(session: Session, learner: Learner) -> dict[str, float]:
    """Runs one iteration, and returns its metrics."""
    batch = session.rollout(learner.next_prompts())
    # A CPU engine shares the host's memory with the trainer, and needs no flag to sleep.
    if session.config.engine.offload or engine_device(session.config) == "cpu":
        session.sleep()
    with session.capture(batch):
        learner.backward(batch)
    return session.sync(learner.step())


def train(config: Config, task: Task, out: Path | None, *, resume: bool = False) -> None:
    """Runs or resumes a whole run, and prints a line for each iteration."""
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
    """Returns this part's share of the clipped loss, averaged over the batch's sampled tokens."""
    ratio = (log_probs - part.rollout_log_probs).exp()
    clipped = ratio.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE)
    gain = torch.minimum(ratio * part.advantages, clipped * part.advantages)
    return -gain.sum() / batch.sampled_tokens


def shuffled_forever(prompts: list[Prompt], seed: int) -> Iterator[Prompt]:
    """Yields the prompts epoch after epoch, each epoch in a new order."""
    order = random.Random(seed)
    while True:
        yield from order.sample(prompts, len(prompts))
