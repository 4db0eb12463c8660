"""Targets that the engine holds otherwise than as dense float matrices."""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.support import patches
from tests.support.engines import sync
from tests.support.tiny import MOE, Tiny, new_model, parameters, perturb
from weight_sync import SyncError, Verdict
from weight_sync.updaters.plugin import PluginUpdater

pytestmark = pytest.mark.contract

BLOCK = 16
O_PROJ = "model.layers.2.self_attn.o_proj.weight"


@pytest.mark.parametrize("flags", [(), ("--ep-size", "2")])
def test_experts_are_verified_on_every_rank(start_engine, tmp_path, flags):
    model = new_model("qwen3_moe", tied=False, **MOE)
    engine = start_engine(
        Tiny.untrained(tmp_path / "moe", model), tensor_parallel=2, extra_flags=flags
    )
    (report,) = sync(engine, target=perturb(model, 0.05))
    assert report.verdict is Verdict.VERIFIED
    assert (
        len({s.name for s, _ in engine.weight_digests()["target"] if ".experts." in s.name})
        == 8 * 4 * 3
    )
    if not flags:  # SGLang's CPU code cannot run experts that are spread over ranks
        engine.assert_serves(model)


def test_heads_and_widths_that_are_padded_to_fit_the_ranks_are_verified(start_engine, tmp_path):
    model = new_model(
        "qwen2",
        tied=True,
        num_attention_heads=6,
        num_key_value_heads=3,
        hidden_size=96,
        intermediate_size=100,
    )
    engine = start_engine(Tiny.untrained(tmp_path / "model", model), tensor_parallel=2)
    assert sync(engine, target=perturb(model, 0.05))[0].verdict is Verdict.VERIFIED
    engine.assert_serves(model)


def quantise(model):
    """A block-FP8 checkpoint. `model` is rounded to the same values."""
    tensors = parameters(model)
    for name, weight in parameters(model).items():
        if name.endswith("_proj.weight"):
            blocks = weight.view(len(weight) // BLOCK, BLOCK, -1, BLOCK)
            scale = blocks.abs().amax((1, 3), keepdim=True) / 448
            rounded = (blocks / scale).to(torch.float8_e4m3fn)
            tensors[name], tensors[f"{name}_scale_inv"] = rounded.view_as(weight), scale[:, 0, :, 0]
            blocks.copy_(rounded.float() * scale)
    return tensors


@pytest.fixture
def start_fp8(start_engine, tmp_path):
    tiny = Tiny.untrained(tmp_path / "fp8", new_model("qwen3", tied=False))
    save_file(quantise(new_model("qwen3", tied=False)), tiny.model / "model.safetensors")
    config = json.loads((tiny.model / "config.json").read_text())
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK] * 2}
    (tiny.model / "config.json").write_text(json.dumps(config | {"quantization_config": fp8}))
    return lambda: start_engine(tiny, setup=patches.run_fp8_without_amx)


def test_a_quantised_target_is_unverifiable_and_not_wrong(start_fp8):
    engine, policy = start_fp8(), perturb(new_model("qwen3", tied=False), 0.05)
    tensors = quantise(policy)
    (report,) = sync(engine, target=tensors)
    assert (report.verdict, report.serving) == (Verdict.UNVERIFIABLE, True)
    engine.assert_serves(policy)

    newer = quantise(perturb(new_model("qwen3", tied=False), 0.1))
    q_proj = O_PROJ.replace("o_proj", "q_proj")
    for target, reason in [
        ({name: t for name, t in newer.items() if name != q_proj}, f"{q_proj} is missing"),
        (newer | {q_proj: parameters(policy)[q_proj]}, f"{q_proj} is float32"),
        (policy, "the engine's is quantised to float8_e4m3fn"),
        (
            newer | {"model.layers.2.extra.weight": torch.ones(2)},
            "no tensor named model.layers.2.extra",
        ),
        (newer | {q_proj: newer[q_proj][:, :48]}, q_proj),
    ]:
        with pytest.raises(SyncError, match=reason):
            sync(engine, target=target)
        engine.assert_serves(policy)


def test_quantised_engines_are_compared_with_each_other(start_fp8, monkeypatch):
    engines, send = [start_fp8() for _ in range(3)], PluginUpdater.send

    async def damaging(push, role, bucket):
        damage = (
            {O_PROJ: bucket[O_PROJ].t().contiguous()} if push.client.url == engines[1].url else {}
        )
        await send(push, role, bucket | damage)

    monkeypatch.setattr(PluginUpdater, "send", damaging)
    tensors = quantise(perturb(new_model("qwen3", tied=False)))
    reports = sync(*engines, target=tensors, transport="gloo")

    assert [report.serving for report in reports] == [True, False, True]
    assert f"most engines in {O_PROJ}" in reports[1].problem
    engines[1].assert_serves_nothing()

    for undecided in sync(*engines[:2], target=tensors, transport="gloo"):
        assert f"Engines differ in {O_PROJ}, with no majority" in undecided.problem
