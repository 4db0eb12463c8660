"""A running engine as the tests drive it."""

import asyncio
import time
from contextlib import contextmanager
from functools import partial
from urllib.parse import urlsplit

import psutil
import pytest

from draft.kinds import DEFAULT, MTP
from sglang_bridge.client import EngineClient
from sglang_bridge.errors import NoAnswerError
from sglang_bridge.launch.process import EngineProcess, spawn_server
from sglang_bridge.launch.spec import EngineSpec
from sglang_bridge.lossy_flags import flags_allow_rejection
from sglang_bridge.probe import Probe, reading
from specroll.config.settings import DraftingSettings
from tests.support import needs
from tests.support.forking import ForkedServer
from tests.support.stock_client import StockClient
from tests.support.tiny import log_probs
from weight_sync import WeightSync

ADMIN_KEY = "key-for-these-tests"


class Engine:
    """`setup` is called in the engine's process before SGLang starts.

    `spec` has fields of `EngineSpec`, `lookup`, and the `engine` settings that say how to draft.
    """

    def __init__(self, tiny, log, *, plugin=True, setup=None, port=0, mtp=False, **spec):
        needs.require("engine")
        started = time.monotonic()
        spec = {"model": tiny.model, "draft": tiny.draft, "device": "cpu", "seed": 0} | spec
        drafting = {name: spec.pop(name) for name in DraftingSettings.model_fields if name in spec}
        spec["reproducible"] = drafting.get("reproducible", False)
        spec.setdefault("kind", MTP if mtp else DEFAULT)
        may_sample = plugin and flags_allow_rejection(spec.get("extra_flags", ()))
        wanted = {"lookup": spec.pop("lookup", True), "may_sample": may_sample}
        spec.setdefault("drafting", DraftingSettings(**drafting).drafting(spec["kind"], **wanted))
        self.spec = EngineSpec(**{"admin_key": ADMIN_KEY} | spec)
        self.tiny = tiny
        self.log = log
        forked = partial(ForkedServer, plugin=plugin, setup=setup)
        spawn = forked if self.spec.device == "cpu" else spawn_server
        self.process = EngineProcess(self.spec, log, port, spawn)
        self.url = self.process.wait_until_ready()
        needs.start_seconds.append(time.monotonic() - started)
        self.port = urlsplit(self.url).port
        self.client = EngineClient(self.url, ADMIN_KEY)
        self.stock = StockClient(self.client, self.spec.tensor_parallel)

    def close(self):
        self.process.close()

    def children(self):
        return psutil.Process(self.process._server.pid).children()

    def processes(self):
        return [psutil.Process(self.process._server.pid), *self.children()]

    @contextmanager
    def frozen(self):
        """Its schedulers stop, while its HTTP server goes on accepting requests."""
        schedulers = self.children()
        for process in schedulers:
            process.suspend()
        try:
            yield
        finally:
            for process in schedulers:
                process.resume()

    def generate(self, prompts, **sampling):
        async def together():
            return await asyncio.gather(*(self.client.generate(p, **sampling) for p in prompts))

        return asyncio.run(together())

    def greedy(self, new_tokens=24):
        options = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        return self.generate(self.tiny.prompts(), **options)

    def accept_length(self, new_tokens=16):
        replies = asyncio.run(Probe(self.tiny.prompts(), new_tokens).run(self.client))
        return reading(replies).accept_length

    def handshake(self):
        return asyncio.run(self.client.handshake())

    def weight_digests(self):
        """For each role, a set of (shard, digest)."""
        layouts, held = (
            asyncio.run(self.client.layouts()),
            asyncio.run(self.client.weight_digests()),
        )
        return {
            role: set(zip(layout.shards, held.roles[role].shards, strict=True))
            for role, layout in layouts.items()
        }

    def push_stock(self, tensors, **fields):
        with self.stock.session():
            self.stock.send_list(tensors, **fields)

    def assert_serves(self, policy, version=None):
        prompt = self.tiny.prompts()[0]
        (reply,) = self.generate([prompt], temperature=0, max_new_tokens=8, ignore_eos=True)
        assert reply.log_probs == pytest.approx(log_probs(policy, prompt, reply.tokens), abs=1e-4)
        assert version in (None, reply.weight_version)

    def assert_serves_nothing(self):
        body = {"input_ids": [1], "sampling_params": {"max_new_tokens": 1}}
        with pytest.raises(NoAnswerError, match="did not answer within"):
            asyncio.run(self.client.with_timeout(2).post("generate", body))


def sync(*engines, target=None, draft=None, version=None, **options):
    weights = WeightSync([engine.url for engine in engines], **options)
    return asyncio.run(weights.sync(target=target, draft=draft, version=version))


def changed(before, after):
    return {shard.name for shard, _ in after - before}
