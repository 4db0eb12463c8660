"""Times a pass of the target over one token a request, for a CPU engine of fixed depth.

Such an engine runs no plain step of its own, and on a CPU a row costs too much to infer that from
other steps. On a GPU, this pass would have no CUDA graph, and so would say nothing.
"""

import time
from dataclasses import replace
from typing import Any

from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode, ForwardMode

from sglang_bridge.hooks import Hook

_USUAL_GAP = 64
_STATELESS = ("IntelAMXAttnBackend", "TorchNativeAttnBackend")
"""A hybrid model has another, with recurrent states that an extra pass would advance."""

_verified = 0


def is_due(runner: Any, batch: Any) -> bool:
    """Takes each verify pass. Early ones are due more often, for a short run's sake."""
    global _verified
    has_state = type(runner.attn_backend).__name__ not in _STATELESS
    is_shared = batch.global_num_tokens_cpu is not None  # with other ranks of DP attention
    if runner.device != "cpu" or has_state or is_shared or batch.mrope_positions is not None:
        return False
    _verified += 1
    return _verified % _USUAL_GAP == 0 or _verified in (4, 8, 16, 32)


def seconds(forward: Hook, runner: Any, batch: Any) -> float:
    """Runs each request's first token of a verify batch, whose pass then writes the same cache."""
    width, started = batch.spec_info.draft_token_num, time.perf_counter()
    per_token = ("input_ids", "positions", "out_cache_loc")
    plain = replace(
        batch,
        **{name: getattr(batch, name)[::width].contiguous() for name in per_token},
        forward_mode=ForwardMode.DECODE,
        seq_lens=batch.seq_lens + 1,
        spec_info=None,
        capture_hidden_mode=CaptureHiddenMode.NULL,
    )
    forward(runner, plain)
    return time.perf_counter() - started
