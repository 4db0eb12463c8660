"""An error in metrics or logging is reported, and ends no session."""

import re
import resource

import pytest

from rollout import Prompt
from specroll.config.settings import MonitorSettings
from specroll.monitor.alarms import tolerating
from specroll.session.iteration import Iteration
from specroll.storage.run_dir import RunFolder
from tests.support.runs import read_lines
from tests.support.tiny import question


def iterate(session):
    session.rollout([Prompt(question(1, 2), "3")])
    return session.sync()


def test_a_session_goes_on_and_closes_when_its_logs_cannot_be_written(engine, join, capfd):
    with join(engine, "monitor.on_alarm=stop") as session:
        (session.out / "events.jsonl").unlink()
        for name in ("metrics.jsonl", "events.jsonl"):
            (session.out / name).mkdir()
        assert iterate(session)["sync/verified_engines"] == 1
    failed = re.findall(r"metrics-failed on (\S+):", capfd.readouterr().err)
    assert sorted(failed) == ["events.jsonl", "metrics.jsonl", "report.html"]


def test_a_metric_that_raises_costs_only_its_own_keys(engine, join, monkeypatch):
    monkeypatch.setattr(Iteration, "_staleness", lambda self: 1 / 0)
    with join(engine) as session:
        iterate(session)
    (row,), (event,) = (read_lines(session.out / f"{n}.jsonl") for n in ("metrics", "events"))
    assert (row["rollout/step"], row["health/alarms"], row["spec/accept_length"] > 1) == (
        0,
        1,
        True,
    )
    assert event["evidence"].startswith("ZeroDivisionError: division by zero (at ")


def test_a_write_that_fails_midway_leaves_no_half_line(tmp_path):
    run = RunFolder(tmp_path, MonitorSettings())
    run.log_metrics({"rollout/step": 0})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30, limits[1]))
    try:
        with pytest.raises(OSError, match="Cannot write"):
            run.log_metrics({"rollout/step": 1})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    run.log_metrics({"rollout/step": 2})
    run.close()
    assert read_lines(tmp_path / "metrics.jsonl") == [{"rollout/step": 0}, {"rollout/step": 2}]


def test_the_alarm_of_a_failing_log_holds_no_key(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", key := "k7391x" * 6)
    alarms = []
    with tolerating("wandb", alarms.append):
        raise OSError(f"Refused {key}")
    assert "Refused HIDDEN" in str(alarms[0])
