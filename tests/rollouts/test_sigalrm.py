import asyncio
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import Queue
from signal import alarm

import numpy
import psutil
import pytest
from math_verify import math_metric, parse, verify

from rollout.sigalrm import cores, math_worker
from rollout.user_calls import call_user
from tests.rollouts.test_rewards import scored
from tests.support.scripted_engine import ScriptedEngine
from tests.support.tiny import MARKERS

TOWER = "$9^{9^{9^9}}$"
TABLE = [1]


def off_main(*functions):
    """Calls them side by side, on an event loop in another thread, as a session does."""

    async def call():
        return await asyncio.gather(*map(call_user, functions))

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, call()).result()


def is_half(answer):
    try:
        return verify(parse("$\\frac{1}{2}$"), parse(answer), timeout_seconds=2)
    except BaseException:
        return None


def test_math_verify_works_in_any_function_and_leaves_it_its_state():
    lock, seen = threading.Lock(), []

    def counts():
        with lock:
            seen.append(is_half("$0.5$"))

    async def awaited():
        return is_half("$2/4$"), await asyncio.to_thread(is_half, "$3$")

    metric = partial(math_metric(), ["1/2"], ["It is 0.5"])
    _, both, (score, _) = off_main(counts, awaited, metric)
    assert (seen, both, score) == ([True], (True, False), 1)


def test_math_verify_works_in_a_tool(make_chat):
    def check(answer: str) -> bool:
        """Checks an answer."""
        return is_half(answer)

    call = '<tool_call>\n{{"name": "check", "arguments": {{"answer": "{}"}}}}\n</tool_call>'.format
    calls = f"{call('$0.5$')}\n{call('$3$')}"
    engine = ScriptedEngine(make_chat(MARKERS), lambda text: "Done." if calls in text else calls)
    for episode in engine.play(tools=[check]):
        assert [made.result for made in episode.tool_calls] == ["true", "false"]


def end_busy_workers():
    """Ends each worker that is in a timed step, as its watchdog would."""
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{child.pid}/status").read_text())[1]
            has_alarm = int(caught, 16) & 2 ** (signal.SIGALRM - 1)
            if has_alarm and math_worker.__file__ in child.cmdline():
                child.kill()


def test_answers_that_hang_math_verify_hold_up_no_others():
    """The hung ones take every core, and would outlast the test if it did not end their workers."""
    judge, sound = partial(verify, parse("$1$"), timeout_seconds=3600), Queue()
    hangs = [partial(judge, parse(TOWER))] * min(cores.COUNT, 2)
    with ThreadPoolExecutor(1) as thread:
        hung = thread.submit(off_main, *hangs, lambda: sound.put(judge(parse("$1$"))))
        try:
            assert (sound.get(timeout=300), hung.done()) == (True, False)
        finally:
            while not wait([hung], timeout=0.2).done:
                end_busy_workers()
    assert not any(hung.result())


@pytest.mark.parametrize(
    "text",
    [
        "$1+1$",
        "$\\{3, 1, 2\\}$",
        "$(1, 2] \\cup (3, \\infty)$",
        "$1 < x \\le 2$",
        "$y = f(x) + \\sqrt{8}$",
        "$\\begin{pmatrix} 1+1 & x \\end{pmatrix}$",
        "$10\\%$",
        "$\\sum_{i=1}^3 i$",
    ],
)
def test_an_expression_comes_back_from_a_worker_unchanged(text):
    here, (there,) = parse(text), off_main(partial(parse, text))
    assert (there, str(there)) == (here, str(here))
    assert off_main(partial(verify, here, there)) == [True]


def test_a_power_is_not_computed_when_it_is_copied():
    assert pickle.loads(math_worker.dumps(parse("$2^{3}$")))[0].args == (2, 3)


def ring(number, frame):
    raise TimeoutError("rang")


@contextmanager
def limited():
    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        yield
    finally:
        alarm(0)


def ends(source):
    try:
        with limited():
            exec(source)
    except TimeoutError as error:
        return str(error)
    except BaseException:
        return "swallowed"
    return TABLE[0]


def test_an_alarm_ends_a_sleep_and_a_call_that_holds_the_gil():
    calls = [partial(ends, source) for source in ("time.sleep(600)", "9**9**9**9", "pass")]
    assert off_main(*calls) == ["rang", "rang", 1]


def test_an_alarm_leaves_a_function_its_state():
    class Holder:
        def step(self):
            self.outcome = ends("time.sleep(600)")

    holder, seen, count = Holder(), [], 0

    def counts():
        nonlocal count
        count += ends("pass")

    async def awaited():
        return ends("while True: pass")

    *_, last = off_main(holder.step, lambda: seen.append(ends("pass")), counts, awaited)
    assert (holder.outcome, seen, count, last) == ("rang", [1], 1, "rang")


class Tally:
    seen = ()

    @staticmethod
    def count():
        Tally.seen += (1,)


def test_an_alarm_leaves_a_class_or_a_module_its_state():
    def draws():
        ends("pass")
        return numpy.random.rand()

    def counts():
        ends("pass")
        Tally.count()

    first, second, _ = off_main(draws, draws, counts)
    assert (first != second, Tally.seen) == (True, (1,))


def hangs(path, episode):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    path.write_text(str(os.getpid()))
    time.sleep(600)


def wait_until_gone(pid):
    try:
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)
    except psutil.NoSuchProcess:
        pass


def test_a_fork_is_killed_when_its_reward_times_out(tmp_path):
    (episode,) = scored(partial(hangs, tmp_path / "pid"), reward_timeout_s=2)
    assert "gave no result in 2 s" in str(episode.error)
    wait_until_gone(int((tmp_path / "pid").read_text()))


def test_no_process_outlives_its_parent():
    script = """
import asyncio, os, signal, time, psutil
from rollout.user_calls import call_user

def lazily():
    from math_verify import parse
    seen.append(parse("$1$") + parse("$2$"))

def hangs():
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    print(*(child.pid for child in psutil.Process(os.getppid()).children()), flush=True)
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(600)

seen = []
asyncio.run(call_user(lazily))
asyncio.run(call_user(hangs))
"""
    children = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE).stdout.split()
    assert len(children) == 2
    for child in children:
        wait_until_gone(int(child))
