"""A server for load and network faults, which answers with prepared tokens.

It calls a tool in the first turn. In the second it repeats a slice of the prompt, so that a reply
which reaches the wrong episode shows.
"""

import asyncio
import json
import resource
import socket
import subprocess
import sys
import urllib.request

from aiohttp import web


class StubEngine:
    """`script` is what its first requests get: a status, `"garbage"`, `"abort"` or a delay.

    Its first `busy` answers to /server_info lack the scheduler's state, as those of slime's can.
    """

    def __init__(self, call, stop, echo=(0, 0), *, held=False, script=(), overshoot=(), busy=0):
        plan = {"call": call, "stop": stop, "echo": echo, "held": held, "script": script}
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-I",
                __file__,
                json.dumps(plan | {"overshoot": overshoot, "busy": busy}),
            ],
            stdout=subprocess.PIPE,
            text=True,
        )
        self.url = f"http://127.0.0.1:{int(self._process.stdout.readline())}"

    def _get(self, route):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.url}/{route}") as reply:
            return json.load(reply)

    def requests(self):
        return self._get("requests")

    def release(self):
        self._get("release")

    def close(self):
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()


def _application(plan):
    released, seen, call = asyncio.Event(), [0], plan["call"]
    if not plan["held"]:
        released.set()

    async def generate(request):
        prompt = (await request.json())["input_ids"]
        seen[0] += 1
        step = plan["script"].pop(0) if plan["script"] else None
        await released.wait()
        if step == "garbage":
            return web.Response(text="<html>")
        if isinstance(step, int):
            return web.json_response({"error": {"message": "as scripted"}}, status=step)
        if isinstance(step, float):
            await asyncio.sleep(step)
        has_called = any(
            prompt[at : at + len(call)] == call
            for at, token in enumerate(prompt)
            if token == call[0]
        )
        tokens = prompt[slice(*plan["echo"])] if has_called else call
        tokens = [] if step == "abort" else [*tokens, plan["stop"], *plan["overshoot"]]
        meta = {
            "output_token_logprobs": [[0.0, token, None] for token in tokens],
            "finish_reason": {"type": "abort" if step == "abort" else "stop"},
            "weight_version": "1",
        }
        return web.json_response({"meta_info": meta})

    async def server_info(request):
        plan["busy"] -= 1
        states = [] if plan["busy"] >= 0 else [{"max_running_requests": 7}]
        info = {"version": "0.5.23", "max_req_input_len": 32768, "internal_states": states}
        return web.json_response(info)

    async def requests(request):
        return web.json_response(seen[0])

    async def release(request):
        released.set()
        return web.json_response(None)

    application = web.Application()
    application.router.add_post("/generate", generate)
    for handler in (server_info, requests, release):
        application.router.add_get(f"/{handler.__name__}", handler)
    return application


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    listener = socket.create_server(("127.0.0.1", 0), backlog=8192)
    print(listener.getsockname()[1], flush=True)
    web.run_app(_application(json.loads(sys.argv[1])), sock=listener, backlog=8192, print=None)
