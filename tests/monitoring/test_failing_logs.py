"""An error in metrics or logging is reported, and ends no session."""

from rollout import Prompt
from tests.support.runs import read_lines
from tests.support.tiny import question


def test_a_session_goes_on_when_its_metrics_and_events_cannot_be_written(engine, join, capfd):
    def iterate():
        session.rollout([Prompt(question(1, 2), "3")])
        return session.sync()

    with join(engine, "monitor.on_alarm=stop") as session:
        metrics, events = (session.out / name for name in ("metrics.jsonl", "events.jsonl"))
        metrics.mkdir()
        assert iterate()["sync/verified_engines"] == 1
        (event,) = read_lines(events)
        assert (event["name"], event["engine"]) == ("metrics-failed", "metrics.jsonl")
        events.unlink()
        events.mkdir()
        assert iterate()["rollout/step"] == 1
        metrics.rmdir()
    assert "metrics-failed on events.jsonl: OSError: Cannot write" in capfd.readouterr().err
