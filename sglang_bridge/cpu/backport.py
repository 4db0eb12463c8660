"""Adds EAGLE3 on CPU to SGLang 0.5.15, which lacks it. It is slow, but enough for tests."""

from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.speculative import eagle_utils
from sglang.srt.speculative.triton_ops import cache_locs
from torch import Tensor
from torch.nn.functional import pad

from sglang_bridge.cpu.attention import back_to_back, extend, require_plain
from sglang_bridge.cpu.tree import build_draft_decode_metadata_cpu
from sglang_bridge.hooks import Hook


class _BranchBackend(TorchNativeAttnBackend):  # type: ignore[misc]
    """The backend of a draft step, in which each request has `topk` branches."""

    def __init__(self, runner: Any, topk: int, steps: int) -> None:
        super().__init__(runner)
        self.topk, self._steps = topk, steps

    def slots(self, batch: Any) -> Tensor:
        table, rows = self.req_to_token_pool.req_to_token, batch.req_pool_indices
        return build_draft_decode_metadata_cpu(
            table, rows, batch.seq_lens, self.topk, self._steps, table.shape[1]
        )


def _ancestors(batch: Any) -> Tensor:
    """Returns a verify step's tree mask without the columns of each request's prefix."""
    nodes, mask = batch.spec_info.draft_token_num, batch.spec_info.custom_mask
    sizes = ((batch.seq_lens + nodes) * nodes).tolist()
    each = mask[: sum(sizes)].split(sizes)
    return torch.cat([own.view(nodes, -1)[:, -nodes:].flatten() for own in each])


def _attend_by_position(
    original: Hook,
    backend: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer: Any,
    batch: Any,
    *_: Any,
    sinks: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Computes attention for prefill, drafting and verification alike.

    In each, a token sees the cache up to its own position, or in a tree only its ancestors.
    """
    require_plain(layer.logit_cap, layer.is_cross_attention, sinks)
    window = layer.sliding_window_size + 1
    keys = backend.token_to_kv_pool.get_key_buffer(layer.layer_id)
    values = backend.token_to_kv_pool.get_value_buffer(layer.layer_id)
    rows, table = batch.req_pool_indices, backend.req_to_token_pool.req_to_token
    ragged = batch.forward_mode.name in ("EXTEND", "MIXED")
    counts = batch.extend_seq_lens if ragged else torch.full_like(rows, len(q) // len(rows))
    lengths, real = batch.positions[counts.cumsum(0) - 1] + 1, int(counts.sum())
    tree = None
    if k[0].numel() == keys[0].numel():
        keys[batch.out_cache_loc] = k.reshape(-1, *keys.shape[1:])
        values[batch.out_cache_loc] = v.reshape(-1, *values.shape[1:])
        slots = table[rows]
        if batch.forward_mode.is_target_verify() and batch.spec_info.topk > 1:
            lengths, tree = batch.seq_lens + counts, _ancestors(batch)
        elif isinstance(backend, _BranchBackend) and backend.topk > 1:
            slots = backend.slots(batch)
            counts, lengths = torch.ones_like(batch.positions), batch.positions + 1
    else:  # MLA's prefill expands the cache
        keys, values, slots = k, v, back_to_back(lengths)
    queries = q.reshape(len(q), -1, layer.qk_head_dim)[:real]
    out = extend(queries, keys, values, slots, lengths, counts, layer.scaling, tree, window)
    out = out.flatten(1)
    return pad(out, (0, 0, 0, len(q) - real))  # as DP attention pads a batch to other ranks' size


class _DraftSteps:
    """Holds an attention backend for each draft step after the first."""

    def __init__(self, runner: Any, topk: int, steps: int) -> None:
        self.attn_backends = [_BranchBackend(runner, topk, steps) for _ in range(steps - 1)]

    def init_forward_metadata(self, batch: Any) -> None:
        """Does nothing, because attention needs only the batch's positions."""


def _draft_decode_backend(original: Hook, factory: Any) -> _DraftSteps | None:
    steps = factory.speculative_num_steps
    return _DraftSteps(factory.draft_model_runner, factory.topk, steps) if steps > 1 else None


def _draft_extend_backend(original: Hook, factory: Any) -> Any:
    return TorchNativeAttnBackend(factory.draft_model_runner)


def prepare() -> dict[str, Hook]:
    """Patches SGLang to run its tree kernels in Triton's interpreter, and returns the hooks."""
    # XPU is the one platform whose tree kernels are Triton, which can be interpreted.
    eagle_utils._is_xpu = cache_locs._is_xpu = True
    envs.SGLANG_NATIVE_MOVE_KV_CACHE.set(True)  # for a tree's accepted path
    attention = "layers.attention.torch_native_backend.TorchNativeAttnBackend"
    factory = "speculative.draft_utils.DraftBackendFactory"
    return {
        f"{attention}.forward_extend": _attend_by_position,
        f"{attention}.forward_decode": _attend_by_position,
        f"{factory}.create_decode_backend": _draft_decode_backend,
        f"{factory}.create_draft_extend_backend": _draft_extend_backend,
    }
