"""A gloo or NCCL group of one trainer rank and one engine, apart from any default group."""

import os
import socket
from collections.abc import Iterable
from datetime import timedelta
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed
from torch import Tensor

from sglang_bridge.protocol import Backend, JoinGroup, TensorSpec
from sglang_bridge.weights.tensors import Tensors, dtype_named, raw_bytes

dist: Any = torch.distributed  # whose stubs lack the classes that make a group


def address_towards(host: str) -> str:
    """Returns this host's address on the route to `host`.

    It connects a UDP socket, which sends nothing.
    """
    found = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, kind) as route:
        route.connect(address)
        return str(route.getsockname()[0])


def open_rendezvous(host: str, deadline_s: float) -> tuple[Any, int]:
    """Starts a `TCPStore` on a free port, and returns the store and the port.

    It listens on `host` alone, whereas torch would listen on every interface.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    port, timeout = listener.getsockname()[1], timedelta(seconds=deadline_s)
    return dist.TCPStore(host, port, None, True, timeout, master_listen_fd=listener.detach()), port


def _make_process_group(
    kind: Backend, store: Any, rank: int, size: int, peer: str, wait: timedelta
) -> Any:
    if kind == "gloo":
        options = dist.ProcessGroupGloo._Options()
        options._timeout = wait
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=address_towards(peer))]
        return dist.ProcessGroupGloo(dist.PrefixStore("cpu/", store), rank, size, options)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = wait
    # By default NCCL's watchdog ends this process when its peer fails.
    with patch.dict(os.environ, TORCH_NCCL_ASYNC_ERROR_HANDLING="2"):
        return dist.ProcessGroupNCCL(dist.PrefixStore("cuda/", store), rank, size, options)


class Group:
    """One rank's end of a broadcast group, in which the trainer is rank 0.

    The constructor blocks until all ranks have joined. The store keys are those of SGLang's
    weight-update groups, so an engine without the plugin can join too.
    """

    def __init__(
        self, join_request: JoinGroup, store: Any, rank: int, size: int, peer: str
    ) -> None:
        self.join_request = join_request
        self._timeout = timedelta(seconds=join_request.deadline_s)
        self._store = dist.PrefixStore(
            f"{join_request.group}/", dist.PrefixStore(join_request.group, store)
        )
        self._group = _make_process_group(
            join_request.backend, self._store, rank, size, peer, self._timeout
        )

    @classmethod
    def join(cls, join_request: JoinGroup, rank: int, size: int) -> "Group":
        """Connects an engine rank to the trainer's store, and joins the group."""
        store = dist.TCPStore(
            join_request.host, join_request.port, timeout=timedelta(seconds=join_request.deadline_s)
        )
        return cls(join_request, store, rank, size, join_request.host)

    def _broadcast(self, tensor: Tensor) -> None:
        self._group.broadcast(raw_bytes(tensor), 0).wait(self._timeout)

    def send(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        """Broadcasts each tensor's bytes from the trainer. NCCL sends them from `device`."""
        for tensor in tensors:
            self._broadcast(tensor.to(device if self.join_request.backend == "nccl" else "cpu"))

    def receive(self, specs: Iterable[TensorSpec]) -> Tensors:
        """Allocates the tensors in `specs`, and fills them from the trainer's broadcasts."""
        device = "cuda" if self.join_request.backend == "nccl" else "cpu"
        tensors = {
            s.name: torch.empty(s.shape, dtype=dtype_named(s.dtype), device=device) for s in specs
        }
        for tensor in tensors.values():
            self._broadcast(tensor)
        return tensors

    def abort(self) -> None:
        """Aborts an NCCL group without waiting for a peer that may be gone."""
        if self.join_request.backend == "nccl":
            self._group.abort()
