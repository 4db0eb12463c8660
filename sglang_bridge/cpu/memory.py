"""Gives a sleeping CPU engine's memory back to the host, for a trainer on the same machine.

SGLang's memory saver works only on a GPU. Here the weights stay, and their packed copies and the
pages of the KV cache go.
"""

import ctypes
import mmap
from typing import Any

from torch import Tensor

from sglang_bridge.cpu import linear
from sglang_bridge.hooks import MANAGER, Hook
from sglang_bridge.host_memory import trim_heap


def _discard_pages(tensor: Tensor) -> None:
    """Frees the whole pages inside `tensor`. They come back as zeros when they are next used."""
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def _release(original: Hook, manager: Any, request: Any) -> Any:
    reply = original(manager, request)
    if "kv_cache" in manager.offload_tags:  # which SGLang has flushed
        pool = manager.tp_worker.model_runner.token_to_kv_pool
        for buffer in (*getattr(pool, "k_buffer", ()), *getattr(pool, "v_buffer", ())):
            _discard_pages(buffer)
    if "weights" in manager.offload_tags:
        linear.drop_copies()
    trim_heap()
    return reply


HOOKS: dict[str, Hook] = {f"{MANAGER}.release_memory_occupation": _release}
