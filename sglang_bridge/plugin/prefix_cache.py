"""Knows whether the prefix cache holds keys and values that an earlier target computed.

Right weights are then not enough: a cached prompt is continued as the old policy read it.
"""

from typing import Any

from sglang_bridge.hooks import Hook
from sglang_bridge.plugin import ranks

_is_filled = False
_is_stale = False


def on_prefill() -> None:
    global _is_filled
    _is_filled = True


def is_stale() -> bool:
    """Returns whether the cache is stale on any rank. It is a collective."""
    return any(ranks.gather(_is_stale))


def watching(handler: Hook, manager: Any, request: Any) -> Any:
    """Runs another client's update, after which the cache is stale unless it is flushed."""
    global _is_stale
    was_stale, is_for_draft = _is_stale, getattr(request, "selector", None) == "draft"
    _is_stale |= _is_filled and not (is_for_draft or manager.scheduler.tree_cache.disable)
    try:
        return handler(manager, request)
    except ranks.Refusal:  # which writes nothing, or else marks the weights as unverified
        _is_stale = was_stale
        raise


def _flush_cache(original: Hook, *args: Any, **kwargs: Any) -> Any:
    global _is_filled, _is_stale
    if is_flushed := original(*args, **kwargs):
        _is_filled = _is_stale = False
    return is_flushed


HOOKS: dict[str, Hook] = {"managers.scheduler.Scheduler.flush_cache": _flush_cache}
