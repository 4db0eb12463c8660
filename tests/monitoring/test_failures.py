"""Failed episodes and tools are shown, and many raise an alarm."""

from specroll.monitor.episodes import EpisodeRow, varied
from specroll.monitor.failures import FailureWatch
from specroll.monitor.step_line import step_line


def episodes(failed, name="rollout"):
    return {f"{name}/episodes": 16, f"{name}/failed_episodes": failed}


def calls(count, errors):
    return {"tools/search/calls": count, "tools/search/errors": errors}


def test_a_high_share_of_failed_episodes_is_an_alarm():
    assert FailureWatch().observe(episodes(1) | episodes(0, "eval/aime")) == []
    alarms = FailureWatch().observe(episodes(15) | episodes(2, "eval/aime"))
    assert [(alarm.name, alarm.engine, alarm.evidence) for alarm in alarms] == [
        ("episodes-failing", "rollout", "15 of 16 episodes failed"),
        ("episodes-failing", "eval/aime", "2 of 16 episodes failed"),
    ]


def test_a_tool_that_fails_every_time_is_an_alarm_until_a_call_succeeds():
    watch = FailureWatch()
    rows = [calls(100, 99), calls(5, 5), {}, calls(3, 3), {}, calls(4, 3)]
    alarms = [[alarm.evidence for alarm in watch.observe(row)] for row in rows]
    assert alarms == [[], [], [], *[["its last 8 calls all failed"]] * 2, []]


def test_the_step_line_shows_failures_only_where_there_are_some():
    sound = {"rollout/reward": 1.0, "eval/aime/reward": 0.5}
    line = step_line("step 1/2", sound | episodes(0) | calls(4, 0), 3)
    assert line == "step 1/2 | reward 1.00 | aime reward 0.50 | 3 s"
    line = step_line("step 1/2", episodes(15) | episodes(2, "eval/aime") | calls(4, 4), 3)
    assert line.split(" | ")[1:-1] == [
        "failed episodes 15 of 16",
        "aime failed episodes 2 of 16",
        "search errors 4 of 4",
    ]


def test_one_failed_episode_among_many_is_shown_with_its_error():
    rows = [EpisodeRow(f"Question {n}", "", "", "completed", n - 50) for n in range(100)]
    rows.insert(70, EpisodeRow("Question 99", "", "", "failed", None, error="It broke."))
    assert [row.as_columns()["error"] for row in varied(rows)] == ["It broke.", *[""] * 7]
