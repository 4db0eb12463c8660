"""Makes the SGLang that slime starts a CPU engine, as `sglang_bridge.server` does for its own."""

import multiprocessing
import os
import sys
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from specroll.rehearsal.cpu.import_hooks import After, Before, in_slime_and_miles

REAL_DTYPE_VARIABLE = "SPECROLL_REHEARSAL_REAL_DTYPE"


def _install_kernels() -> None:
    from sglang_bridge.cpu import kernels

    kernels.install()


def _resume_once(original: Any, manager: Any, request: Any) -> Any:
    """slime may resume memory twice, which its SGLang allows and a stock one does not."""
    if request.tags and manager.offload_tags.isdisjoint(request.tags):
        return sys.modules["sglang.srt.managers.io_struct"].ResumeMemoryOccupationReqOutput()
    return original(manager, request)


def _register_backend(plugins: Any) -> None:
    load_plugins = plugins.load_plugins

    def load_with_backend() -> None:
        if not plugins._plugins_loaded:
            from sglang_bridge import hooks
            from sglang_bridge.cpu import backend

            backend.register()
            hooks.wrap({f"{hooks.MANAGER}.resume_memory_occupation": _resume_once})
        load_plugins()

    plugins.load_plugins = load_with_backend


def _compare_real_dtypes(model_config: Any) -> None:
    """The CPU engine runs in float32, which would hide a draft that a GPU runs in another dtype."""
    choose, chosen = model_config._get_and_verify_dtype, []

    def choose_and_compare(config: Any, dtype: Any) -> Any:
        chosen.append(choose(config, os.environ.get(REAL_DTYPE_VARIABLE, dtype)))
        if chosen[-1] != chosen[0]:
            raise TypeError(
                f"On a GPU, the target would run in {chosen[0]} and the draft in {chosen[-1]}, "
                "which kills the engine. Set --sglang-dtype to the target's."
            )
        return choose(config, dtype)

    model_config._get_and_verify_dtype = choose_and_compare


def _share_tensors_through_files(patch_torch: Any) -> None:
    """Puts shared memory in the place of CUDA IPC, for a colocated push."""
    import torch

    patch_torch.monkey_patch_torch_reductions = lambda: None
    torch.multiprocessing.set_sharing_strategy("file_system")


def _broadcast_fp8_as_bytes(distributed: Any) -> None:
    """Unlike NCCL, gloo has no 8-bit floats."""
    broadcast = distributed.broadcast

    def broadcast_bytes(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        is_fp8 = tensor.is_floating_point() and tensor.itemsize == 1
        sent = tensor.view(sys.modules["torch"].uint8) if is_fp8 else tensor
        return broadcast(sent, *args, **kwargs)

    distributed.broadcast = broadcast_bytes


def _copy_snapshots(weight_checker: Any) -> None:
    """On a CPU, `.cpu()` copies nothing, so --check-weight-update-equal could never fail."""

    def snapshot(checker: Any) -> None:
        checker._snapshot_tensors = {n: p.data.clone() for n, p in checker._model_state()}

    weight_checker.WeightChecker._snapshot = snapshot


def _fork_servers(sglang_engine: Any) -> None:
    """Each spawned process would import SGLang again, which takes 8 s and half a gigabyte."""

    def process(target: Any, args: Any) -> Any:
        def serve() -> None:
            args[0].base_gpu_id = 0  # or SGLang would look for as many NUMA nodes as GPUs
            import_module("sglang.srt.plugins").load_plugins()  # early, so its workers fork too
            target(*args)

        return multiprocessing.get_context("fork").Process(target=serve)

    sglang_engine.multiprocessing = SimpleNamespace(
        Process=process, set_start_method=lambda *_, **__: None
    )


BEFORE_IMPORT: Before = {"sglang": _install_kernels}
AFTER_IMPORT: After = {
    **in_slime_and_miles("backends.sglang_utils.sglang_engine", _fork_servers),
    "sglang.srt.configs.model_config": _compare_real_dtypes,
    "sglang.srt.plugins": _register_backend,
    "sglang.srt.utils.patch_torch": _share_tensors_through_files,
    "sglang.srt.utils.weight_checker": _copy_snapshots,
    "torch.distributed": _broadcast_fp8_as_bytes,
}
