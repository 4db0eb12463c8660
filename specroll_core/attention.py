"""Keeps cuDNN out of attention whose shapes change from call to call.

Torch prefers cuDNN on Hopper, and cuDNN builds a plan for each new shape, which takes far longer
than the attention.
"""

from contextlib import AbstractContextManager

from torch.nn.attention import SDPBackend, sdpa_kernel

_UNPLANNED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def without_cudnn() -> AbstractContextManager[object]:
    """Has `scaled_dot_product_attention` use any other kernel, within the block."""
    return sdpa_kernel(_UNPLANNED)
