"""Runs a rollout on a server in this process, for tests that must choose what the model writes."""

import asyncio
import inspect

from aiohttp import web
from aiohttp.test_utils import TestServer

from rollout import Prompt, RolloutManager, RolloutSettings


class ScriptedEngine:
    """Answers `reply(the text so far)`, which may be async. It keeps the sampling parameters."""

    def __init__(self, chat, reply=lambda text: "Yes.", **info):
        self.chat, self.reply, self.sampling = chat, reply, []
        self.info = {"version": "0.5.23", "max_req_input_len": 4096} | info

    async def _generate(self, request):
        body = await request.json()
        self.sampling.append(body["sampling_params"])
        text = self.reply(self.chat.decode(body["input_ids"]))
        tokens = self.chat.encode(await text if inspect.isawaitable(text) else text)
        rows = [[0.0, token, None] for token in [*tokens, self.chat.answer_end]]
        meta = {"output_token_logprobs": rows, "finish_reason": {"type": "stop"}}
        return web.json_response({"meta_info": meta})

    async def _server_info(self, request):
        return web.json_response(self.info)

    async def _rollout(self, manager, prompts):
        application = web.Application(client_max_size=2**24)
        application.router.add_post("/generate", self._generate)
        application.router.add_get("/server_info", self._server_info)
        async with TestServer(application, host="127.0.0.1") as server:
            return await manager.rollout([f"http://127.0.0.1:{server.port}"], prompts)

    def play(self, prompts=("Go",), **settings):
        names = settings.keys() & {"environment", "tools", "agent", "reward"}
        task = {name: settings.pop(name) for name in names}
        settings = RolloutSettings(**{"samples_per_prompt": 2} | settings)
        model = self.chat.tokenizer.name_or_path
        manager = RolloutManager(model, settings, **task)
        prompts = [one if isinstance(one, Prompt) else Prompt(one) for one in prompts]
        return [e for group in asyncio.run(self._rollout(manager, prompts)) for e in group]
