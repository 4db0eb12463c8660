"""The gloo and NCCL transport, which sends each bucket once for many engines.

Engines share a group with the trainer. If a shared broadcast fails, each engine gets that bucket in
a group of its own, so that the one at fault fails alone.
"""

import asyncio
import logging
import uuid
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeVar
from urllib.parse import urlsplit

import torch

from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError, EngineRefusalError, NoAnswerError
from sglang_bridge.protocol import Backend, BroadcastBucket, Done, JoinGroup, Role
from sglang_bridge.threads import in_daemon_thread
from sglang_bridge.weights.broadcast import Group, address_towards, on_device, open_rendezvous
from sglang_bridge.weights.tensors import Tensors, specs_of
from weight_sync.transports.base import LoadBucket, Transport

T = TypeVar("T")
_log = logging.getLogger(__name__)

_PATIENCE_S: dict[Backend, float] = {"gloo": 15.0, "nccl": 60.0}  # NCCL is slow to connect
_MAX_FAILURES = 2


class JoinError(EngineRefusalError):
    """An engine is alive, and could not join a broadcast group."""


def engine_host(url: str) -> str:
    return urlsplit(url).hostname or ""


def _own_address(client: EngineClient) -> str:
    try:
        return address_towards(engine_host(client.url))
    except OSError as error:
        raise EngineError(f"There is no route to {client.url}: {error}") from None


async def _finish(outcome: Future[T], client: EngineClient) -> T:
    """Waits for the trainer's half of a collective, whose other half the engine has done."""
    try:
        return await asyncio.wait_for(asyncio.wrap_future(outcome), client.deadline_s)
    except (RuntimeError, TimeoutError) as error:
        raise NoAnswerError(f"The broadcast to {client.url} failed: {error!r}") from None


def _abort_if_made(outcome: Future[Group]) -> None:
    if not outcome.exception():
        in_daemon_thread(outcome.result().abort)


class Sender:
    """The trainer's end of a broadcast group. It can outlast a sync."""

    def __init__(self, group: Group, urls: frozenset[str]) -> None:
        self._group: Group | None = group
        self.urls = urls
        self.name, self.backend = group.join_request.group, group.join_request.backend

    @classmethod
    async def connect(
        cls,
        members: Sequence[tuple[EngineClient, int]],
        backend: Backend,
        deadline_s: float,
        request_join: Callable[[EngineClient, JoinGroup], Awaitable[object]],
        connect_from: torch.device | None = None,
    ) -> "Sender":
        """Creates a group with engines, each given with its number of ranks.

        With `connect_from`, it calls `Group.connect` on that GPU, as the plugin does for NCCL.
        """
        first = members[0][0]
        host = _own_address(first)
        try:
            store, port = open_rendezvous(host, deadline_s)
        except (OSError, RuntimeError) as error:
            raise EngineError(
                f"Cannot listen for {first.url} to join a broadcast group: {error}"
            ) from None
        *starts, size = accumulate((ranks for _, ranks in members), initial=1)
        name = f"specroll-{uuid.uuid4().hex}"
        join = JoinGroup(
            group=name, backend=backend, host=host, port=port, deadline_s=deadline_s, size=size
        )

        def make_group() -> Group:
            group = Group(join, store, 0, engine_host(first.url))
            if connect_from:
                group.connect(connect_from)
            return group

        outcome = in_daemon_thread(make_group)  # which may block forever if an engine hangs
        joining = [
            asyncio.ensure_future(request_join(client, join.model_copy(update={"first_rank": at})))
            for (client, _), at in zip(members, starts, strict=True)
        ]
        try:
            await asyncio.gather(*joining)
        except BaseException:
            outcome.add_done_callback(_abort_if_made)
            raise
        finally:
            for request in joining:
                request.cancel()
        return cls(await _finish(outcome, first), frozenset(client.url for client, _ in members))

    @property
    def is_open(self) -> bool:
        return self._group is not None

    def start(self, bucket: Tensors, device: torch.device, *, stock: bool = False) -> Future[None]:
        """Starts to send a bucket. `stock` is for an engine without the plugin."""
        assert self._group
        tensors, send = dict(bucket), self._group.send_each if stock else self._group.send
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()  # the thread uses another stream

        def work() -> None:
            with on_device(device):
                send(tensors, device)
            tensors.clear()

        return in_daemon_thread(work)

    async def send_to_stock(
        self,
        client: EngineClient,
        bucket: Tensors,
        device: torch.device,
        request: Awaitable[object],
    ) -> None:
        """Broadcasts a bucket, while `request` has an engine without the plugin receive it."""
        outcome = self.start(bucket, device, stock=True)
        await request
        await _finish(outcome, client)

    def close(self) -> None:
        if self._group:
            self._group.abort()
        self._group = None


async def _ask_to_join(client: EngineClient, join: JoinGroup) -> None:
    try:
        await client.ask(join, Done)
    except EngineRefusalError as error:
        raise JoinError(str(error)) from None


class Groups:
    """The groups that a trainer has with its engines. An engine is in one at a time."""

    def __init__(self) -> None:
        self._senders: dict[str, Sender] = {}
        self._failures: Counter[frozenset[str]] = Counter()

    def leave(self, url: str) -> None:
        """Closes the group that an engine is in. Its other members will get a new one."""
        if sender := self._senders.pop(url, None):
            sender.close()

    def check(self, url: str, group: str | None, backend: Backend) -> None:
        """Closes an engine's group, unless that is the `group` which it reports to be in."""
        if (sender := self._senders.get(url)) and (sender.name, sender.backend) != (group, backend):
            self.leave(url)

    async def sender_for(self, members: Sequence["BroadcastTransport"]) -> Sender:
        """Returns a group of exactly these engines, which is made if there is none."""
        first, urls = members[0], frozenset(member.client.url for member in members)
        sender = self._senders.get(first.client.url)
        if sender and sender.is_open and sender.urls == urls:
            return sender
        for url in urls:
            self.leave(url)
        deadline_s = first.client.deadline_s
        if len(members) > 1:  # the others must give up on a silent member in time to be served
            deadline_s = min(_PATIENCE_S[first.backend], deadline_s / 3)
        engines = [(member.client, member.ranks) for member in members]
        gpu = first.device if first.backend == "nccl" else None
        sender = await Sender.connect(engines, first.backend, deadline_s, _ask_to_join, gpu)
        self._senders |= dict.fromkeys(urls, sender)
        return sender

    def blame(self, urls: frozenset[str], error: EngineError) -> None:
        """Records that a shared group failed. One that keeps failing is not tried again."""
        self._failures[urls] += 1
        if self._failures[urls] == _MAX_FAILURES:
            _log.warning(
                "A shared broadcast failed again, so each engine now gets its own copy. Check "
                "that the engines can reach each other. %s",
                error,
            )

    def absolve(self, urls: frozenset[str]) -> None:
        """Records that a shared group has worked."""
        del self._failures[urls]

    async def share(self, transports: Sequence["BroadcastTransport"]) -> None:
        """Has the engines that can be in one group get the next bucket in a single broadcast."""
        alike = defaultdict(list)
        for transport in transports:
            transport.shared = None
            with suppress(EngineError):  # which its own broadcast reports
                alike[transport.backend, _own_address(transport.client)].append(transport)
        for members in alike.values():
            urls = frozenset(member.client.url for member in members)
            if len(members) > 1 and self._failures[urls] < _MAX_FAILURES:
                try:
                    shared = _SharedBroadcast(await self.sender_for(members))
                except EngineError as error:
                    self.blame(urls, error)
                    continue
                for member in members:
                    member.shared = shared


@dataclass
class _SharedBroadcast:
    """One bucket on its way to a group of several engines."""

    sender: Sender
    outcome: Future[None] | None = None
    has_failed: bool = False
    loaded: int = 0


@dataclass
class BroadcastTransport(Transport):
    """A transport that broadcasts each bucket to a paused engine."""

    client: EngineClient
    ranks: int
    backend: Backend
    device: torch.device
    groups: Groups
    shared: _SharedBroadcast | None = None

    async def _takes_shared(
        self, bucket: Tensors, load: Callable[[Sender], Awaitable[object]]
    ) -> bool:
        """Has the engine load the shared broadcast, and returns whether that worked."""
        shared, self.shared = self.shared, None
        if shared is None or not shared.sender.is_open:
            return False
        shared.outcome = shared.outcome or shared.sender.start(bucket, self.device)
        try:
            await load(shared.sender)
        except EngineRefusalError as error:  # which may be another member's fault
            if not shared.has_failed:
                shared.has_failed = True
                self.groups.blame(shared.sender.urls, error)
            return False
        shared.loaded += 1
        if shared.loaded == len(shared.sender.urls):
            self.groups.absolve(shared.sender.urls)
            await _finish(shared.outcome, self.client)
        return True

    async def send(self, role: Role, bucket: Tensors, load_bucket: LoadBucket) -> None:
        def load(sender: Sender) -> Awaitable[object]:
            specs = specs_of(bucket)
            return load_bucket(BroadcastBucket(role=role, tensors=specs, group=sender.name))

        if not await self._takes_shared(bucket, load):
            sender = await self.groups.sender_for([self])
            outcome = sender.start(bucket, self.device)
            await load(sender)
            await _finish(outcome, self.client)
