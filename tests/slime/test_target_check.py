"""When the engines' target is trusted, in the order in which slime's hooks learn of it."""

import pytest
import torch

from sglang_bridge.counts import AcceptCounts
from sglang_bridge.protocol import Digests, Layout, Shard
from sglang_bridge.weights.digest import digests
from specroll.slime.shared_store import TrainerReport
from specroll.slime.target_check import TargetCheck

LAYOUT = Layout(
    shards=[
        Shard(name=name, full_shape=(64, 64), dtype="float32", dim=0, start=32, stop=64)
        for name in "qkv"
    ]
)
HEALTHY, COLLAPSED = AcceptCounts.binned([30, 70]), AcceptCounts.binned([99, 1])


def weights(value):
    return digests([torch.full((32, 64), float(value))] * 3)


def iterate(check, rollout_id, served, trained, live=HEALTHY):
    """Runs an iteration of train.py. Returns the state in which its metrics are logged."""
    check.observe_engines(rollout_id, {"e": (LAYOUT, Digests(shards=weights(served), opaque={}))})
    check.observe_trainer([])
    check.observe_traffic(rollout_id, live)
    state = "differs" if check.alarms else "suspect" if check.is_suspect else "fine"
    if trained is not None and not check.is_trusted:
        digested = {LAYOUT.id: weights(trained)}
        check.observe_trainer([TrainerReport(rollout_id, target_digests=digested)])
    return state


@pytest.mark.parametrize(
    ("served", "collapses", "states"),
    [
        ([1, 2, 3, 4, 5], [], "fine fine fine fine fine"),
        ([0, 0, 3, 4, 5], [0, 1], "differs differs differs fine fine"),
        ([1, 2, 0, 0, 0], [2, 3, 4], "fine fine differs differs differs"),
        ([9, 9, 9, 9, 9], [], "fine differs differs differs differs"),
        ([9, 9, 9, 9, 9], [0, 1, 2, 3, 4], "suspect differs differs differs differs"),
        ([1, 9, 9, 4, 5], [1, 2], "fine suspect differs differs fine"),
        ([1, 2, 3, 4, 5], [2, 3, 4], "fine fine suspect fine fine"),
    ],
    ids=["healthy", "zeros", "later-zeros", "wrong", "garbage", "later-garbage", "domain-shift"],
)
def test_a_target_is_in_doubt_from_the_first_sign_until_it_matches(served, collapses, states):
    check = TargetCheck(has_trainer=True)
    found = [
        iterate(check, k, value, k + 1, COLLAPSED if k in collapses else HEALTHY)
        for k, value in enumerate(served)
    ]
    assert found == states.split()


def test_an_untrained_draft_casts_no_doubt_on_the_target():
    check = TargetCheck(has_trainer=True, expects_accepts=False)
    assert [iterate(check, k, k + 1, k + 1, COLLAPSED) for k in range(3)] == ["fine"] * 3


def test_without_a_comparison_only_zeros_count_and_only_while_they_last():
    check = TargetCheck(has_trainer=True)
    check.observe_trainer([TrainerReport(0, cannot_compare=True)])
    states = [iterate(check, k, value, None, COLLAPSED) for k, value in enumerate([1, 0, 3])]
    assert (states, check.is_trusted) == (["fine", "differs", "fine"], True)
