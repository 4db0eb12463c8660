"""math-verify as a reward under the generate hook, which slime runs off the main thread."""

from importlib import import_module
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from math_verify import parse, verify

from rollout import Environment
from rollout.chat.chat_template import ChatTemplate
from specroll.slime.generation import EpisodeGenerator
from specroll.slime.settings import HOOKS, SlimeSettings
from tests.slime.launch import make_args
from tests.support.scripted_engine import ScriptedEngine

types = pytest.importorskip("slime.utils.types", reason="needs a checkout of slime on PYTHONPATH")

pytestmark = pytest.mark.slime

UNSET = """apply_chat_template apply_chat_template_kwargs rollout_max_context_len eval_reward_key"""


class Plain(Environment):
    def reward(self, episode):
        return verify(parse(episode.label), parse(episode.answer))


class Awaited(Environment):
    async def reward(self, episode):
        return Plain().reward(episode)


@pytest.mark.parametrize("environment", ["Plain", "Awaited"])
def test_math_verify_scores_slimes_samples(qwen3, environment):
    engine = ScriptedEngine(ChatTemplate(qwen3.model), lambda text: "It is $0.5$.")
    application = web.Application()
    application.router.add_post("/generate", engine._generate)
    application.router.add_get("/server_info", engine._server_info)
    args = make_args(qwen3, "", HOOKS, **dict.fromkeys(UNSET.split()))

    async def rewards():
        async with TestServer(application, host="127.0.0.1") as server:
            hooks = SimpleNamespace(
                settings=SlimeSettings(environment=f"{__name__}:{environment}"),
                engines=SimpleNamespace(
                    serving=[f"http://127.0.0.1:{server.port}"], admin_key=None
                ),
                functions=SimpleNamespace(abort_signal=lambda: None),
                rollouts=1,
                grammar_failures={},
            )
            generator = EpisodeGenerator(args, hooks)
            samples = [types.Sample(prompt="Halve 1.", label=label) for label in ("$1/2$", "$3$")]
            async with generator._open:
                return [(await generator.generate(sample, {})).reward for sample in samples]

    assert import_module("slime.utils.async_utils").run(rewards()) == [1, 0]
