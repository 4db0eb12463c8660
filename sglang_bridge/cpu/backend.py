"""Hooks that make SGLang's CPU path use the portable ops."""

import multiprocessing
from typing import Any

from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

from sglang_bridge import hooks
from sglang_bridge.cpu import sampling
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


def _without_nccl(original: Hook, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs | {"use_pynccl": False})


def register() -> None:
    # `intel_amx` is the backend that calls our ops, but SGLang renames it on hosts without AMX.
    ATTENTION_BACKENDS["torch_native"] = ATTENTION_BACKENDS["intel_amx"]
    hooks.wrap(
        {
            "speculative.draft_utils.DraftBackendFactory._create_backend": _alias_draft_backend,
            "entrypoints.engine._set_envs_and_config": _fork_workers,
            "distributed.parallel_state.GroupCoordinator.__init__": _without_nccl,
            **sampling.HOOKS,
        }
    )
