"""Puts a probe at the head of the queue, or it would wait for every rollout before it.

That happens after SGLang has sorted the queue, which a policy such as `lpm` does for each prefill.
"""

from typing import Any

from sglang_bridge import versions
from sglang_bridge.hooks import Hook
from sglang_bridge.plugin.depth import is_pinned


def _probes_first(queue: list[Any]) -> list[Any]:
    return sorted(queue, key=lambda request: not is_pinned(request))


def _sort_in_place(
    original: Hook, policy: Any, queue: list[Any], *args: Any, **kwargs: Any
) -> None:
    original(policy, queue, *args, **kwargs)
    queue[:] = _probes_first(queue)


def _sorted(original: Hook, *args: Any, **kwargs: Any) -> list[Any]:
    return _probes_first(original(*args, **kwargs))


HOOKS: dict[str, Hook] = (
    {"managers.schedule_policies.planner.SchedulePlanner.calc_priority": _sorted}
    if versions.installed().has_schedule_planner
    else {"managers.schedule_policy.SchedulePolicy.calc_priority": _sort_in_place}
)
