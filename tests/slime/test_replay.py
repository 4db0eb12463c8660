from importlib import import_module
from statistics import fmean

import pytest

from draft import Draft
from specroll.slime.settings import HOOKS
from tests.slime.launch import make_args
from tests.support.runs import read_lines
from tests.support.trainers import on_ranks

pytestmark = [pytest.mark.contract, pytest.mark.soak]

MODES = [mode for mode in ("colocated", "broadcast", "disk", "delta") for _ in range(3)]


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
    (rows, gaps), _ = on_ranks(2, replay, "train", cluster, qwen3, args, {"tp": 2}, MODES, 7)
    *rows, resumed = rows

    assert (events(tmp_path), max(gaps) < 1e-3) == ([], True)
    assert [row["sync/target_version"] for row in rows] == list(range(1, 13))
    assert {(row["sync/verified_engines"], row["mine"]) for row in rows} == {(1, 1)}
    assert [row.get("sync/target_verified_at") for row in rows[1::3]] == [0, 3, 6, 9]
    versions = [row["sync/draft_version"] for row in rows]
    assert versions == sorted(versions)
    assert versions[-1] >= versions[0] + 4
    assert min(row.get("draft/lag", 9) for row in rows) == 2
    for start in range(0, 12, 3):
        assert fmean(row["spec/accept_length"] for row in rows[start : start + 3]) > 2
    for row in rows[2:]:
        assert row["spec/expected_accept_length"] == pytest.approx(
            row["spec/compared_accept_length"]
        )

    saved = sorted(path.name for path in tmp_path.glob("specroll/draft_*"))
    assert saved == [f"draft_{step:07d}" for step in (2, 5, 8, 11)]
    assert resumed["sync/draft_version"] == Draft.load(tmp_path / "specroll" / saved[1]).version
    assert resumed["sync/draft_version"] == versions[6]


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
    assert rows[-1]["sync/draft_version"] > rows[0]["sync/draft_version"]
    assert fmean(row["spec/accept_length"] for row in rows) > 2
