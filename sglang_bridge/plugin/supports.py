"""Makes `return_sampling_mask` work under EAGLE, so that top-p and top-k have exact log-probs.

The logits of such a request are cut to its support before verification, as a grammar cuts them.
What is reported is then the very set that was sampled from, whichever kernel samples.
"""

from typing import Any

import torch
from torch import Tensor

from sglang_bridge import versions
from sglang_bridge.hooks import Hook


class _Truncation:
    """Stands in for a verify step's grammar mask, and applies top-k and top-p after it."""

    def __init__(self, grammar_mask: Any, sampling: Any, nodes: int) -> None:
        self._grammar_mask, self._nodes = grammar_mask, nodes
        self._requests = requests = sampling.sampling_mask_batch_indices
        self._widest = max(sampling.sampling_mask_top_ks)
        self._with_supports = sampling.sampling_support_logprobs_capture_indices
        limits = (sampling.temperatures, sampling.top_ks, sampling.top_ps)
        self._temperature, self._top_k, self._top_p = (x[requests].view(-1, 1, 1) for x in limits)

    def apply(self, logits: Tensor) -> None:
        if self._grammar_mask is not None:
            self._grammar_mask.apply(logits)
        by_request = logits.unflatten(0, (-1, self._nodes))
        own = by_request[self._requests]
        best, self._ids = own.topk(min(self._widest, own.shape[-1]))
        scaled = best.float() / self._temperature
        probs = (scaled - (own.float() / self._temperature).logsumexp(-1, keepdim=True)).exp()
        ranks = torch.arange(best.shape[-1], device=best.device)
        is_kept = (ranks < self._top_k) & (probs.cumsum(-1) - probs <= self._top_p) & (probs > 0)
        is_kept[..., 0] = True  # even at a node that the grammar rules out
        self._lengths = is_kept.sum(-1, dtype=torch.int32)
        self._log_probs = scaled.masked_fill(~is_kept, -torch.inf).log_softmax(-1)
        kept = best.masked_fill(~is_kept, -torch.inf)
        by_request[self._requests] = own.fill_(-torch.inf).scatter_(-1, self._ids, kept)

    def output(self, predicted: Tensor, lengths: Tensor, accepted: Tensor) -> Any:
        """Returns the supports along each request's accepted path, as SGLang passes them on."""
        from sglang.srt.layers.logits_processor import SamplingMaskOutput, SamplingMaskStatus

        rows = accepted[self._requests].long().clamp(min=0)  # -1 follows the path's end
        path = (torch.arange(len(rows), device=rows.device)[:, None], rows % self._nodes)
        ids, log_probs = self._ids[path], self._log_probs[path]
        chosen = log_probs.masked_fill(ids != predicted[rows][..., None], -torch.inf).amax(-1)
        statuses = (int(SamplingMaskStatus.OK), int(SamplingMaskStatus.INVALID))
        wanted = self._with_supports
        return SamplingMaskOutput(
            token_ids=ids.int(),
            lengths=self._lengths[path],
            selected_logprobs=chosen,
            support_logprobs=None if wanted is None else log_probs[wanted],
            statuses=torch.where(chosen.isfinite(), *statuses).to(torch.int8),
            num_accept_tokens=lengths[self._requests],
        )


def _sample(original: Hook, step: Any, batch: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
    # A CUDA graph is captured with a stand-in for the settings, which lacks this field.
    requests = getattr(batch.sampling_info, "sampling_mask_batch_indices", None)
    if requests is None or batch.forward_mode.is_idle():
        return original(step, batch, output, *args, **kwargs)
    if versions.installed().verifies_masked_logits:
        logits, sampling = args
        if logits is output.next_token_logits:  # which may be one rank's share of the vocabulary
            logits = output.gather_vocab_shard()
        truncation = _Truncation(None, sampling, step.draft_token_num)
        truncation.apply(logits)
        args = (logits, sampling)
    else:
        sampling = batch.sampling_info
        grammar_mask = args[0] if args else kwargs.pop("grammar_mask", None)
        truncation = _Truncation(grammar_mask, sampling, step.draft_token_num)
        args = (truncation, *args[1:])
    top_ps = sampling.top_ps
    sampling.top_ps = top_ps.index_fill(0, requests, 1.0)  # a second cut would go deeper
    try:
        verified = original(step, batch, output, *args, **kwargs)
    finally:
        sampling.top_ps = top_ps
    output.sampling_mask_output = truncation.output(*verified)
    return verified


def _graph_key(original: Hook, graphs: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    # A replayed graph would skip the cut. Without a key, SGLang verifies eagerly.
    if batch.sampling_info.sampling_mask_batch_indices is not None:
        return None
    return original(graphs, batch, *args, **kwargs)


def _allow_eagle(original: Hook, request: Any, algorithm: Any) -> Any:
    is_served = algorithm.is_eagle() and not request.sampling_params.min_p
    return None if is_served else original(request, algorithm)


HOOKS: dict[str, Hook] = {}
if versions.installed().returns_sampling_masks:
    HOOKS["speculative.eagle_utils.eagle_sample"] = _sample
    HOOKS["speculative.spec_sampling_mask.validate_spec_sampling_mask_request"] = _allow_eagle
if versions.installed().has_post_verify_graphs:
    HOOKS["speculative.eagle_post_verify_graphs.EaglePostVerifyGraphs._key"] = _graph_key
