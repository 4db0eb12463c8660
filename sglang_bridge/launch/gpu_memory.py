"""Estimates the GPU memory that an engine needs beside its weights and its KV cache.

SGLang reserves for one set of CUDA graphs, and for one row of logits per request. The sizes here
are read from its source, and have not been measured.
"""

from sglang_bridge.adaptive_steps import step_counts
from sglang_bridge.launch.spec import EngineSpec
from sglang_bridge.proposer import proposer_bytes

_BASE_BYTES = 3 * 2**30
"""For the CUDA context, a prefill's activations and graphs, and a bucket of pushed weights."""
_GRAPH_BYTES = 8 * 2**20
"""What SGLang counts for one graph, outside the pool that all graphs share."""
_WORKSPACE_BYTES = 512 * 2**20
"""FlashInfer's workspace, of which each step count gets its own."""
_MOST_DEFAULT_GRAPHS = 52
_LOGIT_COPIES = 5
"""The graphs' float32 buffer, three for sampling and log-probs, and one for top-p's supports."""


def working_bytes(spec: EngineSpec, vocab_size: int) -> int:
    """Returns what each rank of an engine needs for CUDA graphs, logits and activations."""
    requests, speculates = spec.running_requests, bool(spec.speculation)
    counts = len(step_counts(spec.drafting.steps)) if spec.adapts else 1
    sizes = len(spec.graph_batch_sizes) or min(requests, _MOST_DEFAULT_GRAPHS)
    graphs = counts * sizes * (3 if speculates else 1)  # to draft, to verify and to extend
    rows = requests * (spec.drafting.verified_tokens if speculates else 1)
    logits = _LOGIT_COPIES * rows * vocab_size * 4
    if speculates and (spec.drafting.rule.samples or spec.drafting.lookup):
        logits += proposer_bytes(spec.drafting.steps, requests + 1, vocab_size)
    return _BASE_BYTES + graphs * _GRAPH_BYTES + counts * _WORKSPACE_BYTES + logits
