"""Agreement among an engine's ranks. One that fails alone would leave the others waiting."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from sglang.srt.distributed import communication_op, get_tp_group

from sglang_bridge import versions

T = TypeVar("T")
_log = logging.getLogger(__name__)


class Refusal(BaseException):
    """Raised on every rank. No `Exception`, so that SGLang's handlers don't act on it."""


def index() -> int:
    return int(get_tp_group().rank_in_group)


def count() -> int:
    return int(get_tp_group().world_size)


def gather(value: T) -> list[T]:
    if versions.installed().has_control_groups:
        return list(communication_op.control_request_all_gather_object(value))
    values: list[Any] = [value] * count()
    if len(values) > 1:
        dist.all_gather_object(values, value, group=get_tp_group().cpu_group)
    return values


def describe(error: Exception) -> str:
    if isinstance(error, ValueError):
        return str(error)
    _log.error("specroll caught an error that would have ended the engine", exc_info=error)
    return repr(error)


def vote(objection: str | None) -> None:
    if objections := [reason for reason in gather(objection) if reason is not None]:
        raise Refusal(objections[0])


def run_on_all_ranks(work: Callable[[], T]) -> T:
    """Does `work` on every rank, and raises on all if it fails on any."""
    try:
        result, objection = work(), None
    except Exception as error:
        objection = describe(error)
    vote(objection)
    return result
