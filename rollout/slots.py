"""Limits how many calls or episodes are under way in this process, on all of its event loops."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Hashable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from rollout.errors import RolloutError

_MIN_GRACE_S = 10.0

_shared: dict[Hashable, "Slots"] = {}


class Slot:
    """One turn at `Slots`. Any thread may release it, any number of times."""

    def __init__(self, slots: "Slots") -> None:
        self._slots = slots
        self.refusal: str | None = None
        """Why the turn never came, if it did not."""
        self.thread: Future[Any] | None = None
        """The outcome of the thread that works in this slot, which no timeout can end."""

    def release(self, *_: object) -> None:
        self._slots.release(self)


_held: ContextVar[Slot | None] = ContextVar("slot", default=None)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class Slots:
    """A first-come, first-served semaphore that threads and event loops can share."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.RLock()  # the garbage collector may close a waiting coroutine
        self._taken: set[Slot] = set()
        self._waiting: OrderedDict[Slot, asyncio.Future[None]] = OrderedDict()
        self._refusal: str | None = None

    @staticmethod
    def shared(purpose: Hashable, limit: int) -> "Slots":
        """Returns the process's slots for this purpose and limit."""
        return _shared.setdefault((purpose, limit), Slots(limit))

    async def acquire(self) -> Slot:
        slot = Slot(self)
        with self._lock:
            if len(self._taken) < self._limit:
                self._taken.add(slot)
                return slot
            if self._refusal:
                slot.refusal = self._refusal
                return slot
            waiter = self._waiting[slot] = asyncio.get_running_loop().create_future()
        try:
            await waiter
        except BaseException:
            slot.release()
            raise
        return slot

    def _wake_first(self) -> None:
        slot, waiter = self._waiting.popitem(last=False)
        slot.refusal = self._refusal
        with suppress(RuntimeError):  # its loop is closed
            waiter.get_loop().call_soon_threadsafe(_wake, waiter)
            if not slot.refusal:
                self._taken.add(slot)

    def release(self, slot: Slot) -> None:
        with self._lock:
            self._waiting.pop(slot, None)
            if slot in self._taken:
                self._taken.remove(slot)
                self._refusal = None
            while self._waiting and len(self._taken) < self._limit:
                self._wake_first()

    def give_up_on(self, slot: Slot, reason: str) -> None:
        """Frees a hung holder's slot, or refuses all others if it is the only one.

        A limit of 1 protects code that is not thread-safe, so it must never be passed.
        """
        with self._lock:
            if self._limit > 1:
                slot.release()
            elif slot in self._taken:
                self._refusal = reason
                while self._waiting:
                    self._wake_first()


class CallSlots:
    """Holds a slot for the user's call in an `async with` block, until its thread has ended."""

    def __init__(self, setting: str, limit: int, timeout_s: float | None) -> None:
        self._slots = Slots.shared(setting, limit)
        self._grace_s = max(timeout_s or 0, _MIN_GRACE_S)
        self._refusal = (
            f"An earlier call has hung, and rollout.{setting}: 1 lets no other run beside it. "
            "Give the function a time limit of its own, or raise that setting."
        )

    async def __aenter__(self) -> None:
        _held.set(await self._slots.acquire())

    async def __aexit__(self, *_: object) -> None:
        slot = _held.get()
        if slot is None:  # the garbage collector is closing the block, in another context
            return
        _held.set(None)
        if slot.thread is None or slot.thread.done():
            slot.release()
            return
        grace = threading.Timer(self._grace_s, self._slots.give_up_on, [slot, self._refusal])
        grace.daemon = True
        grace.start()
        slot.thread.add_done_callback(slot.release)
        slot.thread.add_done_callback(lambda _: grace.cancel())


def held_slot() -> Slot | None:
    """Returns the slot of the enclosing `CallSlots`. It raises `RolloutError` if refused one.

    The refusal is raised here, inside the call, so that it counts as that call's failure.
    """
    slot = _held.get()
    if slot and slot.refusal:
        raise RolloutError(slot.refusal)
    return slot
