"""A gloo or NCCL group of one trainer rank and some engines, apart from any default group."""

import socket
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from sglang_bridge.environment import variables_set
from sglang_bridge.protocol import Backend, JoinGroup, TensorSpec
from sglang_bridge.threads import in_daemon_thread
from sglang_bridge.weights import packing
from sglang_bridge.weights.tensors import Tensors, raw_bytes

dist: Any = torch.distributed  # whose stubs lack the classes that make a group
_RELAY_BYTES = 4 * 2**20
_CONNECT_DEADLINE_S = 60.0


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


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Makes a GPU the current one, which each new thread has to do for itself."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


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
    with variables_set({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}):
        return dist.ProcessGroupNCCL(dist.PrefixStore("cuda/", store), rank, size, options)


class Group:
    """One rank's end of a broadcast group, in which the trainer is rank 0.

    With gloo, the constructor blocks until all ranks have joined. The store keys are those of
    SGLang's weight-update groups, so an engine without the plugin can join too.
    """

    def __init__(self, join_request: JoinGroup, store: Any, rank: int, peer: str) -> None:
        self.join_request = join_request
        self._rank = rank
        self._buffer: Tensor | None = None
        self._timeout = timedelta(seconds=join_request.deadline_s)
        self._store = dist.PrefixStore(
            f"{join_request.group}/", dist.PrefixStore(join_request.group, store)
        )
        self._group = _make_process_group(
            join_request.backend, self._store, rank, join_request.size, peer, self._timeout
        )

    @classmethod
    def join(cls, join_request: JoinGroup, engine_rank: int) -> "Group":
        """Connects an engine rank to the trainer's store, and joins the group."""
        store = dist.TCPStore(
            join_request.host, join_request.port, timeout=timedelta(seconds=join_request.deadline_s)
        )
        group = cls(join_request, store, join_request.first_rank + engine_rank, join_request.host)
        if join_request.backend == "nccl":
            group.connect(torch.device("cuda", torch.cuda.current_device()))
        return group

    def connect(self, device: torch.device) -> None:
        """Has NCCL connect the ranks, by broadcasting a byte. Every rank must call it.

        NCCL connects inside its first collective, and waits there for a missing rank without end.
        Torch's non-blocking mode waits for half an hour, and blocks `abort` meanwhile. So the
        collective runs in a thread that can be left behind.
        """

        def broadcast() -> None:
            with on_device(device):
                self._wait([self._group.broadcast(torch.zeros(1, device=device).byte(), 0)])

        deadline_s = min(self.join_request.deadline_s, _CONNECT_DEADLINE_S)
        connecting = in_daemon_thread(broadcast)
        try:
            connecting.result(deadline_s)
        except TimeoutError:
            connecting.add_done_callback(lambda _: self.abort())
            raise TimeoutError(f"NCCL did not connect all ranks in {deadline_s:g} s") from None
        except RuntimeError:
            in_daemon_thread(self.abort)
            raise

    def _wait(self, works: Iterable[Any]) -> None:
        for work in list(works):  # all are queued before the first wait
            work.wait(self._timeout)

    def _relay(self, tensors: Tensors) -> None:
        """Passes bytes from each rank to the next. Gloo's broadcast has rank 0 send many copies."""
        raw = (raw_bytes(tensor).cpu() for tensor in tensors.values() if tensor.numel())
        pieces = list(enumerate(piece for data in raw for piece in data.split(_RELAY_BYTES)))
        before, after = self._rank - 1, self._rank + 1
        arrivals = [self._group.recv([piece], before, tag) for tag, piece in pieces if before >= 0]
        departures = []
        for tag, piece in pieces:
            self._wait(arrivals[tag : tag + 1])
            if after < self.join_request.size:
                departures.append(self._group.send([piece], after, tag))
        self._wait(departures)

    def send(self, tensors: Tensors, device: torch.device) -> None:
        """Sends a bucket from the trainer to all ranks, once. NCCL sends it from `device`."""
        if self.join_request.backend == "nccl":
            self._wait([self._group.broadcast(packing.pack(tensors, device), 0)])
        else:
            self._relay(tensors)

    def send_each(self, tensors: Tensors, device: torch.device) -> None:
        """Broadcasts tensors one by one, as an engine without the plugin expects them."""
        place = device if self.join_request.backend == "nccl" else "cpu"
        self._wait(self._group.broadcast(raw_bytes(t.to(place)), 0) for t in tensors.values())

    def receive(self, specs: Sequence[TensorSpec]) -> Tensors:
        """Receives what the trainer gave to `send`. The next call overwrites the tensors."""
        size, is_nccl = packing.packed_size(specs), self.join_request.backend == "nccl"
        if self._buffer is None or len(self._buffer) < size:
            self._buffer = None  # first, so that both never exist at once
            self._buffer = torch.empty(size, dtype=torch.uint8, device="cuda" if is_nccl else "cpu")
        tensors = packing.views(self._buffer, specs)
        if is_nccl:
            self._wait([self._group.broadcast(self._buffer[:size], 0)])
        else:
            self._relay(tensors)
        return tensors

    def release_gpu_buffer(self) -> None:
        """A host buffer stays for the next push, whose pause new pages would lengthen."""
        if self.join_request.backend == "nccl":
            self._buffer = None

    def abort(self) -> None:
        """Aborts an NCCL group without waiting for a peer that may be gone."""
        if self.join_request.backend == "nccl":
            self._group.abort()
