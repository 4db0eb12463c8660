"""Keeps a rehearsal's sockets on loopback, and gives its driver a private Ray instance."""

import ipaddress
import logging
import os
import socket
import sys
from pathlib import Path
from typing import Any

from specroll.rehearsal.cpu.import_hooks import After

RAY_FOLDER_VARIABLE = "SPECROLL_REHEARSAL_RAY_FOLDER"
_ON_LOOPBACK = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
PRETENDED_GPUS = 8


def is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host in ("", "localhost")
    return address.is_loopback or address.is_unspecified


def _refuse_other_hosts(event: str, args: tuple[Any, ...]) -> None:
    """An audit hook. A lookup counts too, since it would ask a name server."""
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        host = args[1][0] if isinstance(args[1], tuple) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    if isinstance(host, str | bytes) and not is_local(name := os.fsdecode(host)):
        raise socket.gaierror(f"A rehearsal talks only to loopback, and not to {name}")


def keep_to_loopback() -> None:
    """Refuses Python's connections to other hosts, and binds its servers to loopback."""
    sys.addaudithook(_refuse_other_hosts)
    bind = socket.socket.bind

    def bind_to_loopback(self: socket.socket, address: Any) -> None:
        if isinstance(address, tuple) and address[0] in _ON_LOOPBACK:
            host = "::" if self.family == socket.AF_INET6 else address[0]
            address = (_ON_LOOPBACK[host], *address[1:])
        bind(self, address)

    setattr(socket.socket, "bind", bind_to_loopback)  # noqa: B010


def _stores_on_loopback(rendezvous: Any) -> None:
    """Gives torch's TCPStore a socket, since by itself it listens on every interface."""
    make_store = rendezvous.TCPStore

    def store(**options: Any) -> Any:
        if options.get("is_master"):
            listener = socket.create_server(("127.0.0.1", options["port"]))
            options["master_listen_fd"] = listener.detach()
        return make_store(**options)

    rendezvous.TCPStore = store


def _private_ray(ray: Any) -> None:
    """Makes the driver's `ray.init`, explicit or not, start an instance with pretended GPUs."""
    init = ray.init

    def init_private(*_: Any, **options: Any) -> None:
        from sglang_bridge.launch.ray_instance import start_private

        ray.init = init
        start_private(
            Path(os.environ[RAY_FOLDER_VARIABLE]),
            num_cpus=2 * PRETENDED_GPUS,
            num_gpus=PRETENDED_GPUS,
            log_to_driver=True,
            logging_level=logging.WARNING,
            runtime_env=options.get("runtime_env"),
            # Each idle worker would cost an import of Ray.
            _system_config={"enable_worker_prestart": False, "prestart_worker_first_driver": False},
        )

    ray.init = init_private


AFTER_IMPORT: After = {"torch.distributed.rendezvous": _stores_on_loopback, "ray": _private_ray}
