"""Fills the gaps that SGLang's CPU path has before 0.5.19."""

from typing import Any

import xgrammar
from sglang.srt.distributed.parallel_state import GroupCoordinator
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sglang_bridge import versions
from sglang_bridge.hooks import Hook

_GRAMMAR = "constrained.xgrammar_backend.XGrammarGrammar"
_ATTENTION = "layers.attention.intel_amx_backend.IntelAMXAttnBackend"
_ANY_ATTENTION = "layers.attention.base_attn_backend.AttentionBackend"


def _with_draft_lengths(
    original: Hook,
    backend: Any,
    q: Any,
    k: Any,
    v: Any,
    layer: Any,
    batch: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Attends over the lengths that the backend has prepared, where SGLang would overwrite them."""
    lengths = batch.seq_lens
    if batch.forward_mode.is_target_verify():
        batch.seq_lens = backend.extend_metadata[0]
    elif backend.draft_decode_metadata is not None:
        batch.seq_lens = backend.draft_decode_metadata[1]
    try:
        return original(backend, q, k, v, layer, batch, *args, **kwargs)
    finally:
        batch.seq_lens = lengths


def _mask_on_cpu(original: Hook, grammar: Any, logits: Tensor, vocab_mask: Tensor) -> None:
    xgrammar.apply_token_bitmask_inplace(logits, vocab_mask, backend="cpu")


class _OnCpu(TorchFunctionMode):
    """Creates on the CPU, and unpinned, the tensors that are asked for on a GPU or for one."""

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kept = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        return op(*args, **kept | ({"device": "cpu"} if kept.get("device") == "cuda" else {}))


def _on_cpu(original: Hook, *args: Any, **kwargs: Any) -> Any:
    with _OnCpu():
        return original(*args, **kwargs)


def prepare() -> dict[str, Hook]:
    """Patches in what the installed SGLang lacks, and returns the hooks for the rest."""
    traits = versions.installed()
    found: dict[str, Hook] = {}
    if not traits.masks_on_cpu:
        found[f"{_GRAMMAR}.allocate_vocab_mask"] = _on_cpu
        found[f"{_GRAMMAR}.apply_vocab_mask"] = _mask_on_cpu
    if not traits.pads_cpu_batches:
        found[f"{_ANY_ATTENTION}.get_cuda_graph_seq_len_fill_value"] = lambda original, backend: 1
        found["model_executor.forward_batch_info.ForwardBatch.prepare_mlp_sync_batch"] = _on_cpu
        found["speculative.eagle_info.EagleVerifyInput.create_idle_input"] = _on_cpu
        # DP attention's collectives are registered as ops for CUDA alone.
        for name in ("all_gather_into_tensor", "reduce_scatter_tensor"):
            setattr(GroupCoordinator, name, getattr(GroupCoordinator, f"_{name}"))
    if traits.has_cpu_speculation and not traits.cpu_attention_sees_drafts:
        found[f"{_ATTENTION}.forward_extend"] = _with_draft_lengths
        found[f"{_ATTENTION}.forward_decode"] = _with_draft_lengths
    return found
