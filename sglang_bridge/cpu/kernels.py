"""Puts the portable ops where SGLang looks for its compiled ones."""

import os
import sys

import torch

from sglang_bridge.cpu import attention, linear_attention, tree


def install() -> None:
    """Installs the portable ops. This must run before SGLang is imported, so no plugin can do it.

    SGLang takes its AMX paths only if it finds `convert_weight_packed` among these ops. Leaving
    that out gives every x86-64 host the same code.
    """
    os.environ["TRITON_INTERPRET"] = "1"  # slow, but some models have no other code for an op
    sys.modules["sgl_kernel"] = tree
    sys.modules["sgl_kernel.mamba"] = linear_attention
    for op in (
        attention.extend_attention_cpu,
        attention.decode_attention_cpu,
        *linear_attention.OPS,
    ):
        setattr(torch.ops.sgl_kernel, op.__name__, op)
