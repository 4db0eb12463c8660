"""Collectives that make an engine's ranks succeed or fail together.

A rank that failed alone would leave the others waiting in the next collective.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch.distributed as dist
from sglang.srt.distributed import communication_op, get_tp_group
from sglang.srt.runtime_context import get_parallel, get_server_args

from sglang_bridge import versions

T = TypeVar("T")
_log = logging.getLogger(__name__)


class Refusal(BaseException):
    """A failure that every rank raises together.

    It is not an `Exception`, so that SGLang's handlers don't catch it.
    """


def index() -> int:
    """Returns this process's tensor-parallel rank."""
    return int(get_tp_group().rank_in_group)


def count() -> int:
    """Returns the engine's tensor-parallel size."""
    return int(get_tp_group().world_size)


def _settings() -> Any:
    return get_parallel() if versions.installed().resolves_settings else get_server_args()


@cache
def _are_in_step() -> bool:
    """Returns whether all ranks handle a control request between the same two batches."""
    is_local = _settings().enable_dp_attention_local_control_broadcast
    return not (is_local and get_parallel().attn_dp_size > 1)


def are_all_reached() -> bool:
    """Returns whether `gather` spans all of the engine's processes."""
    replicas = _settings().dp_size
    if not versions.installed().resolves_settings:  # there, it counts DP attention's ranks too
        replicas //= get_parallel().attn_dp_size
    return _are_in_step() and count() == dist.get_world_size() and replicas == 1


def leads_requests() -> bool:
    """Returns whether this is the first of the ranks that run the same requests."""
    return bool(get_parallel().attn_tp_rank == get_parallel().attn_cp_rank == 0)


def said_once(message: str) -> str:
    """Returns a reply's message on one rank, because SGLang joins those of all DP ranks."""
    return "" if index() and _are_in_step() else message


def gather(value: T) -> list[T]:
    """Returns every rank's `value`, in rank order, on every rank."""
    if versions.installed().has_control_groups:
        return list(communication_op.control_request_all_gather_object(value))
    if not _are_in_step():  # another rank may be waiting for this one in a forward pass
        return [value]
    values: list[Any] = [value] * count()
    if len(values) > 1:
        dist.all_gather_object(values, value, group=get_tp_group().cpu_group)
    return values


def describe(error: Exception) -> str:
    """Returns an error's text for the client, and logs any error that is not a `ValueError`."""
    if isinstance(error, ValueError):
        return str(error)
    _log.error("specroll caught an error that would have ended the engine", exc_info=error)
    return repr(error)


def raise_if_any_failed(failure: str | None) -> None:
    """Raises `Refusal` on every rank, with the first message, if any rank passes a `failure`."""
    if failures := [reason for reason in gather(failure) if reason is not None]:
        raise Refusal(failures[0])


def run_on_all_ranks(work: Callable[[], T]) -> T:
    """Returns this rank's result of `work`, or raises `Refusal` on all ranks if any fails."""
    try:
        result, failure = work(), None
    except Exception as error:
        failure = describe(error)
    raise_if_any_failed(failure)
    return result
