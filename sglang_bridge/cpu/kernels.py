"""Puts the portable ops where SGLang looks for its compiled ones."""

import inspect
import os
import sys
from collections.abc import Callable
from functools import wraps

import torch

from sglang_bridge import versions
from sglang_bridge.cpu import attention, linear_attention, tree


def _for_this_sglang(op: Callable[..., None]) -> Callable[..., None]:
    """Returns an attention op that supplies the cache's scales, if this SGLang passes none."""
    if versions.installed().cpu_attention_takes_scales:
        return op
    at = list(inspect.signature(op).parameters).index("key_scale")
    return wraps(op)(lambda *args: op(*args[:at], 1.0, 1.0, *args[at:]))


def install() -> None:
    """Installs the portable ops. This must run before SGLang is imported, so no plugin can do it.

    SGLang takes its AMX paths only if it finds `convert_weight_packed` among these ops. Leaving
    that out gives every x86-64 host the same code.
    """
    os.environ["TRITON_INTERPRET"] = "1"  # slow, but some models have no other code for an op
    sys.modules["sgl_kernel"] = tree
    sys.modules["sgl_kernel.mamba"] = linear_attention
    for op in (
        _for_this_sglang(attention.extend_attention_cpu),
        _for_this_sglang(attention.decode_attention_cpu),
        *linear_attention.OPS,
    ):
        setattr(torch.ops.sgl_kernel, op.__name__, op)
