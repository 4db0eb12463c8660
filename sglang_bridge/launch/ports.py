"""Keeps an engine's ports free while it loads."""

import socket
from contextlib import ExitStack, suppress

from sglang_bridge.errors import EngineError

# Under DP attention, SGLang's processes talk to each other this far above the engine's port.
_DERIVED_OFFSETS = (13, *range(233, 240))
_ATTEMPTS = 100


def _hold(held: ExitStack, host: str, port: int) -> int:
    reservation = held.enter_context(socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((host, port))
    return int(reservation.getsockname()[1])


def reserve_ports(host: str, port: int) -> tuple[int, ExitStack]:
    """Returns `port`, or a free one for 0, with the sockets that reserve it until they are closed.

    They are bound but do not listen. The engine can still bind their ports, but no request for a
    free port gets one. Otherwise gloo could take one while the engine loads.
    """
    for _ in range(_ATTEMPTS):
        with ExitStack() as held:
            try:
                chosen = _hold(held, host, port)
            except OSError as error:
                raise EngineError(
                    f"Cannot use port {port}: {error.strerror}. Choose another."
                ) from None
            with suppress(OSError, OverflowError):
                for offset in _DERIVED_OFFSETS if port == 0 else ():
                    for address in {host, "127.0.0.1"}:
                        _hold(held, address, chosen + offset)
                return chosen, held.pop_all()
    raise EngineError(f"{host} has no range of free ports for an engine. Close other programs.")
