"""Runs a user's agent beside the endpoint, and ends it and the programs that it started."""

import asyncio
import ctypes
import inspect
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import Any

import psutil

from rollout.data.prompts import Prompt
from rollout.environment import Agent
from rollout.user_calls import call_user
from sglang_bridge.threads import in_daemon_thread

_GRACE_S = 10.0
_LAST_WAIT_S = 1.0

_doomed: set[str] = set()
"""The secrets of the episodes whose programs are to be killed."""
_killer = ThreadPoolExecutor(1)


def _kill_doomed() -> None:
    """Kills this process's descendants that were given a doomed secret, with their own.

    One scan serves all episodes that end together, as at Ctrl-C.
    """
    secrets = [_doomed.pop() for _ in range(len(_doomed))]
    for process in psutil.Process().children(recursive=True) if secrets else ():
        with suppress(psutil.Error):
            given = " ".join([*process.cmdline(), *process.environ().values()])
            if any(secret in given for secret in secrets):
                for member in (process, *process.children(recursive=True)):
                    with suppress(psutil.Error):
                        member.kill()


@cache
def _agents_loop(pid: int) -> asyncio.AbstractEventLoop:
    """On the endpoint's loop, an async agent with a blocking client would wait for itself."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(KeyboardInterrupt, SystemExit):  # the task that raised it passes it on
                loop.run_forever()

    in_daemon_thread(run)
    return loop


class RunningAgent:
    """One call of an agent. Once `ended` is done, `result` has its outcome."""

    def __init__(self, agent: Agent, prompt: Prompt, base_url: str, secret: str) -> None:
        self._secret, self._loop = secret, _agents_loop(os.getpid())
        self._task: asyncio.Task[Any] | None = None
        self._task_ended, self._thread_ended = Future[None](), Future[None]()
        self._thread = self._loop_thread = 0
        self.ended = asyncio.wrap_future(self._task_ended)
        self._loop.call_soon_threadsafe(self._begin, partial(agent, prompt, base_url))

    def _begin(self, call: Callable[[], Any]) -> None:
        if not inspect.iscoroutinefunction(call):
            call = partial(self._in_thread, call)
        self._loop_thread = threading.get_ident()
        self._task = self._loop.create_task(call_user(call))
        self._task.add_done_callback(lambda _: self._task_ended.set_result(None))

    def _in_thread(self, call: Callable[[], Any]) -> Any:
        self._thread = threading.get_ident()
        if not self._thread_ended.set_running_or_notify_cancel():
            return None
        try:
            return call()
        finally:
            self._thread_ended.set_result(None)

    def result(self) -> Any:
        assert self._task
        return self._task.result()

    def _cancel(self) -> None:
        assert self._task
        self._task.cancel()
        self._task.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _kill_programs(self) -> None:
        _doomed.add(self._secret)
        await asyncio.shield(asyncio.wrap_future(_killer.submit(_kill_doomed)))

    async def stop(self, grace_s: float) -> None:
        """Unless the agent has returned, cancels it, kills its programs and lets it clean up."""
        if (
            self.ended.done()
            and self._task
            and not (self._task.cancelled() or self._task.exception())
        ):
            return
        self._thread_ended.cancel()  # which works only if its thread has not begun
        self._loop.call_soon_threadsafe(self._cancel)
        await self._kill_programs()
        endings = [self.ended, asyncio.wrap_future(self._thread_ended)]
        if not (await asyncio.wait(endings, timeout=min(grace_s, _GRACE_S)))[1]:
            return
        blocks_the_loop = self._task and asyncio.current_task(self._loop) is self._task
        if blocks_the_loop or self._thread_ended.running():
            thread = ctypes.c_ulong(self._loop_thread if blocks_the_loop else self._thread)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))
        await self._kill_programs()  # it may have started them again
        await asyncio.wait(endings, timeout=_LAST_WAIT_S)
