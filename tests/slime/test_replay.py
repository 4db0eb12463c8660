from importlib import import_module
from statistics import fmean, median

import pytest

from draft import Draft
from specroll.slime.settings import HOOKS
from tests.slime.launch import make_args
from tests.support.runs import read_lines
from tests.support.trainers import on_ranks

pytestmark = pytest.mark.contract

MODES = ["colocated", "broadcast", "disk", "delta", "colocated"]
RELEASED_KEYS = """draft/dropped draft/lag draft/loss draft/remapped_tokens draft/train_s
draft/updates draft/vocab_coverage health/alarms health/repairs rollout/failed_episodes
rollout/reward rollout/step rollout/tokens_per_s spec/accept_length spec/accept_length_min
spec/accept_rate_pos/1 spec/compared_accept_length spec/expected_accept_length spec/off_share
spec/probe_accept_length sync/draft_version sync/pause_s sync/target_verified_at
sync/target_version sync/verified_engines time/checks_s time/rollout_s
engine/0/spec/accept_length"""


def replay(name, *arguments):
    """Imported only in the ranks, since it patches torch."""
    return getattr(import_module("tests.slime.replay"), name)(*arguments)


def events(folder):
    return [
        event for file in folder.glob("specroll/runs/*/events.jsonl") for event in read_lines(file)
    ]


def test_the_draft_lives_and_learns_in_each_update_mode(qwen3, shared_engine, cluster, tmp_path):
    engine = shared_engine(qwen3)
    flags = {"save": str(tmp_path), "save_interval": 3, "num_rollout": len(MODES)}
    args = make_args(qwen3, engine.url, HOOKS, {"verify_target_every": 3}, **flags)
    (rows, gaps), _ = on_ranks(2, replay, "train", cluster, qwen3, args, {"tp": 2}, MODES)

    assert (events(tmp_path), max(gaps) < 1e-3) == ([], True)
    assert set(RELEASED_KEYS.split()) <= set(rows[-1])
    assert [row["sync/target_version"] for row in rows] == [1, 2, 3, 4, 5]
    assert {(row["sync/verified_engines"], row["mine"]) for row in rows} == {(1, 1)}
    assert [row.get("sync/target_verified_at") for row in rows] == [None, 0, 0, 0, 3]
    assert [row.get("draft/lag") for row in rows] == [None, None, 2, 2, 2]
    assert fmean(row["spec/accept_length"] for row in rows) > 2
    # The prediction reads an embedding that is one step newer, which may turn a near tie.
    ratios = [r["spec/expected_accept_length"] / r["spec/compared_accept_length"] for r in rows[2:]]
    assert median(abs(ratio - 1) for ratio in ratios) < 1e-6
    assert ratios == pytest.approx([1] * 3, abs=0.05)  # one verify step in 30
    saved = sorted(tmp_path.glob("specroll/draft_*"))
    assert [folder.name for folder in saved] == ["draft_0000002", "draft_0000004"]
    assert Draft.load(saved[0]).version == rows[3]["sync/draft_version"]
    assert [row["sync/draft_version"] for row in rows] == [1, 1, 2, 3, 4]


def test_an_asynchronous_run_under_cp_learns_and_a_wrong_push_is_found(
    qwen3, shared_engine, cluster, tmp_path
):
    flags = {"save": str(tmp_path), "save_interval": None, "num_rollout": 6}
    args = make_args(qwen3, shared_engine(qwen3).url, HOOKS, {"verify_target_every": 1}, **flags)
    ranks = on_ranks(2, replay, "train_async", cluster, qwen3, args, {"tp": 1, "cp": 2}, 2)
    rows = ranks[0][0]

    assert max(gaps[0] for _, gaps in ranks) < 1e-3  # later rollouts are one step behind
    assert [(event["step"], event["name"]) for event in events(tmp_path)] == [(5, "target-differs")]
    assert rows[-1]["sync/target_verified_at"] == 4
    assert [(row["sync/verified_engines"], row["health/open_alarms"]) for row in rows[4:]] == [
        (1, 0),
        (0, 1),
        (1, 0),
    ]
    # No new draft is served or trained while the target differs.
    assert [row["sync/draft_version"] for row in rows] == [1, 1, 1, 2, 3, 3, 4]
    assert [row.get("draft/lag") for row in rows] == [None, None, None, 3, 3, 4, 4]
    assert fmean(row["spec/accept_length"] for row in rows) > 2
