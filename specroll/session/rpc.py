"""Lets rank 0 run a session's logic, and call every rank for the work that needs the policy."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import torch.distributed as dist

from draft import DraftError
from weight_sync import SourceError, SyncError
from weight_sync.distributed import broadcast_from_rank0

T = TypeVar("T")
Worker = TypeVar("Worker")
Arguments = ParamSpec("Arguments")

# The other ranks wait here for whole rollouts, which may exceed the trainer's own timeout.
_TIMEOUT = timedelta(days=1)


def _picklable(error: BaseException) -> BaseException:
    """Returns `error`, or a `RuntimeError` that describes it if it cannot be pickled."""
    with suppress(Exception):
        pickle.loads(pickle.dumps(error))
        return error
    return RuntimeError(f"A rank failed with {error!r}.")


class Ranks(Generic[Worker]):
    """The trainer's ranks, linked by a separate gloo group. A single process needs no group."""

    worker: Worker
    """This rank's object, whose methods `collective_rpc` calls."""

    def __init__(self) -> None:
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        self.is_first = self.size == 1 or dist.get_rank() == 0
        self._group: Any = (
            dist.new_group(backend="gloo", timeout=_TIMEOUT) if self.size > 1 else None
        )

    def _broadcast(self, message: Any = None) -> Any:
        return broadcast_from_rank0(message, self._group) if self.size > 1 else message

    def gather(self, value: T) -> list[T]:
        """Returns every rank's `value`, in rank order. All ranks must call this."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def collective_rpc(
        self,
        method: Callable[Concatenate[Worker, Arguments], T],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> T:
        """Calls `method` on every rank's worker, and returns rank 0's result.

        Only rank 0 calls this, inside `run_on_rank0`, where the other ranks wait for such calls.
        """
        self._broadcast((method, (args, kwargs, False)))
        return method(self.worker, *args, **kwargs)

    def gather_rpc(
        self,
        method: Callable[Concatenate[Worker, Arguments], T],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> list[T]:
        """Does what `collective_rpc` does, and returns every rank's result. None may raise."""
        self._broadcast((method, (args, kwargs, True)))
        return self.gather(method(self.worker, *args, **kwargs))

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
                self._broadcast((None, (None, _picklable(error))))
                raise
            self._broadcast((None, (result, None)))
            return result
        while (message := self._broadcast())[0] is not None:
            with suppress(SyncError, SourceError, DraftError):  # rank 0 gets the same error
                method, (args, kwargs, gathers) = message
                value = method(self.worker, *args, **kwargs)
                if gathers:
                    self.gather(value)
        outcome: tuple[T, BaseException | None] = message[1]
        if outcome[1]:
            raise outcome[1]
        return outcome[0]
