"""Stands in for `torch_memory_saver`. It frees nothing, but zeroes what a real pause would lose."""

import weakref
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

_Storages = list[weakref.ref[Any]]


class _Allocations(TorchDispatchMode):
    """Records the storages that are allocated while it is active."""

    def __init__(self, storages: _Storages) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages = storages

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **kwargs or {})
        if func.overloadpacket.__name__ in ("empty", "zeros", "ones") and made.is_cpu:
            self._storages.append(weakref.ref(made.untyped_storage()))
        return made


class _Saver:
    _impl, enabled = None, True

    def __init__(self) -> None:
        self._without_backup: dict[str, _Storages] = defaultdict(list)

    def region(
        self, tag: str = "default", enable_cpu_backup: bool = False
    ) -> AbstractContextManager[Any]:
        return nullcontext() if enable_cpu_backup else _Allocations(self._without_backup[tag])

    def pause(self, tag: str | None = None) -> None:
        for name in self._without_backup if tag is None else [tag]:
            for reference in self._without_backup[name]:
                if (storage := reference()) is not None:
                    storage.fill_(0)

    def resume(self, tag: str | None = None) -> None:
        """Does nothing, because the memory was never unmapped."""

    def disable(self) -> AbstractContextManager[None]:
        return nullcontext()


torch_memory_saver = _Saver()
configure_subprocess = nullcontext
