"""Hooks that make SGLang's CPU path use the portable ops."""

import gc
import multiprocessing
import time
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


def _rest_while_paused(original: Hook, scheduler: Any, requests: list[Any]) -> None:
    """SGLang spins then, even under `--sleep-on-idle`, on a core that a sync needs."""
    original(scheduler, requests)
    has_state = versions.installed().has_pause_state
    if not requests and (scheduler.pause_state.paused if has_state else scheduler._engine_paused):
        time.sleep(0.001)


def _with_one_cache(original: Hook, *args: Any, **kwargs: Any) -> None:
    """Layers with a sliding window could get a cache of their own, whose slots our ops lack."""
    original(*args, **kwargs | {"disable_hybrid_swa_memory": True})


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
    own: dict[str, Hook] = {
        "configs.model_config.ModelConfig.__init__": _with_one_cache,
        "entrypoints.engine._set_envs_and_config": _fork_workers,
        "distributed.parallel_state.GroupCoordinator.__init__": _without_nccl,
        "managers.scheduler.Scheduler.process_input_requests": _rest_while_paused,
    }
    for table in (  # one at a time, since two may hook the same function
        own,
        _prepare_cpu_speculation(),
        gaps.prepare(),
        fp8.prepare(),
        linear_attention.HOOKS,
        memory.HOOKS,
        sampling.HOOKS,
        linear.HOOKS if torch.backends.mkldnn.is_available() else {},
    ):
        hooks.wrap(table)
