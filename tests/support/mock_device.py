"""A pretended accelerator: it holds real CPU values, and has CUDA's rules on mixing devices.

Registering it changes torch for the whole process, so use `on_mock_device`, which forks. It cannot
show faults of autocast, of fused kernels, or of branches that only `cuda` takes.
"""

import threading
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.trainers import on_ranks

NAME = "mock"
aten = torch.ops.aten
_COPIES = {aten.copy_.default, aten._to_copy.default}
_INDEXING = {
    aten.index.Tensor,
    aten.index_put.default,
    aten.index_put_.default,
    aten._index_put_impl_.default,
}
host_syncs = []
"""The ops so far for which the host would have had to wait for a real device."""


class DeviceMixError(RuntimeError):
    pass


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        geometry = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, **geometry, dtype=values.dtype, device=f"{NAME}:0"
        )
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})

    def __repr__(self):
        return f"OnDevice({self.held})"

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.cpu().tolist()


def _is_on_host(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, OnDevice)


def _mixes(op, args, tensors):
    """CUDA allows copies, host scalars as inputs, and host indices into a device tensor."""
    if op in _COPIES or all(map(_is_on_host, tensors)):
        return False
    if op in _INDEXING:
        return _is_on_host(args[0]) or any(_is_on_host(one) and one.ndim for one in args[2:3])
    writes_to_host = op._schema.is_mutable and _is_on_host(args[0])
    return writes_to_host or any(_is_on_host(one) and one.ndim for one in tensors)


def _run(op, args, kwargs):
    tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
    wanted = kwargs.get("device") and torch.device(kwargs["device"]).type
    if wanted != NAME and all(map(_is_on_host, tensors)):
        return op(*args, **kwargs)
    if _mixes(op, args, tensors):
        raise DeviceMixError(f"{op} got tensors on the host and on the device.")
    leaves = wanted not in (None, NAME)
    if leaves or op in (aten._local_scalar_dense.default, aten.nonzero.default):
        host_syncs.append(op)
    if wanted == NAME:
        kwargs = kwargs | {"device": torch.device("cpu")}
    plain_args, plain_kwargs = tree_map_only(OnDevice, lambda one: one.held, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    given = {id(getattr(one, "held", one)): one for one in tensors if op._schema.is_mutable}

    def wrapped(values):
        return given[id(values)] if id(values) in given else OnDevice(values)

    return result if leaves else tree_map_only(torch.Tensor, wrapped, result)


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})


class _Literals(TorchFunctionMode):
    """`torch.tensor` fills its result below the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor:
            like, data = args
            return torch.tensor(data, dtype=like.dtype).to(like.device)
        if function in (torch.tensor, torch.as_tensor) and (device := kwargs.pop("device", None)):
            return function(*args, **kwargs).to(device)
        return function(*args, **kwargs)


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


@contextmanager
def _registered():
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    torch.autograd.set_multithreading_enabled(False)
    start = torch.optim.AdamW.__init__

    def unfused(optimizer, *args, **kwargs):
        start(optimizer, *args, **kwargs | {"fused": False, "foreach": False})

    def run_with_modes(thread, run=threading.Thread.run):
        with _Factories(), _Literals():
            run(thread)

    class OnHost(torch.Generator):  # where the device's values really are
        def __new__(cls, device=None):
            return super().__new__(cls)

    torch.Generator = OnHost
    torch.optim.AdamW.__init__, threading.Thread.run = unfused, run_with_modes
    with _Factories(), _Literals():
        yield torch.device(NAME, 0)


def _with_device(work, arguments):
    with _registered() as device:
        return work(device, *arguments)


def on_mock_device(work, *arguments):
    """Returns `work(device, *arguments)`, from a process that has the device."""
    return on_ranks(1, _with_device, work, arguments)[0]
