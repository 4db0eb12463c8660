"""A collapse of the reward is named, and costs no checkpoint."""

import random

import pytest

from rollout.metrics import Outcome, measured_only, outcome_metrics
from specroll.monitor.collapse import RewardWatch
from specroll.storage import checkpoints
from specroll.storage.retention import Retention


def row(step, groups, name="rollout"):
    outcomes = [[Outcome("completed", reward, {}, 1, 1, ()) for reward in one] for one in groups]
    return {"rollout/step": step, **measured_only(outcome_metrics(outcomes, name))}


def sampled(chances, seed, prompts=4, samples=4, wrong=0, right=1):
    """Rows of a run whose prompts differ in difficulty. The default sizes are the quickstart's."""
    chance = random.Random(seed)

    def group(mean):
        solved = mean and chance.betavariate(4 * mean, 4 * (1 - mean))
        return [right if chance.random() < solved else wrong for _ in range(samples)]

    return [row(step, [group(mean) for _ in range(prompts)]) for step, mean in enumerate(chances)]


def alarm_steps(rows):
    watch = RewardWatch()
    return [one["rollout/step"] for one in rows if watch.observe(one)]


@pytest.mark.parametrize(("wrong", "right"), [(0, 1), (-1, 1), (1, 5), (-300, -100)])
def test_a_collapse_is_named_on_any_scale_until_it_ends(wrong, right):
    rows = sampled([0.4] * 12 + [0] * 5 + [0.4] * 3, 0, 32, 8, wrong, right)
    assert alarm_steps(rows) == [14, 15, 16]


@pytest.mark.parametrize("reward", [0.1, 0.4, 0.7, -0.4])
def test_a_constant_reward_does_not_collapse_by_rounding(reward):
    assert alarm_steps([row(step, [[reward] * 2] * 2) for step in range(30)]) == []


def test_a_slow_collapse_is_named_and_a_setback_is_not():
    falling = [0.6] * 10 + [0.6 * (1 - step / 50) for step in range(51)]
    assert 45 < alarm_steps(sampled(falling, 0, 32, 8))[0] < 55
    assert alarm_steps(sampled([0.9] * 20 + [0.6] * 20, 0, 32, 8)) == []


def test_a_reward_models_scores_collapse_with_their_spread():
    chance = random.Random(0)
    scores = ([[chance.gauss(mean, 1) for _ in range(64)]] for mean in [2] * 5 + [-3] * 3)
    assert alarm_steps([row(step, groups) for step, groups in enumerate(scores)]) == [7]


def test_the_quickstarts_noise_is_no_collapse_but_its_collapse_is_found():
    assert [seed for seed in range(20) if alarm_steps(sampled([0.2] * 100, seed))] == []
    assert all(alarm_steps(sampled([0.2] * 5 + [0] * 25, seed)) for seed in range(20))


def test_an_evaluation_is_watched_by_its_own_name():
    watch = RewardWatch()
    for step, reward in zip(range(0, 50, 10), [1, 1, 0, 0, 0], strict=True):
        alarms = watch.observe(row(step, [[reward]] * 20, "eval/aime"))
    (alarm,) = alarms
    assert (alarm.engine, watch.low_since) == ("eval/aime", None)
    assert alarm.evidence == "the mean reward was 1, and is 0 since step 20"


def kept(folder, rewards, held_out=None, keep=1, every=1, staleness=0):
    """Runs a loop that saves after each iteration, and returns the steps of what is left."""
    watch, retention = RewardWatch(), Retention(folder, keep, -1, staleness)
    for step, reward in enumerate(rewards):
        metrics = row(step, [[0, 2 * reward]] * 8)
        if step in (held_out or {}):
            metrics["eval/test/reward"] = held_out[step]
        watch.observe(metrics)
        retention.observe(metrics, watch.low_since)
        retention.prune(sound_step=step)
        if (step + 1) % every == 0:
            (folder / f"{step + 1:06d}").mkdir()
            retention.prune()
    return sorted(int(path.name) for path in folder.iterdir())


RISE_AND_COLLAPSE = [0.3, 0.5, 0.9, 0.9, 0.9, 0.6, 0.6, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [4, 6, 11, 12]),
        ({"keep": 3}, [4, 6, 10, 11, 12]),
        ({"every": 3}, [6, 9, 12]),
        ({"held_out": {0: 0.9, 2: 0.7, 4: 0.6, 8: 0}}, [2, 6, 11, 12]),
        ({"every": 3, "held_out": {0: 0.5, 10: 0}}, [6, 9, 12]),
        ({"staleness": 1}, [3, 5, 10, 11, 12]),
    ],
    ids=str,
)
def test_the_best_checkpoint_and_the_last_before_a_collapse_stay(tmp_path, options, steps):
    assert kept(tmp_path, RISE_AND_COLLAPSE, **options) == steps


def test_a_run_that_improves_keeps_no_more_than_it_did(tmp_path):
    assert kept(tmp_path, [step / 10 for step in range(1, 9)], keep=2) == [7, 8]


def test_an_evaluation_that_ran_once_does_not_hide_the_best_by_a_regular_one(tmp_path):
    retention = Retention(tmp_path, 1, -1)
    retention.observe({"rollout/step": 0, "eval/baseline/reward": 0.2}, None)
    for step, held_out in enumerate([0.3, 0.9, 0.4, 0.1], 1):
        (tmp_path / f"{step:06d}").mkdir()
        rewards = {"rollout/reward": step, "eval/test/reward": held_out}
        retention.observe({"rollout/step": step, **rewards}, None)
        retention.prune(sound_step=step)
    assert sorted(int(path.name) for path in tmp_path.iterdir()) == [2, 4]


def test_a_run_that_was_killed_while_it_deleted_a_checkpoint_can_delete_the_next(tmp_path):
    for name in ("000001", "000002"):
        (tmp_path / name / "policy").mkdir(parents=True)
    with pytest.MonkeyPatch.context() as killed:
        killed.setattr("shutil.rmtree", lambda folder: None)
        checkpoints.remove(tmp_path / "000001")
    checkpoints.remove(tmp_path / "000002")
    manifest = checkpoints.Manifest(step=3, has_draft=False, draft_data_step=None, probe=None)
    with checkpoints.writing(tmp_path, manifest):
        assert len(list(tmp_path.iterdir())) == 1
