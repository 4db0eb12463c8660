"""Returns a process's freed memory to the host."""

import ctypes


def trim_heap() -> None:
    """Makes glibc give up the pages of freed tensors, which it would keep for this process."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
