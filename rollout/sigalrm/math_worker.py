"""The program of a process that runs math-verify's steps. It imports nothing else of ours."""

import faulthandler
import io
import os
import pickle
import signal
import sys
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

from ray import cloudpickle

_GRACE_S = 2.0


class _Pickler(cloudpickle.CloudPickler):
    """Copies SymPy's expressions as they are. Their own pickles would evaluate 9^9^9^9."""

    def reducer_override(self, value: Any) -> Any:
        basic = sys.modules["sympy"].Basic
        if not isinstance(value, basic) or value.is_Atom or not value.args:
            return super().reducer_override(value)  # type: ignore[no-untyped-call]
        state = object.__getstate__(value)
        own, slots = state if isinstance(state, tuple) else (state, {})
        attributes = {name: held for name, held in slots.items() if name not in basic.__slots__}
        return basic.__new__, (type(value), *value._args), attributes | (own or {})


def dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)  # type: ignore[no-untyped-call]
    return buffer.getvalue()


def _answer(request: bytes, nowhere: int) -> bytes:
    """Returns the step's value and its error, pickled."""
    seconds, step = pickle.loads(request)
    timed = sys.modules["math_verify.utils"].timeout(seconds)(step)
    # Some C calls ignore signals. This watchdog needs no signal, no GIL and no living parent.
    faulthandler.dump_traceback_later(seconds + _GRACE_S, exit=True, file=nowhere)
    outcome: tuple[Any, BaseException | None]
    try:
        outcome = timed(), None
    except BaseException as error:
        outcome = None, error
    faulthandler.cancel_dump_traceback_later()
    return dumps(outcome)


def _serve(parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's
    import_module("math_verify")
    nowhere = os.open(os.devnull, os.O_WRONLY)
    with suppress(EOFError, OSError):
        parent.send_bytes(b"")
        while True:
            request = parent.recv_bytes()
            try:
                reply = _answer(request, nowhere)
            except Exception as error:
                reply = pickle.dumps(repr(error))
            parent.send_bytes(reply)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
