"""Has the target sample under the noise of each request's seed, with or without a draft.

Verification takes SGLang's greedy path, and is told that the sampled tokens are the likeliest. So
a draft token is accepted just where it is the one that an engine without a draft would emit.
"""

import logging
import os
import random
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.distributed import get_tp_group
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from sglang_bridge import hooks, versions
from sglang_bridge.hooks import Hook
from sglang_bridge.noise import Noise, keys_for, self_test, truncated
from sglang_bridge.plugin import speculation
from sglang_bridge.proposer import upload
from sglang_bridge.protocol import REPRODUCIBLE_VARIABLE

_log = logging.getLogger(__name__)
_VERIFIED_ALIKE = ("EAGLE", "EAGLE3", "STANDALONE", "NGRAM")
"""The algorithms whose tokens `eagle_sample` accepts."""
_SEED = "specroll_seed"

is_on = False
_seeds = random.Random()
_requests: Sequence[Any] = ()
"""Those of the batch that is running."""


@dataclass(frozen=True)
class Verification:
    """A verify step in which some request samples."""

    output: Any
    sampling: Any
    keys: Tensor
    """[requests, nodes]: the noise's key for the token that follows each node."""


_verification: Verification | None = None
_sampled: Tensor | None = None


def _is_wanted(scheduler: Any) -> bool:
    flags, draft = scheduler.server_args, speculation.info()
    if draft and draft.algorithm.startswith("EAGLE") and draft.topk > 1:
        return True
    is_deterministic = flags.enable_deterministic_inference or flags.rl_on_policy_target
    return bool(is_deterministic) and not (draft and draft.rule == "rejection")


def _obstacle(scheduler: Any) -> str | None:
    """Returns why this engine cannot sample so, if it cannot."""
    draft = speculation.info()
    if missing := hooks.unapplied(SPARABLE_HOOKS):
        return f"SGLang has no {missing[0]}"
    if draft and draft.algorithm not in _VERIFIED_ALIKE:
        return f"{draft.algorithm} verifies its tokens in a way of its own"
    if draft and draft.rule == "rejection":
        return "--speculative-use-rejection-sampling chooses another rule"
    if (
        versions.installed().has_megakernel
        and envs.SGLANG_ENABLE_NV_MEGA_RUNTIME_OPTIMIZATION.get()
    ):
        return "SGLANG_ENABLE_NV_MEGA_RUNTIME_OPTIMIZATION fuses sampling into other kernels"
    try:
        self_test(torch.device(scheduler.tp_worker.model_runner.device))
    except Exception as error:
        _log.exception("specroll's noise failed its self-test")
        return f"its self-test failed with {error!r}"
    return None


def set_up(scheduler: Any) -> None:
    """Decides whether the engine samples so. One that was told to and cannot does not start."""
    global is_on
    _seeds.seed(f"{scheduler.tp_worker.random_seed} {get_parallel().attn_dp_rank}")
    is_demanded = os.environ.get(REPRODUCIBLE_VARIABLE) == "1"
    if not (is_demanded or _is_wanted(scheduler)):
        return
    obstacle = next(filter(None, get_tp_group().all_gather_object(_obstacle(scheduler))), None)
    if obstacle and is_demanded:
        raise ValueError(f"This engine cannot be reproducible, because {obstacle}.")
    if obstacle:
        _log.warning(
            "specroll leaves sampling to SGLang, where it depends on the draft: %s", obstacle
        )
    is_on = not obstacle


def new_seed() -> int:
    """Returns a random seed, on which the ranks that share a request agree."""
    return _seeds.getrandbits(63)


def seed_of(request: Any) -> int:
    """Returns a request's seed as an int64. One that brings none keeps a random one."""
    if not hasattr(request, _SEED):
        own = request.sampling_params.sampling_seed
        seed = (own + 2**63) % 2**64 - 2**63 if isinstance(own, int) else new_seed()
        setattr(request, _SEED, seed)
    return int(getattr(request, _SEED))


def _keys(positions: Tensor) -> Tensor:
    """Returns the keys of the tokens that follow `positions`, which has a row for each request."""
    seeds = upload([seed_of(request) for request in _requests], torch.long, positions.device)
    return keys_for(seeds[:, None], positions.view(len(seeds), -1) + 1)


def _truncated(probs: Tensor, sampling: Any, nodes: int, requests: Sequence[Any]) -> Tensor:
    limits = torch.stack([sampling.top_ks, sampling.top_ps, sampling.min_ps], 1)
    widest = max(request.sampling_params.top_k for request in requests)
    return truncated(probs, limits.repeat_interleave(nodes, 0), widest)


def _note_requests(original: Hook, scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    global _requests
    if is_on:
        _requests = list(batch.reqs)  # SGLang may sample after this call, but before the next
    return original(scheduler, batch, *args, **kwargs)


def _sample_probs(
    original: Hook, sampler: Any, probs: Tensor, sampling: Any, positions: Tensor, is_plain: bool
) -> Any:
    """Truncates here, and leaves SGLang a plain draw, whose support it may report."""
    global _sampled
    if not (is_on and _requests):
        return original(sampler, probs, sampling, positions, is_plain)
    if not is_plain:
        probs = _truncated(probs, sampling, 1, _requests)
    _sampled = Noise(_keys(positions[: len(probs)])[:, 0], sampling.top_ks == 1).pick(probs)
    try:
        return original(sampler, probs, sampling, positions, True)
    finally:
        _sampled = None


def _plain_draw(original: Hook, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs) if _sampled is None else _sampled.int()


def _sample_log_probs(
    original: Hook, sampler: Any, log_probs: Tensor, sampling: Any, positions: Tensor
) -> Any:
    """Samples under `--rl-on-policy-target`."""
    if not (is_on and _requests):
        return original(sampler, log_probs, sampling, positions)
    noise = Noise(_keys(positions[: len(log_probs)])[:, 0], sampling.top_ks == 1)
    return noise.pick(log_probs.float().exp()).int()


def _verify(original: Hook, step: Any, batch: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
    global _verification
    # SGLang turns temperature 0 into top-k 1.
    if not (is_on and any(request.sampling_params.top_k > 1 for request in _requests)):
        return original(step, batch, output, *args, **kwargs)
    sampling = batch.sampling_info
    _verification = Verification(output, sampling, _keys(step.positions))
    is_hooked = versions.installed().takes_proposals
    try:
        # The flag is put back, since log-probs would lose their temperature under it.
        with nullcontext() if is_hooked else patch.object(sampling, "is_all_greedy", True):
            return original(step, batch, output, *args, **kwargs)
    finally:
        _verification = None


def take_keys() -> Tensor | None:
    """Returns the keys of the step that is being verified, and leaves its draws to the caller."""
    global _verification
    step, _verification = _verification, None
    return step.keys if step else None


def _uses_greedy(original: Hook, **kwargs: Any) -> bool:
    return is_on or bool(original(**kwargs))


def _draw_every_node(step: Verification) -> Tensor:
    # By now SGLang has written the grammar mask and the penalties into these logits.
    sampling, logits = step.sampling, step.output.next_token_logits
    nodes = step.keys.shape[1]
    probs = (logits / sampling.temperatures.repeat_interleave(nodes, 0)).softmax(-1)
    sampled = [r for r in _requests if r.sampling_params.top_k > 1]
    limits = (request.sampling_params for request in sampled)
    if any(own.top_k < probs.shape[1] or own.top_p < 1 or own.min_p > 0 for own in limits):
        probs = _truncated(probs, sampling, nodes, sampled)
    is_greedy = (sampling.top_ks == 1).repeat_interleave(nodes)
    return Noise(step.keys.flatten(), is_greedy).pick(probs).view(-1, nodes)


def _verify_against_draws(original: Hook, **kwargs: Any) -> Any:
    if _verification:
        kwargs["target_predict"] = drawn = _draw_every_node(_verification)
        get_parallel().attn_tp_group.broadcast(drawn, src=0)  # ranks that drew apart would deadlock
    return original(**kwargs)


def _without_graph(original: Hook, *args: Any, **kwargs: Any) -> Any:
    # A replayed graph would skip the draws. Without a key, SGLang verifies eagerly.
    return None if is_on else original(*args, **kwargs)


SPARABLE_HOOKS: dict[str, Hook] = {
    "managers.scheduler.Scheduler.run_batch": _note_requests,
    "layers.sampler.Sampler._sample_from_probs": _sample_probs,
    "layers.sampler.Sampler._sample_from_logprobs": _sample_log_probs,
    "layers.sampler.sampling_from_probs_torch": _plain_draw,
    "speculative.eagle_utils.eagle_sample": _verify,
    "speculative.eagle_utils.verify_tree_greedy_func": _verify_against_draws,
}
"""An engine that need not be reproducible runs without these."""
if versions.installed().takes_proposals:
    SPARABLE_HOOKS["speculative.eagle_utils._verify_uses_greedy"] = _uses_greedy
if versions.installed().has_post_verify_graphs:
    SPARABLE_HOOKS["speculative.eagle_post_verify_graphs.EaglePostVerifyGraphs._key"] = (
        _without_graph
    )
