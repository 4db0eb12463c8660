import asyncio
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from draft import VocabMap
from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError, EngineRefusalError
from tests.support.stock_client import ROUTES
from tests.support.tiny import log_probs, perturb
from weight_sync import WeightSync


def with_new_map(draft):
    """The same draft, with its head's rows and its map rotated together."""
    head = draft.weights["lm_head.weight"].roll(7, 0)
    vocab = VocabMap(draft.vocab.token_ids.roll(7), draft.vocab.target_size)
    return replace(draft, weights={**draft.weights, "lm_head.weight": head}, vocab=vocab)


def test_a_default_target_push_kills_stock_sglang(tiny, start_engine):
    engine = start_engine(tiny, plugin=False)
    with pytest.raises(EngineError, match="did not answer"):
        engine.push_stock(dict(tiny.load().named_parameters()))
    assert "llama_eagle3.py" in engine.log.read_text()  # it died in the draft's loader


@pytest.mark.parametrize("route", ROUTES)
def test_a_default_target_push_leaves_the_draft_untouched(tiny, start_engine, route, tmp_path):
    engine, policy = start_engine(tiny), perturb(tiny.load(), 0.002)
    before = engine.holdings()

    route(engine, policy, tmp_path)

    after = engine.holdings()
    assert after.draft == before.draft
    assert not set(after.target.digests) & set(before.target.digests)
    prompt, reply = tiny.prompts()[0], engine.greedy()[0]
    assert reply.log_probs == pytest.approx(log_probs(policy, prompt, reply.tokens), abs=1e-4)
    assert engine.accept_length() > 2


@pytest.mark.parametrize("route", ["ours", "stock"])
def test_a_draft_with_a_new_map_keeps_its_accept_length(tiny, start_engine, route):
    engine, draft = start_engine(tiny), with_new_map(tiny.load_draft())
    before, healthy = engine.holdings(), engine.accept_length()

    if route == "ours":
        asyncio.run(WeightSync([engine.url]).sync(draft=draft))
    else:
        engine.push_stock(draft.tensors(), selector="draft")

    after = engine.holdings()
    changed = {shard.name for shard, _ in set(after.draft.digests) - set(before.draft.digests)}
    assert changed == {"d2t", "lm_head.weight"}
    assert after.target == before.target
    assert engine.accept_length() == healthy > 2


def test_a_new_map_ruins_the_draft_on_stock_sglang(qwen3, start_engine):
    engine = start_engine(qwen3, plugin=False)
    assert engine.accept_length() > 2
    engine.push_stock(with_new_map(qwen3.load_draft()).tensors(), selector="draft")
    assert engine.accept_length() < 1.2


@pytest.mark.parametrize("d2t", [torch.full((96,), 300), torch.zeros(95, dtype=torch.long)])
def test_a_bad_map_from_another_client_does_not_go_live(qwen3, start_engine, d2t):
    engine = start_engine(qwen3)
    before = engine.holdings()
    with pytest.raises(EngineRefusalError, match="The old map stays"):
        engine.push_stock({"d2t": d2t}, selector="draft")
    assert engine.holdings() == before


def test_an_eagle3_draft_under_the_eagle_algorithm_is_refused_at_start(qwen3, start_engine):
    flags = ("--speculative-algorithm", "EAGLE")
    assert start_engine(qwen3, extra_flags=flags, plugin=False).accept_length() < 1.5
    with pytest.raises(EngineError, match="Use --speculative-algorithm EAGLE3"):
        start_engine(qwen3, extra_flags=flags)


def test_the_handshake_names_a_missing_plugin(qwen3, start_engine):
    with pytest.raises(EngineError, match="without the specroll plugin"):
        asyncio.run(start_engine(qwen3, plugin=False).client.handshake())


@pytest.mark.parametrize("key", [None, "another-key"])
def test_the_plugin_is_behind_sglangs_admin_key(engine, key):
    stranger = EngineClient(engine.url, key)
    for call in (stranger.holdings(), stranger.push("target", engine.tiny.model)):
        with pytest.raises(EngineError, match="SPECROLL_ADMIN_KEY must hold it"):
            asyncio.run(call)
    assert engine.client.admin_key not in engine.log.read_text()


def refusal(engine, role, path):
    async def push():
        async with engine.client.updating():
            with pytest.raises(EngineRefusalError) as refused:
                await engine.client.push(role, path)
        return str(refused.value)

    before = engine.holdings()
    message = asyncio.run(push())
    assert engine.holdings() == before
    return message


@pytest.mark.parametrize(
    ("name", "tensor", "reason"),
    [
        ("midlayer.mlp.down_proj.weight", torch.ones(64, 120), "down_proj.weight has shape"),
        ("embed_tokens.weight", torch.ones(333, 64), "no tensor of its own named embed_tokens"),
        ("norm.weight", None, "missing, the first being norm.weight"),
        ("norm.weight", torch.full((64,), torch.nan), "norm.weight holds NaN"),
        ("d2t", torch.full((96,), 300), "leads outside"),
        ("d2t", -torch.arange(96), "two draft ids"),
    ],
)
def test_a_bad_push_is_refused_before_any_byte_is_written(engine, name, tensor, reason):
    tensors = with_new_map(engine.tiny.load_draft()).tensors() | {name: tensor}
    path = Path(asyncio.run(engine.client.handshake()).staging_dir) / "bad.safetensors"
    save_file({key: value for key, value in tensors.items() if value is not None}, path)
    assert reason in refusal(engine, "draft", path)


def test_only_files_in_the_staging_folder_are_read(engine):
    outside = engine.tiny.model / "model.safetensors"
    link = Path(asyncio.run(engine.client.handshake()).staging_dir) / "link.safetensors"
    link.symlink_to(outside)
    assert "is outside" in refusal(engine, "target", outside)
    assert "is outside" in refusal(engine, "target", link)
