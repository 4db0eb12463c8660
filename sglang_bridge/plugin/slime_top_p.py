"""Batches the functions with which slime's patch of SGLang reports top-p's supports.

They wait for the GPU two or three times for each row, and a draft multiplies the rows. These choose
the same tokens, by the patch's own helpers, and wait a few times for each step.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from sglang_bridge import versions
from sglang_bridge.hooks import Hook

Supports = list[Tensor | None]


def _supports(
    original: Hook,
    probs: Tensor,
    top_ks: Tensor,
    top_ps: Tensor,
    min_ps: Tensor,
    need_top_p_sampling: bool,
    need_min_p_sampling: bool,
    request_mask: Tensor,
) -> Supports | None:
    """Returns the ids that each requested row keeps, on the host. Other rows are not sorted."""
    patch, needs = sys.modules[original.__module__], (need_top_p_sampling, need_min_p_sampling)
    rows = patch._top_p_filter_rows(top_ks, top_ps, min_ps, *needs, request_mask).nonzero()[:, 0]
    if not len(rows):
        return None
    wanted = (tensor[rows] for tensor in (probs, top_ks, top_ps, min_ps))
    is_kept, ids = patch._top_p_keep_mask_sorted(*wanted, *needs)
    numbers, sizes = torch.stack([rows, is_kept.sum(-1)]).tolist()
    by_row = dict(zip(numbers, ids[is_kept].int().cpu().split(sizes), strict=True))
    return [by_row.get(row) for row in range(len(probs))]


def _attach_log_probs(
    original: Hook,
    logits_output: Any,
    logprobs: Tensor,
    sampled_ids: Tensor,
    request_mask: Tensor | None,
) -> None:
    """Adds the sampled token to each requested support, and reports the supports' log-probs."""
    rows = [] if request_mask is None else request_mask.nonzero()[:, 0].tolist()
    if not rows:
        return
    supports = logits_output.next_token_top_p_token_ids
    if supports is None or any(supports[row] is None for row in rows):
        original(logits_output, logprobs, sampled_ids, request_mask)  # which raises
        return
    sampled = sampled_ids.int().cpu()
    for row in rows:
        ids = supports[row].cpu()
        supports[row] = ids if sampled[row] in ids else torch.cat([ids, sampled[row : row + 1]])
    sizes = [len(supports[row]) for row in rows]
    at_rows = torch.tensor(rows).repeat_interleave(torch.tensor(sizes))
    values = logprobs[at_rows, torch.cat([supports[row] for row in rows]).long()].cpu()
    by_row = dict(zip(rows, values.split(sizes), strict=True))
    logits_output.next_token_top_p_log_probs = [by_row.get(row) for row in range(len(supports))]


HOOKS: dict[str, Hook] = {}
if versions.installed().replays_top_p_in_logprob:
    HOOKS["layers.utils.logprob.get_top_p_token_ids_from_probs"] = _supports
if versions.installed().has_top_p_module:
    HOOKS["layers.utils.top_p.get_top_p_token_ids_from_probs"] = _supports
if versions.installed().returns_top_p_log_probs:
    HOOKS["layers.utils.top_p.attach_top_p_log_probs"] = _attach_log_probs
