"""Hooks that make SGLang's CPU path use the portable ops."""

import gc
import multiprocessing
from typing import Any

import torch
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

from sglang_bridge import hooks, versions
from sglang_bridge.cpu import fp8, gaps, linear, linear_attention, memory, sampling
from sglang_bridge.hooks import Hook


def _alias_draft_backend(
    original: Hook, factory: Any, name: str, backends: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    aliased = backends | {"torch_native": backends["intel_amx"]}
    return original(factory, name, aliased, *args, **kwargs)


def _fork_workers(original: Hook, *args: Any, **kwargs: Any) -> None:
    # Forked workers inherit the portable ops and the hooks, and don't import SGLang again.
    original(*args, **kwargs)
    multiprocessing.set_start_method("fork", force=True)
    gc.freeze()  # or each worker's garbage collector would copy the pages that they share


def _without_nccl(original: Hook, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs | {"use_pynccl": False})


def _prepare_cpu_speculation() -> dict[str, Hook]:
    if not versions.installed().has_cpu_speculation:
        from sglang_bridge.cpu import backport

        return backport.prepare()
    # `intel_amx` is the backend that calls our ops, but SGLang renames it on hosts without AMX.
    ATTENTION_BACKENDS["torch_native"] = ATTENTION_BACKENDS["intel_amx"]
    return {"speculative.draft_utils.DraftBackendFactory._create_backend": _alias_draft_backend}


def register() -> None:
    """Registers the CPU engine's hooks, which SGLang applies when it loads its plugins."""
    # Torch would name CUDA, so a request to release memory would kill the engine.
    setattr(torch, "get_device_module", lambda device=None: torch.cpu)  # noqa: B010
    torch.cuda.synchronize = lambda device=None: None  # drafts call it as they share the embedding
    hooks.wrap(
        {
            "entrypoints.engine._set_envs_and_config": _fork_workers,
            "distributed.parallel_state.GroupCoordinator.__init__": _without_nccl,
            **_prepare_cpu_speculation(),
            **gaps.prepare(),
            **fp8.prepare(),
            **linear_attention.HOOKS,
            **memory.HOOKS,
            **sampling.HOOKS,
            **(linear.HOOKS if torch.backends.mkldnn.is_available() else {}),
        }
    )
