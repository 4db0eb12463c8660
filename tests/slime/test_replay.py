import re
from functools import partial
from importlib import import_module
from statistics import fmean, median

import pytest

from draft import Draft
from specroll.slime.settings import HOOKS
from tests.slime import launch
from tests.support.runs import read_lines
from tests.support.trainers import on_ranks

pytestmark = pytest.mark.contract

make_args = partial(launch.make_args, replies_are_greedy=True)  # so every run has the same episodes
MODES = ["colocated", "broadcast", "disk", "delta", "colocated"]
RELEASED_KEYS = """draft/dropped draft/lag draft/loss draft/remapped_tokens draft/train_s
draft/updates draft/vocab_coverage health/alarms health/repairs rollout/failed_episodes
rollout/episodes rollout/reward_min train/logprob_gap train/sampling_bias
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
    engine = shared_engine(qwen3, rejection_sampling=False)  # whose steps are predicted exactly
    flags = {"save": str(tmp_path), "save_interval": 3, "num_rollout": len(MODES)}
    args = make_args(qwen3, engine.url, HOOKS, {"verify_target_every": 3}, **flags)
    (rows, gaps), _ = on_ranks(2, replay, "train", cluster, qwen3, args, {"tp": 2}, MODES, 3)

    assert (events(tmp_path), max(gaps) < 1e-3) == ([], True)
    assert set(RELEASED_KEYS.split()) <= set(rows[-1])
    assert max(row["train/logprob_gap"] for row in rows[1:]) < 1e-4
    assert [row["sync/target_version"] for row in rows] == [1, 2, 3, 4, 5]
    assert all(row["spec/rollout_saved_s"] for row in rows)
    assert rows[-1]["spec/overhead_s"] > rows[-1]["time/checks_s"] + rows[-1]["draft/train_s"]
    total_s = sum(row["spec/net_saved_s"] for row in rows)
    assert rows[-1]["spec/net_saved_total_s"] == pytest.approx(total_s)
    assert {(row["sync/agreeing_engines"], row["mine"]) for row in rows} == {(1, 1)}
    assert [row.get("sync/verified_engines") for row in rows] == [None, 1, None, None, 1]
    assert [row.get("sync/target_verified_at") for row in rows] == [None, 0, 0, 0, 3]
    assert [row.get("draft/lag") for row in rows] == [None, None, 2, 2, 3]
    assert fmean(row["spec/accept_length"] for row in rows) > 2
    for row in rows[2:]:
        assert row["spec/expected_accept_length"] == row["spec/compared_accept_length"]
    saved = sorted(tmp_path.glob("specroll/draft_*"))
    assert [folder.name for folder in saved] == ["draft_0000002", "draft_0000004"]
    # The round of iteration 3 ruins the draft, which is not published. The next round recovers.
    assert [row["draft/updates"] for row in rows[2:]] == [4, 4, 4]
    assert [row["sync/draft_version"] for row in rows] == [1, 1, 2, 3, 3]
    assert [Draft.load(folder).version for folder in saved] == [3, 4]


def test_no_rank_captures_while_training_is_in_debt(qwen3, shared_engine, cluster, tmp_path):
    flags = {"save": str(tmp_path), "save_interval": None, "num_rollout": 5}
    settings = {"draft": {"time_share": 1e-6, "max_updates": 1}}  # a round lasts for two scorings
    args = make_args(qwen3, shared_engine(qwen3).url, HOOKS, settings, **flags)
    (rows, _), _ = on_ranks(2, replay, "train", cluster, qwen3, args, {"tp": 2}, ["disk"] * 5)
    assert [row["draft/updates"] for row in rows[2:]] == [1, 0, 0]
    assert ["draft/captured_tokens" in row for row in rows[2:]] == [True, False, False]
    assert events(tmp_path) == []


def test_a_resubmitted_job_goes_on_training_the_draft_and_verifying_the_target(
    qwen3, shared_engine, cluster, tmp_path
):
    """Each job is a Ray driver with a namespace of its own, and one rollout manager serves all."""
    flags = {"save": str(tmp_path), "save_interval": 20, "num_rollout": 20}
    flags |= {"rollout_session_id": None, "save_debug_rollout_data": "{rollout_id}.pt"}
    args = make_args(qwen3, shared_engine(qwen3).url, HOOKS, **flags)

    def job(iterations, replayed=(), is_last=False):
        return on_ranks(1, replay, "job", cluster, qwen3, args, iterations, replayed, is_last)[0]

    def column(rows, key):
        return [row.get(key) for row in rows]

    rows, batches = job(5)
    assert column(rows, "sync/draft_version") == [1, 1, 2, 3, 4]
    rows, _ = job(8, batches)  # more than are kept where slime replays none
    # As at any start, the draft rests until the first new rollout's target has been compared.
    assert column(rows, "sync/draft_version") == [5, 5, 6]
    assert column(rows, "sync/target_verified_at") == [None, 5, 5]
    rows, _ = job(3, is_last=True)
    assert column(rows, "sync/draft_version") == [1, 1, 2]
    assert column(rows, "sync/verified_engines") == [None, 1, None]
    assert events(tmp_path) == []


@pytest.mark.parametrize("lookup", [True, False])
def test_under_adaptive_steps_the_networks_first_token_is_predicted(
    qwen3, shared_engine, cluster, tmp_path, lookup
):
    flags = {"save": str(tmp_path), "save_interval": None, "sglang_speculative_adaptive": True}
    engine = shared_engine(qwen3, rejection_sampling=False, lookup=lookup)
    args = make_args(qwen3, engine.url, HOOKS, **flags, rollout_batch_size=4)
    ((rows, _),) = on_ranks(1, replay, "train", cluster, qwen3, args, {"tp": 1}, ["disk"] * 3)
    compared = rows[2]["spec/compared_accept_length"]
    assert lookup or compared == pytest.approx(1 + rows[0]["spec/accept_rate_pos/1"])
    assert rows[2]["spec/expected_accept_length"] == pytest.approx(compared, abs=0.3)
    assert events(tmp_path) == []


def test_an_asynchronous_run_under_cp_learns_and_a_wrong_push_is_found(
    qwen3, shared_engine, cluster, tmp_path
):
    flags = {"save": str(tmp_path), "save_interval": None, "num_rollout": 6}
    monitor = {"on_alarm": "warn", "probe_prompts": 1, "probe_tokens": 16}
    settings = {"verify_target_every": 1, "monitor": monitor}
    args = make_args(qwen3, shared_engine(qwen3).url, HOOKS, settings, **flags)
    ranks = on_ranks(2, replay, "train_async", cluster, qwen3, args, {"tp": 1, "cp": 2}, 2)
    rows = ranks[0][0]

    assert max(gaps[0] for _, gaps in ranks) < 1e-3  # later rollouts are one step behind
    measured = [row["train/logprob_gap"] for row in rows[2:]]
    assert median(measured) < 1e-5  # so staleness is not in it
    assert max(max(gaps) for _, gaps in ranks) > 1e-3
    assert [(event["step"], event["name"]) for event in events(tmp_path)] == [(5, "target-differs")]
    assert rows[-1]["sync/target_verified_at"] == 4
    assert [(row["sync/agreeing_engines"], row["health/open_alarms"]) for row in rows[4:]] == [
        (1, 0),
        (0, 1),
        (1, 0),
    ]
    assert [row.get("sync/verified_engines") for row in rows[4:]] == [1, 0, 1]
    # No new draft is served or trained while the target differs.
    assert [row["sync/draft_version"] for row in rows] == [1, 1, 1, 2, 3, 3, 4]
    assert [row.get("draft/lag") for row in rows] == [None, None, None, 3, 3, 4, 4]
    assert fmean(row["spec/accept_length"] for row in rows) > 2


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("misscale", "log-probs-differ .* for 3 iterations"),
        ("skip_steps", "The policy has diverged.* not been finite for 2"),
    ],
)
def test_a_sick_trainer_stops_the_run(qwen3, engine, cluster, tmp_path, fault, message):
    args = make_args(qwen3, engine.url, HOOKS, save=str(tmp_path), save_interval=None)
    ((logged, error),) = on_ranks(1, replay, "train_until_stopped", cluster, qwen3, args, fault)
    assert (logged, bool(re.search(message, error))) == (3, True), error
