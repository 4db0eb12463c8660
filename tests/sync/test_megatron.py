"""After a sync from a sharded GPTModel, the engine's log-probs are the trainer's."""

import asyncio

import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig

from tests.support.families import checkpoint, model_of, mtp_checkpoint
from tests.support.tiny import MOE, Tiny, new_model
from tests.support.trainers import on_ranks
from weight_sync import SourceError, Verdict, WeightSync

TOKENS = [(37 * i) % 333 for i in range(1, 25)]


def train_and_sync(url, model, parallelism, engine_names, transport):
    from tests.support import megatron

    hf = AutoConfig.from_pretrained(model)
    chunks = megatron.build(hf, **parallelism)
    megatron.randomise(chunks)
    expected = megatron.log_probs(chunks, TOKENS, hf.vocab_size)
    if engine_names:
        megatron.rename_as_transformer_engine(chunks)
        chunks = [torch.nn.ModuleDict({"module": chunk}) for chunk in chunks]  # as wrappers nest it
    weights = WeightSync([url], transport=transport, bucket_bytes=200_000)
    target = chunks if len(chunks) > 1 else chunks[0]
    (report,) = asyncio.run(weights.sync(target=target, version=1))
    return report.verdict, weights.serving, expected


def engines_log_probs(engine):
    body = {"input_ids": TOKENS, "sampling_params": {"max_new_tokens": 1}}
    reply = engine.stock.post("generate", body | {"return_logprob": True, "logprob_start_len": 0})
    return [log_prob for log_prob, *_ in reply["meta_info"]["input_token_logprobs"][1:]]


@pytest.mark.parametrize(
    ("model_type", "tied", "parallelism", "engine_names", "transport"),
    [
        ("llama", True, {"tp": 2, "pp": 2}, False, "file"),
        ("qwen2", False, {"tp": 2, "pp": 2, "chunks": 2}, True, "file"),
        ("qwen3", False, {"tp": 2, "pp": 2}, False, "gloo"),
        ("qwen3", True, {"tp": 2, "pp": 1}, True, "file"),
        pytest.param(
            *("qwen3_moe", False, {"tp": 2, "pp": 2, "ep": 2, "etp": 1}, True, "file"),
            marks=pytest.mark.essential,
        ),
        ("qwen3_moe", False, {"tp": 2, "pp": 1, "ep": 2, "etp": 2}, False, "gloo"),
    ],
)
def test_the_engine_equals_the_trainer(
    start_engine, tmp_path, model_type, tied, parallelism, engine_names, transport
):
    model = new_model(model_type, tied=tied, **(MOE if "ep" in parallelism else {}))
    engine = start_engine(Tiny.untrained(tmp_path / "model", model))
    before = engines_log_probs(engine)

    ranks = on_ranks(
        4, train_and_sync, engine.url, engine.tiny.model, parallelism, engine_names, transport
    )

    assert [rank[:2] for rank in ranks] == [(Verdict.VERIFIED, [engine.url])] * 4
    assert engines_log_probs(engine) == pytest.approx(ranks[-1][2], abs=1e-4)
    assert before != pytest.approx(ranks[-1][2], abs=0.1)


def sync_shared_experts(url, model, ep):
    from tests.support import megatron

    hf = AutoConfig.from_pretrained(model)
    chunks = megatron.build_with_shared_experts(hf, tp=2, ep=ep)
    megatron.randomise(chunks)
    (report,) = asyncio.run(WeightSync([url]).sync(target=chunks))
    return report.verdict, report.synced_draft, megatron.log_probs(chunks, TOKENS, hf.vocab_size)


@pytest.mark.parametrize(("family", "ep"), [("glm4_moe", 2), ("deepseek_v3", 1)])
def test_shared_experts_mla_and_mtp_layers_convert(start_engine, tmp_path, family, ep):
    engine = start_engine(mtp_checkpoint(tmp_path / "model", family), mtp=True)
    ranks = on_ranks(2, sync_shared_experts, engine.url, engine.tiny.model, ep)
    assert [rank[:2] for rank in ranks] == [(Verdict.VERIFIED, True)] * 2
    assert engines_log_probs(engine) == pytest.approx(ranks[0][2], abs=1e-4)


def sync_through_a_converter(url, model):
    from tests.support import megatron

    (chunk,) = megatron.build(AutoConfig.from_pretrained(model), tp=2, pp=1)
    megatron.randomise([chunk])
    expected = megatron.log_probs([chunk], TOKENS, 333)
    chunk.value_head = torch.nn.Linear(64, 1)
    with pytest.raises(SourceError, match=r"converter failed on Megatron's embedding.*Zero"):
        asyncio.run(WeightSync([url], converter=lambda name, tensor: 1 / 0).sync(target=chunk))
    weights = WeightSync([url], converter=lambda name, _: [] if "value_head" in name else None)
    return asyncio.run(weights.sync(target=chunk))[0].verdict, expected


def test_a_users_converter_comes_first_and_its_error_reaches_every_rank(start_engine, tmp_path):
    engine = start_engine(checkpoint(tmp_path / "model", model_of("qwen3")))
    (verdict, expected), _ = on_ranks(2, sync_through_a_converter, engine.url, engine.tiny.model)
    assert verdict is Verdict.VERIFIED
    assert engines_log_probs(engine) == pytest.approx(expected, abs=1e-4)


def sync_with_a_value_head(url, model):
    from tests.support import megatron

    (chunk,) = megatron.build(AutoConfig.from_pretrained(model), tp=1, pp=2)
    if dist.get_rank() == 1:
        chunk.value_head = torch.nn.Linear(64, 1)
    with pytest.raises(SourceError) as refused:
        asyncio.run(WeightSync([url]).sync(target=chunk))
    return str(refused.value)


def test_a_parameter_with_no_known_name_stops_every_rank(engine):
    for message in on_ranks(2, sync_with_a_value_head, engine.url, engine.tiny.model):
        assert "value_head.weight has no Hugging Face name" in message
