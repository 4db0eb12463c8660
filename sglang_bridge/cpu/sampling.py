"""Exact sampling for CPU verification, which stock SGLang does by argmax at any temperature.

Every node draws from the target's distribution, and a draft is accepted where it equals the draw.
Each emitted token is therefore a draw from the target, whatever the draft proposed.
"""

from contextvars import ContextVar
from typing import Any

import torch
from sglang.srt.layers.sampler import top_k_top_p_min_p_sampling_from_probs_torch
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from sglang_bridge.hooks import Hook

_step: ContextVar[tuple[Any, Any]] = ContextVar("verify_step")


def _draw(logits: Tensor, sampling: Any) -> Tensor:
    nodes = len(logits) // len(sampling.temperatures)
    probs = (logits / sampling.temperatures.repeat_interleave(nodes, 0)).softmax(-1)
    limits = top_ks, top_ps, min_ps = sampling.top_ks, sampling.top_ps, sampling.min_ps
    if ((top_ks < probs.shape[1]) | (top_ps < 1) | (min_ps > 0)).any():
        per_node = (limit.repeat_interleave(nodes) for limit in limits)
        # By position, as the names vary by version: with min-p, no seeds and no positions.
        drawn: Tensor = top_k_top_p_min_p_sampling_from_probs_torch(
            probs, *per_node, True, None, None
        )
    else:
        # One random number per row, where `multinomial` makes one per token of the vocabulary.
        totals = probs.cumsum(-1, dtype=torch.float64)
        points = torch.rand_like(totals[:, -1:]) * totals[:, -1:]
        drawn = torch.searchsorted(totals, points, right=True).clamp(max=probs.shape[1] - 1)
    drawn = drawn.view(-1, nodes).long()
    get_parallel().attn_tp_group.broadcast(drawn, src=0)  # ranks that drew apart would deadlock
    return drawn


def _remember_step(
    original: Hook, verify_input: Any, batch: Any, output: Any, *args: Any, **kwargs: Any
) -> Any:
    token = _step.set((batch.sampling_info, output))
    try:
        return original(verify_input, batch, output, *args, **kwargs)
    finally:
        _step.reset(token)


def _verify_against_draws(original: Hook, **kwargs: Any) -> Any:
    # By now SGLang has written the grammar mask and the penalties into these logits.
    sampling, output = _step.get()
    if (sampling.top_ks > 1).any():  # SGLang turns temperature 0 into top-k 1
        kwargs["target_predict"] = _draw(output.next_token_logits, sampling)
    return original(**kwargs)


HOOKS: dict[str, Hook] = {
    "speculative.eagle_utils.eagle_sample": _remember_step,
    "speculative.eagle_utils.verify_tree_greedy_func": _verify_against_draws,
}
