"""Exact sampling for CPU verification, which stock SGLang does by argmax at any temperature.

Every node of the draft chooses the token that follows it, and the greedy check then accepts a draft
token where it equals that choice. Each choice has the target's distribution, so each emitted token
does too, whatever the draft proposed.
"""

from contextvars import ContextVar
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from sglang_bridge.hooks import Hook

_step: ContextVar[tuple[Any, Any, Any]] = ContextVar("verify_step")


def _target_probs(logits: Tensor, sampling: Any) -> Tensor:
    """Returns each request's sampling distribution. Both are [requests, nodes, vocabulary]."""
    probs: Tensor = (logits / sampling.temperatures[:, None]).softmax(-1)
    limits = (sampling.top_ks, sampling.top_ps, sampling.min_ps)
    top_k, top_p, min_p = (limit[:, None, None] for limit in limits)
    if not ((top_k < probs.shape[-1]) | (top_p < 1) | (min_p > 0)).any():
        return probs
    ranked, tokens = probs.sort(descending=True)
    is_kept = (
        (torch.arange(probs.shape[-1]) < top_k)
        & (ranked.cumsum(-1) - ranked <= top_p)
        & (ranked >= min_p * ranked[..., :1])
    )
    probs.scatter_(-1, tokens, ranked * is_kept)
    return probs / probs.sum(-1, keepdim=True)


def _draw(weights: Tensor) -> Tensor:
    # One random number per row, where `multinomial` makes one per token of the vocabulary.
    totals = weights.cumsum(-1, dtype=torch.float64)
    points = torch.rand_like(totals[..., -1:]) * totals[..., -1:]
    return torch.searchsorted(totals, points, right=True).clamp(max=weights.shape[-1] - 1)[..., 0]


def _residual(target: Tensor, draft: Tensor) -> Tensor:
    """Returns the weights from which a token is drawn in place of a rejected one."""
    excess = (target - draft).clamp(min=0)
    return excess.where(excess.sum(-1, keepdim=True) > 0, target)  # rounding may leave nothing


def _draw_by_rejection(target: Tensor, draft: Tensor, proposed: Tensor) -> Tensor:
    """Keeps each `proposed` token with probability target / draft, and otherwise replaces it."""
    p, q = (probs.gather(-1, proposed[..., None])[..., 0] for probs in (target[:, :-1], draft))
    chosen = proposed.where(torch.rand_like(p) * q < p, _draw(_residual(target[:, :-1], draft)))
    return torch.cat([chosen, _draw(target[:, -1:])], 1)


def _remember_step(
    original: Hook, verify_input: Any, batch: Any, output: Any, *args: Any, **kwargs: Any
) -> Any:
    token = _step.set((verify_input, batch.sampling_info, output))
    try:
        return original(verify_input, batch, output, *args, **kwargs)
    finally:
        _step.reset(token)


def _verify_against_draws(original: Hook, *, candidates: Tensor, **kwargs: Any) -> Any:
    verify_input, sampling, output = _step.get()
    if (sampling.top_ks > 1).any():  # SGLang turns temperature 0 into top-k 1
        # By now SGLang has written the grammar mask and the penalties into these logits.
        target = _target_probs(output.next_token_logits.unflatten(0, candidates.shape), sampling)
        if (draft := verify_input.draft_probs) is None:
            drawn = _draw(target)
        else:
            drawn = _draw_by_rejection(target, draft, candidates[:, 1:].long())
        get_parallel().attn_tp_group.broadcast(drawn, src=0)  # ranks that drew apart would deadlock
        kwargs["target_predict"] = drawn
    return original(candidates=candidates, **kwargs)


HOOKS: dict[str, Hook] = {
    "speculative.eagle_utils.eagle_sample": _remember_step,
    "speculative.eagle_utils.verify_tree_greedy_func": _verify_against_draws,
}
