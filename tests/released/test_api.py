"""What the manual promises to those who upgrade."""

import asyncio

import pytest

from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError
from specroll import load_config
from specroll.cli import QUICKSTART


def test_the_quickstarts_model_is_still_a_name_that_transformers_takes():
    assert load_config(QUICKSTART).model == "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_released_plugin_is_asked_in_its_words_and_named_as_incompatible(monkeypatch):
    async def released_plugin(client, query):
        assert query.model_dump() == {"ask": "handshake"}
        return {"version": 1, "sglang_version": "0.5.23", "failed_hooks": []}

    monkeypatch.setattr(EngineClient, "_ask", released_plugin)
    with pytest.raises(EngineError, match=r"protocol 1, .* Install this version of specroll"):
        asyncio.run(EngineClient("http://127.0.0.1:1").handshake())
