"""A trainer in 16 or 32 bits pushes to FP8 engines."""

import asyncio

import pytest
import torch

from tests.support.engines import sync
from tests.support.families import checkpoint, fp8_checkpoint, model_of, quantise, tensors_of
from tests.support.tiny import parameters, with_new_map
from weight_sync import SyncError, Verdict
from weight_sync.sources import fp8

Q_PROJ = "model.layers.1.self_attn.q_proj.weight"


def test_each_block_is_restored_to_fp8s_precision_at_any_size():
    weight = torch.randn(40, 24, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight[:16, :16] *= 1000
    weight[16:32, 16:] = 0
    rounded, scale = fp8.quantise(weight, (16, 16))
    assert (rounded.shape, scale.shape, scale.dtype) == (weight.shape, (3, 2), torch.float32)
    scales = scale.repeat_interleave(16, 0).repeat_interleave(16, 1)[:40, :24]
    torch.testing.assert_close(rounded.float() * scales, weight.float(), rtol=2**-4, atol=2e-2)


@pytest.mark.contract
@pytest.mark.parametrize(
    ("family", "ranks"),
    [pytest.param("glm4_moe", 2, marks=pytest.mark.essential), ("qwen3", 1), ("deepseek_v3", 2)],
)
def test_a_bf16_policy_is_quantised_and_verified(start_engine, tmp_path, family, ranks):
    engine = start_engine(fp8_checkpoint(tmp_path / "fp8", model_of(family)), tensor_parallel=ranks)
    policy = model_of(family, 0.05).bfloat16()
    (report,) = sync(engine, target=policy)
    assert (report.verdict, report.transport) == (Verdict.VERIFIED, "file")

    rounded = tensors_of(checkpoint(tmp_path / "new", policy.float()))
    (report,) = sync(engine, target=quantise(rounded))
    assert (report.verdict, report.transport) == (Verdict.VERIFIED, None)
    if family != "deepseek_v3":  # whose FP8 attention needs a bf16 engine
        engine.assert_serves(
            type(policy).from_pretrained(None, config=policy.config, state_dict=rounded)
        )


@pytest.mark.contract
def test_a_refused_push_changes_nothing(start_engine, tmp_path):
    policy = model_of("qwen3")
    engine = start_engine(fp8_checkpoint(tmp_path / "fp8", policy))
    quantise(parameters(policy))
    newer = quantise(parameters(model_of("qwen3", 0.1)))
    for target, reason in [
        ({name: t for name, t in newer.items() if name != Q_PROJ}, f"{Q_PROJ} is missing"),
        (
            newer | {"model.layers.1.extra.weight": torch.ones(2)},
            "no tensor named model.layers.1.e",
        ),
        (newer | {Q_PROJ: newer[Q_PROJ][:, :48]}, Q_PROJ),
    ]:
        with pytest.raises(SyncError, match=reason):
            sync(engine, target=target)
        engine.assert_serves(policy)


@pytest.mark.contract
def test_an_engine_that_quantises_itself_takes_drafts_and_refuses_targets(start_engine, qwen3):
    engine = start_engine(qwen3, extra_flags=("--quantization", "fp8"))
    before = [reply.log_probs for reply in engine.greedy()]
    digests = asyncio.run(engine.client.weight_digests()).roles["target"]
    with pytest.raises(SyncError, match=r"takes no target.* block-FP8"):
        sync(engine, target=qwen3.model)
    assert sync(engine, draft=with_new_map(qwen3.load_draft()))[0].verdict is Verdict.VERIFIED
    assert asyncio.run(engine.client.weight_digests()).roles["target"] == digests
    for reply, earlier in zip(engine.greedy(), before, strict=True):
        assert reply.log_probs == pytest.approx(earlier, abs=1e-4)
    assert engine.accept_length() > 1.5
