"""Puts the portable ops where SGLang looks for its compiled ones."""

import os
import sys

import torch

from sglang_bridge import versions
from sglang_bridge.cpu import attention, chain


def install() -> None:
    """Installs the portable ops. This must run before SGLang is imported, so no plugin can do it.

    SGLang takes its AMX paths only if it finds `convert_weight_packed` among these ops. Leaving
    that out gives every x86-64 host the same code.
    """
    if not versions.installed().has_cpu_speculation:
        os.environ["TRITON_INTERPRET"] = "1"
    sys.modules["sgl_kernel"] = chain
    for op in (attention.extend_attention_cpu, attention.decode_attention_cpu):
        setattr(torch.ops.sgl_kernel, op.__name__, op)
