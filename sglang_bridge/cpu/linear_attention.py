"""The gated delta rule of hybrid models such as Qwen3-Next and Qwen3.5, a token at a time.

Names and arguments are those of `sgl_kernel`. States are updated in place, in the rows that the
indices name.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, rms_norm, silu, softplus


def _requests(starts: Tensor, rows: Tensor) -> Iterator[tuple[slice, int]]:
    """Yields each request's span of the batch's tokens, and the row of its state."""
    for (start, stop), row in zip(pairwise(starts.tolist()), rows.tolist(), strict=False):
        yield slice(start, stop), row


def _convolve(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Continues a causal convolution of `x`, which is [channels, tokens], from `state`."""
    joined = torch.cat([state.to(x.dtype), x], 1)
    state.copy_(joined[:, -state.shape[1] :])
    return silu(conv1d(joined, weight[:, None], bias, groups=len(x)))


def causal_conv1d_fn_cpu(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    conv_states: Tensor,
    has_initial_state: Tensor,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    **_: object,
) -> Tensor:
    conv_states[cache_indices[~has_initial_state]] = 0
    spans = _requests(query_start_loc, cache_indices)
    return torch.cat(
        [_convolve(x[:, span], conv_states[row], weight, bias) for span, row in spans], 1
    )


def causal_conv1d_update_cpu(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    conv_state_indices: Tensor,
) -> Tensor:
    each = zip(x, conv_state_indices.tolist(), strict=True)
    return torch.stack([_convolve(t[:, None], states[row], weight, bias)[:, 0] for t, row in each])


def fused_gdn_gating_cpu(
    log_rate: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the log of each head's decay, and the strength of its update."""
    return (-log_rate.float().exp() * softplus(a.float() + dt_bias))[None], b.sigmoid()[None]


def chunk_gated_delta_rule_cpu(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    initial_state_indices: Tensor,
    cu_seqlens: Tensor,
    **_: object,
) -> tuple[Tensor, None, None]:
    def unit(x: Tensor) -> Tensor:
        x = x[0].float().repeat_interleave(v.shape[2] // x.shape[2], 1)
        return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()

    queries, keys, out = unit(q) / q.shape[-1] ** 0.5, unit(k), torch.zeros_like(v)
    for span, row in _requests(cu_seqlens, initial_state_indices):
        state = initial_state[row].float()  # [heads, value size, key size]
        for t in range(span.start, span.stop):
            state = state * g[0, t, :, None, None].exp()
            error = (v[0, t, ..., None] - state @ keys[t, ..., None]) * beta[0, t, :, None, None]
            state = state + error * keys[t, :, None]
            out[0, t] = (state @ queries[t, ..., None])[..., 0]
        initial_state[row] = state
    return out, None, None


def fused_sigmoid_gating_delta_rule_update_cpu(
    *, a: Tensor, b: Tensor, dt_bias: Tensor, initial_state_source: Tensor, **others: Tensor
) -> Tensor:
    g, beta = fused_gdn_gating_cpu(others["A_log"], a, b, dt_bias)
    return chunk_gated_delta_rule_cpu(g=g, beta=beta, initial_state=initial_state_source, **others)[
        0
    ]


def fused_sigmoid_mul_cpu(x: Tensor, gate: Tensor) -> None:
    x.mul_(gate.sigmoid().view_as(x))


def fused_qk_gemma_rmsnorm_cpu(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, size: int
) -> tuple[Tensor, Tensor]:
    return (
        rms_norm(q.reshape(-1, size), (size,), 1 + q_weight, eps),
        rms_norm(k.reshape(-1, size), (size,), 1 + k_weight, eps),
    )


def fused_qk_gemma_rmsnorm_with_gate_cpu(
    q_gate: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, size: int, heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    q, gate = q_gate.reshape(-1, 2, size).unbind(1)
    return *fused_qk_gemma_rmsnorm_cpu(q, k, q_weight, k_weight, eps, size), gate.contiguous()


def fused_qkvzba_split_reshape_cat_contiguous_cpu(
    qkvz: Tensor, ba: Tensor, key_heads: int, value_heads: int, key_size: int, value_size: int
) -> tuple[Tensor, ...]:
    qkv, z = qkvz.tensor_split([-value_heads * value_size], 1)
    return qkv, z.unflatten(1, (value_heads, value_size)), *ba.chunk(2, 1)


def _gated_norm(original: object, norm: Any, x: Tensor, z: Tensor, backend: Any = None) -> Tensor:
    gate = z.sigmoid() if getattr(norm, "activation", None) == "sigmoid" else silu(z)
    return rms_norm(x, x.shape[-1:], norm.weight, norm.eps) * gate


HOOKS = {"models.qwen3_next.RMSNormGated.forward": _gated_norm}
OPS = (
    fused_gdn_gating_cpu,
    fused_qk_gemma_rmsnorm_cpu,
    fused_qk_gemma_rmsnorm_with_gate_cpu,
    fused_qkvzba_split_reshape_cat_contiguous_cpu,
    fused_sigmoid_gating_delta_rule_update_cpu,
    fused_sigmoid_mul_cpu,
)
