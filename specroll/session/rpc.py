"""Lets the first rank run a session's logic, and call on all ranks for the trainer's part."""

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

# The other ranks wait out whole rollouts here, which the trainer's own timeout may not allow.
_TIMEOUT = timedelta(days=1)


def _picklable(error: BaseException) -> BaseException:
    with suppress(Exception):
        pickle.loads(pickle.dumps(error))
        return error
    return RuntimeError(f"A rank failed with {error!r}.")


class Ranks(Generic[Worker]):
    worker: Worker
    """This rank's object, whose methods `collective_rpc` calls."""

    def __init__(self) -> None:
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        self.is_first = self.size == 1 or dist.get_rank() == 0
        self._group: Any = (
            dist.new_group(backend="gloo", timeout=_TIMEOUT) if self.size > 1 else None
        )

    def _from_first(self, message: Any = None) -> Any:
        return broadcast_from_rank0(message, self._group) if self.size > 1 else message

    def gather(self, value: T) -> list[T]:
        everyone = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(everyone, value, group=self._group)
        return everyone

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
        self._from_first((method, (args, kwargs)))
        return method(self.worker, *args, **kwargs)

    def run_on_all_ranks(self, work: Callable[[], object]) -> None:
        """Collective. Every rank runs `work`, and an error on any is raised on all."""
        own = None
        try:
            work()
        except Exception as error:
            own = error
        errors = self.gather(own and _picklable(own))
        if first := own or next(filter(None, errors), None):
            raise first

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """Collective. Only the first rank runs `work`, and all get its result or its error."""
        if self.is_first:
            try:
                result = work()
            except BaseException as error:
                self._from_first((None, (None, _picklable(error))))
                raise
            self._from_first((None, (result, None)))
            return result
        while (message := self._from_first())[0] is not None:
            with suppress(SyncError, SourceError, DraftError):  # the first rank has it too
                method, (args, kwargs) = message
                method(self.worker, *args, **kwargs)
        outcome: tuple[T, BaseException | None] = message[1]
        if outcome[1]:
            raise outcome[1]
        return outcome[0]
