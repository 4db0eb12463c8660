"""Targets that ranks hold as experts, or padded."""

import pytest

from tests.support import patches
from tests.support.engines import sync
from tests.support.tiny import MOE, Tiny, new_model, perturb
from weight_sync import Verdict

pytestmark = pytest.mark.contract


@pytest.mark.parametrize("flags", [(), ("--ep-size", "2")])
def test_experts_are_verified_on_every_rank(start_engine, tmp_path, flags):
    model = new_model("qwen3_moe", tied=False, **MOE)
    engine = start_engine(
        Tiny.untrained(tmp_path / "moe", model),
        tensor_parallel=2,
        extra_flags=flags,
        setup=patches.cross_check_layouts,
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
    engine = start_engine(
        Tiny.untrained(tmp_path / "model", model),
        tensor_parallel=2,
        setup=patches.cross_check_layouts,
    )
    assert sync(engine, target=perturb(model, 0.05))[0].verdict is Verdict.VERIFIED
    engine.assert_serves(model)
