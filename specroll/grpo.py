"""The reference loop behind `specroll train`: GRPO on the public `Session` API."""

import math
import random
import re
import sys
import time
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from types import NoneType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import GradientCheckpointingLayer

from specroll import (
    Batch,
    Config,
    ConfigError,
    EngineError,
    HealthError,
    Part,
    Prompt,
    RolloutError,
    Session,
)
from specroll.config.settings import with_models
from specroll.console import note, progress
from specroll.hub import local_folder
from specroll.monitor.collapse import COLLAPSED_KEY
from specroll.monitor.policy import DIVERGED_KEY, GRAD_NORM_KEY, DivergedError
from specroll.monitor.step_line import step_line
from specroll.session.engines import engine_device, policy_device
from specroll.storage.policy import write_policy
from specroll.storage.revisions import resolve_revisions
from specroll.task import Task
from specroll.trainer import fsdp

CLIP_RANGE = 0.2
MAX_GRAD_NORM = 1.0
MAX_LOGITS = 2**28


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
        self.policy = fsdp.load_policy(config, policy_device(config), torch.float32)
        if getattr(self.policy, "is_quantized", False):
            raise ConfigError(
                f"The weights of {config.model_name} are packed in a form that can be neither "
                "trained nor pushed. Set `model` to its 16-bit or block-FP8 checkpoint."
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
        self.steps_begun = self.rollouts_under_way = 0

    def next_prompts(self) -> list[Prompt]:
        """Returns the next iteration's prompts."""
        return list(islice(self._prompts, self._config.data.prompts_per_step))

    def _log_probs(self, part: Part) -> torch.Tensor:
        """Runs the policy. Going without logits takes one more product with the head."""
        rows = len(part.trajectories) * len(part.inputs["logits_to_keep"])
        if rows * self.policy.config.get_text_config().vocab_size > MAX_LOGITS:
            return part.forward(self.policy)
        return part.log_probs(self.policy(**part.inputs).logits)

    def backward(self, batch: Batch) -> None:
        """Accumulates the gradient of the GRPO loss over `batch`."""
        train, ranks = self._config.train, fsdp.sum_over_ranks(1, self.policy.device)
        parts = batch.split(train.micro_batch, max_tokens=train.max_tokens_per_gpu)
        # FSDP averages over ranks, whose tokens must count alike.
        all_tokens = fsdp.sum_over_ranks(batch.sampled_tokens, self.policy.device)
        weight = ranks * batch.sampled_tokens / all_tokens
        with progress("Training", len(parts)) as advance:
            for part in parts:
                (weight * grpo_loss(self._log_probs(part), part, batch)).backward()
                advance()

    def step(self) -> dict[str, float]:
        """Takes an optimizer step unless the gradient is not finite, and returns its metrics."""
        self.steps_begun += 1
        self._prompts_consumed += self._config.data.prompts_per_step
        grad_norm = torch.nn.utils.clip_grad_norm_(self.policy.parameters(), MAX_GRAD_NORM)
        if isinstance(grad_norm, DTensor):
            grad_norm = grad_norm.full_tensor()
        if grad_norm.isfinite():
            self._optimizer.step()
        else:
            note("Warning: the gradient is not finite, so this optimizer step is skipped.")
        self._optimizer.zero_grad()
        return {GRAD_NORM_KEY: float(grad_norm)}

    def write(self, folder: Path) -> None:
        """Saves the policy, the optimizer and the position in the prompts into a checkpoint."""
        weights = fsdp.gathered(self.policy.state_dict(keep_vars=True))
        optimizer = fsdp.gathered(self._optimizer.state_dict())
        if not fsdp.is_first_rank():
            return
        write_policy(self.policy, weights, local_folder(self._config.model_name), folder / "policy")
        state = {
            "optimizer": optimizer,
            "steps": self.steps_begun,
            "prompts": self._prompts_consumed,
        }
        with (folder / "trainer.pt").open("wb") as file:
            torch.save(state, file)

    def read(self, folder: Path) -> None:
        """Restores what `write` saved, with any number of ranks."""
        saved = fsdp.load_whole(self._config, folder / "policy", torch.float32).state_dict()
        for name, tensor in self.policy.state_dict().items():
            tensor.copy_(fsdp.sharded_like(tensor, saved[name]))
        try:
            state = torch.load(folder / "trainer.pt", "cpu", weights_only=True, mmap=True)
        except Exception as error:  # a damaged file can fail in any way
            raise ConfigError(
                f"Cannot read {folder / 'trainer.pt'} ({error!r:.200}). Move its folder away to go "
                "back to the checkpoint before."
            ) from None
        for index, parameter in enumerate(self.policy.parameters()):
            moments = state["optimizer"]["state"].get(index, {})
            # Copied, since the mapped file is deleted with its checkpoint.
            moments |= {k: fsdp.sharded_like(parameter, t.clone()) for k, t in moments.items()}
        self._optimizer.load_state_dict(state["optimizer"])
        self._optimizer.param_groups[0]["lr"] = self._config.train.learning_rate
        self.steps_begun, self._prompts_consumed = state["steps"], state["prompts"]
        order = shuffled_forever(self._all_prompts, self._config.seed)
        self._prompts = islice(order, self._prompts_consumed, None)


def _evaluate(session: Session, held_out: Mapping[str, list[Prompt]]) -> dict[str, float]:
    settings = session.config.eval.rollout
    each = (session.evaluate(prompts, name, **settings) for name, prompts in held_out.items())
    return {key: value for metrics in each for key, value in metrics.items()}


def iterate(
    session: Session, learner: Learner, held_out: Mapping[str, list[Prompt]] | None = None
) -> dict[str, float]:
    """Runs one iteration, and returns its metrics. The rollouts of later ones may begin in it."""
    config = session.config
    ahead = min(config.rollout.max_staleness, max(0, config.steps - session.step - 1))
    while learner.rollouts_under_way <= ahead:
        session.submit(learner.next_prompts())
        learner.rollouts_under_way += 1
    learner.rollouts_under_way -= 1
    batch = session.next_batch()
    if held_out and session.step % config.eval.every == 0:
        _evaluate(session, held_out)
    # A CPU engine shares the host's memory with the trainer, and needs no flag to sleep.
    shares_memory = config.engine.offload or engine_device(config) == "cpu"
    # With staleness, engines sample meanwhile, or must score the last batch for the log-prob gap.
    if shares_memory and not config.rollout.max_staleness:
        session.sleep()
    with session.capture(batch):
        learner.backward(batch)
    return session.sync(learner.step())


def _print_line(title: str, metrics: Mapping[str, float], started: float) -> None:
    if fsdp.is_first_rank():
        print(step_line(title, metrics, time.monotonic() - started), flush=True)


def train(config: Config, task: Task, out: Path | None, *, resume: bool = False) -> None:
    """Runs or resumes a whole run, in one process or under torchrun."""
    with fsdp.torchrun_group(policy_device(config)):
        _train(config, task, out, resume=resume)


def _train(config: Config, task: Task, out: Path | None, *, resume: bool) -> None:
    config = with_models(config, *resolve_revisions(config, out if resume else None))
    learner = Learner(config, task.prompts)
    with Session(
        config, policy=learner.policy, **task.functions, out=out, resume=resume, save_at_stop=False
    ) as session:
        if session.load(learner.read):
            note(f"Resumed after step {session.step}.")
            if session.step % config.eval.every and session.step < config.steps:
                _evaluate(session, task.held_out)  # a final one may have found this the best
        started, tried, metrics = time.monotonic(), session.step, {}
        try:
            while session.step < config.steps:
                metrics = iterate(session, learner, task.held_out)
                if DIVERGED_KEY in metrics:
                    raise DivergedError(
                        f"The policy has diverged, so the run stops in step {session.step}."
                    )
                if session.step % config.checkpoint.every == 0:
                    tried = session.step
                    session.save(learner.write)
                _print_line(f"step {session.step}/{config.steps}", metrics, started)
            if not math.isfinite(metrics.get(GRAD_NORM_KEY, 0)):
                raise HealthError("The last gradient was not finite: the policy may have diverged.")
            if task.held_out:
                _print_line("final", _evaluate(session, task.held_out), started)
            if COLLAPSED_KEY in metrics:
                raise HealthError(
                    "The run has ended with a collapsed reward. Use a checkpoint from before."
                )
        except DivergedError:
            tried = session.step  # this policy is not worth a checkpoint
            raise
        finally:
            # An error or Ctrl-C must not cost the steps so far, but half a step cannot be kept.
            # Saving takes all ranks, and only the session's own errors are sure to reach all.
            is_shared = isinstance(
                sys.exception(), NoneType | EngineError | HealthError | RolloutError
            )
            if tried < session.step == learner.steps_begun and (
                is_shared or not dist.is_initialized()
            ):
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
