"""A running engine as the tests drive it."""

import asyncio
import base64
import pickle
from functools import partial

from sglang_bridge.client import EngineClient
from sglang_bridge.launch import EngineProcess
from sglang_bridge.probe import Probe
from sglang_bridge.spec import EngineSpec
from tests.support.forking import ForkedServer

ADMIN_KEY = "key-for-these-tests"


class Engine:
    def __init__(self, tiny, log, *, plugin=True, exact_sampling=True, **spec):
        spec = {"model": tiny.model, "draft": tiny.draft, "device": "cpu", "seed": 0} | spec
        self.spec = EngineSpec(**spec, admin_key=ADMIN_KEY)
        self.tiny = tiny
        self.log = log
        spawn = partial(ForkedServer, plugin=plugin, exact_sampling=exact_sampling)
        self.process = EngineProcess(self.spec, log, spawn=spawn)
        self.url = self.process.wait_until_ready()
        self.client = EngineClient(self.url, ADMIN_KEY)

    def close(self):
        self.process.close()

    def generate(self, prompts, **sampling):
        async def together():
            return await asyncio.gather(*(self.client.generate(p, **sampling) for p in prompts))

        return asyncio.run(together())

    def greedy(self, new_tokens=24):
        options = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        return self.generate(self.tiny.prompts(), **options)

    def accept_length(self):
        return asyncio.run(Probe(self.tiny.prompts()).measure(self.client)).accept_length

    def holdings(self):
        return asyncio.run(self.client.holdings())

    def update(self, route, body):
        """An update as a client that knows nothing of specroll sends it."""

        async def send():
            async with self.client.updating():
                await self.client.post(route, body)

        asyncio.run(send())

    def push_stock(self, tensors, **fields):
        payload = pickle.dumps([(name, t.detach().clone()) for name, t in tensors.items()])
        ranks = [base64.b64encode(payload).decode()] * self.spec.tensor_parallel
        self.update("update_weights_from_tensor", {"serialized_named_tensors": ranks, **fields})
