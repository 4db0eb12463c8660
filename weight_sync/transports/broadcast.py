"""The gloo and NCCL transport, which broadcasts tensors to an engine's ranks.

Each engine has a separate group with the trainer, so that it can fail alone.
"""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import urlsplit

import torch

from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError, NoAnswerError
from sglang_bridge.protocol import Backend, BroadcastBucket, JoinGroup, Role
from sglang_bridge.threads import in_daemon_thread
from sglang_bridge.weights.broadcast import Group, address_towards, open_rendezvous
from sglang_bridge.weights.tensors import Tensors, specs_of
from weight_sync.transports.base import LoadBucket, StreamingTransport

T = TypeVar("T")


def engine_host(url: str) -> str:
    return urlsplit(url).hostname or ""


async def _run_collective(
    client: EngineClient, request: Awaitable[object], work: Callable[[], T]
) -> T:
    """Runs the trainer's half of a collective, while `request` has the engine run its half."""
    outcome = in_daemon_thread(work)  # it may block forever if the engine hangs
    await request
    try:
        return await asyncio.wait_for(asyncio.wrap_future(outcome), client.deadline_s)
    except (RuntimeError, TimeoutError) as error:
        raise NoAnswerError(f"The broadcast to {client.url} failed: {error!r}") from None


class Sender:
    """The trainer's end of the broadcast group with one engine. It can outlast a sync."""

    def __init__(self, client: EngineClient, group: Group, device: torch.device) -> None:
        self._client = client
        self._group = group
        self._device = device
        self.join_request = group.join_request

    @classmethod
    async def connect(
        cls,
        client: EngineClient,
        backend: Backend,
        device: torch.device,
        ranks: int,
        request_join: Callable[[JoinGroup], Awaitable[object]],
    ) -> "Sender":
        """Creates a group with the engine's `ranks` ranks. `request_join` asks it to join."""
        peer, deadline_s = engine_host(client.url), client.deadline_s
        try:
            host = address_towards(peer)
            store, port = open_rendezvous(host, deadline_s)
        except (OSError, RuntimeError) as error:
            raise EngineError(
                f"Cannot listen for {client.url} to join a broadcast group: {error}"
            ) from None
        name = f"specroll-{uuid.uuid4().hex}"
        join_request = JoinGroup(
            group=name, backend=backend, host=host, port=port, deadline_s=deadline_s
        )
        group = await _run_collective(
            client,
            request_join(join_request),
            lambda: Group(join_request, store, 0, 1 + ranks, peer),
        )
        return cls(client, group, device)

    async def send(self, bucket: Tensors, request: Awaitable[object]) -> None:
        """Broadcasts a bucket, while `request` has the engine receive it."""
        tensors, device = list(bucket.values()), self._device
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()  # the thread uses another stream

        def work() -> None:
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                self._group.send(tensors, device)
            tensors.clear()

        await _run_collective(self._client, request, work)

    def close(self) -> None:
        self._group.abort()


@dataclass
class BroadcastTransport(StreamingTransport):
    """A transport that broadcasts each bucket to a paused engine."""

    sender: Sender

    async def send(self, role: Role, bucket: Tensors, load_bucket: LoadBucket) -> None:
        weight_bucket = BroadcastBucket(
            role=role, tensors=specs_of(bucket), group=self.sender.join_request.group
        )
        await self.sender.send(bucket, load_bucket(weight_bucket))
