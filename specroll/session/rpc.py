"""Lets rank 0 run a session's logic, and call every rank for the work that needs the policy."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar

import torch.distributed as dist

from draft import DraftError
from weight_sync import SourceError, SyncError
from weight_sync.distributed import broadcast_from_rank0

T = TypeVar("T")
Arguments = ParamSpec("Arguments")

# The other ranks wait here for whole rollouts, which may exceed the trainer's own timeout.
_TIMEOUT = timedelta(days=1)


def _picklable(error: BaseException) -> BaseException:
    """Returns `error`, or a `RuntimeError` that describes it if it cannot be pickled."""
    with suppress(Exception):
        pickle.loads(pickle.dumps(error))
        return error
    return RuntimeError(f"A rank failed with {error!r}.")


@dataclass(frozen=True)
class _Call:
    owner: type
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    gathers: bool


class Ranks:
    """The trainer's ranks, linked by a separate gloo group. A single process needs no group."""

    def __init__(self) -> None:
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        self.is_first = self.size == 1 or dist.get_rank() == 0
        self._group: Any = None
        if self.size > 1:
            self._group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        self._workers: dict[type, object] = {}

    def register(self, *workers: object) -> None:
        """Has each worker answer, on this rank, the calls that rank 0 makes to one of its type."""
        self._workers = {type(worker): worker for worker in workers}

    def _broadcast(self, message: Any = None) -> Any:
        return broadcast_from_rank0(message, self._group) if self.size > 1 else message

    def gather(self, value: T) -> list[T]:
        """Returns every rank's `value`, in rank order. All ranks must call this."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def _announce(self, method: Any, args: Any, kwargs: Any, *, gathers: bool) -> None:
        self._broadcast(_Call(type(method.__self__), method.__name__, args, kwargs, gathers))

    def collective_rpc(
        self, method: Callable[Arguments, T], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> T:
        """Calls a worker's `method` on every rank that has such a worker. Returns rank 0's result.

        Only rank 0 calls this, inside `run_on_rank0`, where the other ranks wait for such calls.
        """
        self._announce(method, args, kwargs, gathers=False)
        return method(*args, **kwargs)

    def gather_rpc(
        self, method: Callable[Arguments, T], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> list[T]:
        """Returns every rank's result. All must have the worker, and none may raise."""
        self._announce(method, args, kwargs, gathers=True)
        return self.gather(method(*args, **kwargs))

    def _serve(self, call: _Call) -> None:
        if call.owner in self._workers:
            with suppress(SyncError, SourceError, DraftError):  # rank 0 gets the same error
                value = getattr(self._workers[call.owner], call.method)(*call.args, **call.kwargs)
                if call.gathers:
                    self.gather(value)

    def run_on_all_ranks(self, work: Callable[[], object]) -> None:
        """Runs `work` on every rank, and raises any rank's error on all. All must call this."""
        local_error = None
        try:
            work()
        except Exception as error:
            local_error = error
        errors = self.gather(local_error and _picklable(local_error))
        if first := local_error or next(filter(None, errors), None):
            raise first

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, and gives all ranks its result or error. All ranks must call this.

        Meanwhile the other ranks serve the `collective_rpc` calls that `work` makes.
        """
        if self.is_first:
            try:
                result = work()
            except BaseException as error:
                self._broadcast((None, _picklable(error)))
                raise
            self._broadcast((result, None))
            return result
        while isinstance(message := self._broadcast(), _Call):
            self._serve(message)
        result, failure = message
        if failure:
            raise failure
        return result
