"""Runs FP8 models on any CPU: weights are held as on a GPU, and widened for each product."""

from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_native import moe_forward_native
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization import fp8
from torch import Tensor

from sglang_bridge.hooks import Hook


def _widened(method: Any, weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    rows, columns = method.quant_config.weight_block_size
    scale = scale.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return (weight.float() * scale[..., : weight.shape[-2], : weight.shape[-1]]).to(dtype)


def _linear(original: Hook, method: Any, layer: Any, x: Tensor, bias: Any = None, **_: Any) -> Any:
    if method.block_quant:
        weight = _widened(method, layer.weight, layer.weight_scale_inv, x.dtype)
    else:  # which SGLang holds transposed
        weight = (layer.weight.float() * layer.weight_scale.flatten()).to(x.dtype).T
    return torch.nn.functional.linear(x, weight, bias)


def _experts(original: Hook, method: Any, layer: Any, dispatch_output: Any) -> Any:
    x = dispatch_output.hidden_states
    experts = SimpleNamespace(
        num_experts=layer.num_experts,
        w13_weight=_widened(method, layer.w13_weight, layer.w13_weight_scale_inv, x.dtype),
        w2_weight=_widened(method, layer.w2_weight, layer.w2_weight_scale_inv, x.dtype),
    )
    output = moe_forward_native(experts, x, dispatch_output.topk_output, method.moe_runner_config)
    return StandardCombineInput(hidden_states=output)


def prepare() -> dict[str, Hook]:
    """Keeps SGLang off its FP8 path for AMX, and returns the hooks that compute instead."""
    fp8._is_cpu = False
    fp8.Fp8Config.get_supported_act_dtypes = classmethod(lambda _: [torch.float32, torch.bfloat16])
    return {
        "layers.quantization.fp8.Fp8LinearMethod.apply": _linear,
        "layers.quantization.fp8.Fp8MoEMethod.apply": _experts,
    }
