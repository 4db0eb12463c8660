"""Any family's weights are proved, with no table of architectures."""

import asyncio
from importlib.metadata import version

import pytest
import torch
from packaging.version import Version

from specroll_core.sglang_models import is_native
from tests.support import patches
from tests.support.engines import sync
from tests.support.families import FAMILIES, checkpoint, model_of, tensors_of
from weight_sync import SyncError, Verdict
from weight_sync.transports import broadcast
from weight_sync.updaters.plugin import PluginUpdater
from weight_sync.verify import compare

pytestmark = pytest.mark.contract

ESSENTIAL = (("deepseek_v3", 2), ("qwen3_next", 1))
AT_TP_2 = ("deepseek_v3", "glm4_moe", "mixtral", "phi3", "qwen3_next", "qwen3_5_text")
CASES = [
    pytest.param(*case, marks=[pytest.mark.essential] * (case in ESSENTIAL))
    for case in [*((family, 1) for family in FAMILIES), *((family, 2) for family in AT_TP_2)]
]


def differences(engine, model):
    layout = asyncio.run(engine.client.layouts())["target"]
    digests = asyncio.run(engine.client.weight_digests()).roles["target"]
    (drift,) = compare("target", model, engine.handshake().served, [(layout, digests)])
    return drift.tensors if drift else ()


def generates_as_transformers(family):
    if family == "granitemoehybrid":  # older SGLangs add the last residual twice
        return Version(version("sglang")) >= Version("0.5.22")
    return family != "gemma2"  # the CPU engine has no logit cap


def flipped(tensor):
    bits = tensor.clone().view(torch.int32)
    bits.view(-1)[-1] ^= 1
    return bits.view(tensor.dtype)


@pytest.mark.parametrize(("family", "ranks"), CASES)
def test_a_family_is_verified_and_each_fault_is_named(start_engine, tmp_path, family, ranks):
    if not is_native(type(model_of(family)).__name__):
        pytest.skip("this SGLang lacks that architecture")
    engine = start_engine(checkpoint(tmp_path / "old", model_of(family)), tensor_parallel=ranks)
    policy = model_of(family, 0.05)
    old, new = tensors_of(engine.tiny), tensors_of(checkpoint(tmp_path / "new", policy))

    # In the smallest buckets, so that tensors which the loader joins must be kept together.
    (report,) = sync(engine, target=policy, transport="gloo", bucket_bytes=1)
    assert (report.verdict, differences(engine, new)) == (Verdict.VERIFIED, ())
    if generates_as_transformers(family):
        engine.assert_serves(policy)

    for name in sorted(new):
        assert differences(engine, new | {name: flipped(new[name])}) == (name,)
    skipped = max((name for name in new if ".1." in name), key=lambda name: new[name].ndim)
    engine.push_stock({name: tensor for name, tensor in old.items() if name != skipped})
    assert differences(engine, old) == (skipped,)
    with pytest.raises(SyncError, match=f"{skipped} is missing"):
        sync(engine, target={name: tensor for name, tensor in new.items() if name != skipped})
    assert sync(engine, target=engine.tiny.model)[0].verdict is Verdict.VERIFIED


def test_a_derived_tensor_that_is_stale_is_named(start_engine, tmp_path):
    tiny = checkpoint(tmp_path / "model", model_of("deepseek_v3"))
    engine = start_engine(tiny, setup=patches.leave_derived_tensors_stale)
    with pytest.raises(SyncError, match=r"differs .* in model.layers.0.self_attn.w_kc\. "):
        sync(engine, target=model_of("deepseek_v3", 0.05))
    engine.assert_serves_nothing()


def test_repacked_tensors_are_listed_and_compared_among_engines(
    start_engine, tmp_path, monkeypatch
):
    tiny, send = checkpoint(tmp_path / "model", model_of("qwen3")), PluginUpdater.send
    engines = [start_engine(tiny, setup=patches.repack_a_projection) for _ in range(3)]
    policy, o_proj = model_of("qwen3", 0.05), "model.layers.1.self_attn.o_proj.weight"

    (report,) = sync(engines[0], target=policy)
    assert report.verdict is Verdict.UNVERIFIABLE
    assert f"{o_proj} cannot be compared (SGLang repacks it" in report.problem
    policy.model.norm.weight.data += 1
    assert differences(engines[0], policy) == ("model.norm.weight",)

    async def damaging(push, role, bucket):
        is_damaged = push.client.url == engines[1].url
        await send(push, role, bucket | ({o_proj: -bucket[o_proj]} if is_damaged else {}))

    monkeypatch.setattr(PluginUpdater, "send", damaging)
    monkeypatch.setattr(broadcast, "_MAX_FAILURES", 0)  # so that each has its own copy to damage
    reports = sync(*engines, target=policy, transport="gloo")
    assert [report.serving for report in reports] == [True, False, True]
    assert f"most engines in {o_proj}" in reports[1].problem
    engines[1].assert_serves_nothing()
    for undecided in sync(*engines[:2], target=policy, transport="gloo"):
        assert f"Engines differ in {o_proj}, with no majority" in undecided.problem


def test_experts_are_split_or_fused_as_the_engines_checkpoint_has_them(start_engine, tmp_path):
    engine = start_engine(checkpoint(tmp_path / "model", model_of("qwen3_moe")))
    policy = model_of("qwen3_moe", 0.05)
    assert sync(engine, target=policy.state_dict())[0].verdict is Verdict.VERIFIED
    engine.assert_serves(policy)


def test_an_engine_that_started_from_no_weights_is_verified(start_engine, tmp_path):
    tiny = checkpoint(tmp_path / "model", model_of("llama", tied=True))
    (tiny.model / "model.safetensors").unlink()
    engine = start_engine(tiny, extra_flags=("--load-format", "dummy"))
    policy = model_of("llama", 0.05, tied=True)
    assert sync(engine, target=policy)[0].verdict is Verdict.VERIFIED
    engine.assert_serves(policy)
