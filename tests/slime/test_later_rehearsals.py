"""Rehearsals on SGLang 0.5.21: of slime 0.3.1 with megatron-core 0.20, and of miles.

`make test-slime` gives them SLIME and MEGATRON_CORE, and `make test-miles` MILES and MEGATRON. Both
checkouts are older than this SGLang, which `shims/sitecustomize.py` makes up for.
"""

import os
import shutil
from pathlib import Path

import pytest

from tests.slime.rehearsing import FIXED_STEPS, TOOLS, USER, Rehearser

pytestmark = pytest.mark.timeout(1200)

SHIMS = Path(__file__).with_name("shims")
WANDB = "--use-wandb --wandb-project p --wandb-group g --disable-wandb-random-suffix"

on_both = pytest.mark.parametrize(
    "framework",
    [
        pytest.param("slime", marks=pytest.mark.slime),
        pytest.param("miles", marks=pytest.mark.miles),
    ],
)


def folder(variable):
    return Path(os.environ.get(variable) or pytest.skip(f"needs a folder in {variable}"))


def linked(checkout, package, copy):
    """Returns a checkout without its `tests`, which would hide ours."""
    copy.mkdir()
    for name in (package, f"{package}_plugins"):
        (copy / name).symlink_to(checkout.resolve() / name)
    for name in ("train.py", "setup.py"):
        shutil.copy(checkout / name, copy)
    return copy


@pytest.fixture
def slime(request, tmp_path):
    checkout = linked(folder("SLIME"), "slime", tmp_path / "checkout")
    # A rehearsal knows that 0.3.1 itself cannot run on these libraries.
    (checkout / "setup.py").write_text('version="0.3.1+shims"')
    return Rehearser(request, checkout, folder("MEGATRON_CORE"), SHIMS)


@pytest.fixture
def miles(request, tmp_path):
    checkout = linked(folder("MILES"), "miles", tmp_path / "checkout")
    return Rehearser(request, checkout, folder("MEGATRON"), SHIMS)


@on_both
def test_a_reduced_draft_is_trained_beside_colocated_pushes(request, framework):
    run = request.getfixturevalue(framework)(
        f"""--colocate --vocab-size 1024 --check-weight-update-equal --use-kl-loss {WANDB}
        --eval-interval 20 --eval-prompt-data mine PROMPTS""",
        FIXED_STEPS | {"draft": {}, "rehearsal": {"iterations": 6}},
        model={"vocab_size": 1024},
    )
    run.assert_passed()
    assert (run.events, run.column("sync/target_verified_at")[1]) == ([], 0)
    assert run.column("sync/verified_engines")[1] == 1
    assert set(run.column("sync/agreeing_engines")) == {1}
    first, *_, last = run.column("spec/probe_accept_length")  # lookup helps an untrained draft too
    assert last > first + 0.5
    lengths = run.column("spec/accept_length")
    # miles never finishes its actors' wandb runs, so an offline file lacks its last block.
    rows = slice(3 if framework == "miles" else None)
    assert run.in_wandb("spec/accept_length")[rows] == pytest.approx(lengths[rows])
    assert run.logged("eval/mine")
    assert run.logged("train/train_rollout_logprob_abs_diff")[0] < 0.1


@on_both
def test_apart_at_tp_2_with_tools(request, framework):
    run = request.getfixturevalue(framework)(
        f"""--rollout-num-gpus 4 --tensor-model-parallel-size 4 --sequence-parallel
        --custom-megatron-before-train-step-hook-path {USER}.before_train_step""",
        TOOLS | {"rehearsal": {"trainer_ranks": 2}},
    )
    run.assert_passed()
    assert [True] in [sample["calls"] for sample in run.called("reward")]
    assert len(run.called("before_train_step")) == 2 * 4
    assert run.logged("train/train_rollout_logprob_abs_diff")[0] < 0.1
