"""Lets the first rank run a session's logic, and call on all ranks for the trainer's part."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from draft import DraftError
from weight_sync import SourceError, SyncError

T = TypeVar("T")

# The other ranks wait out whole rollouts here, which the trainer's own timeout may not allow.
_TIMEOUT = timedelta(days=1)


def _picklable(error: BaseException) -> BaseException:
    with suppress(Exception):
        pickle.loads(pickle.dumps(error))
        return error
    return RuntimeError(f"A rank failed with {error!r}.")


class Ranks:
    def __init__(self) -> None:
        self.worker: object = None
        """This rank's object, whose methods `collective_rpc` calls."""
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        self.is_first = self.size == 1 or dist.get_rank() == 0
        self._group: Any = (
            dist.new_group(backend="gloo", timeout=_TIMEOUT) if self.size > 1 else None
        )

    def _from_first(self, message: Any = None) -> Any:
        box = [message]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]

    def gather(self, value: T) -> list[T]:
        everyone = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(everyone, value, group=self._group)
        return everyone

    def collective_rpc(self, method: Callable[..., T], *args: Any) -> T:
        """For the first rank, inside `run_on_rank0`. `method` is one of its worker's."""
        self._from_first((method.__name__, args))
        return method(*args)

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
                getattr(self.worker, message[0])(*message[1])
        outcome: tuple[T, BaseException | None] = message[1]
        if outcome[1]:
            raise outcome[1]
        return outcome[0]
