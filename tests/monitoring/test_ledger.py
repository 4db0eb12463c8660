"""What a run says that speculation saved."""

from types import SimpleNamespace

import pytest

from sglang_bridge.protocol import DecodeStats
from specroll.monitor.ledger import BREAK_EVEN_KEY, GPU_HOURS_KEY, NET_KEY, TOTAL_KEY, Ledger
from specroll.monitor.report.page import write_report
from specroll.monitor.step_line import step_line
from specroll.monitor.trends import SpeedupWatch
from specroll.slime.run_folder import earlier_rows
from specroll.slime.settings import SlimeSettings
from specroll.storage.run_dir import RunFolder
from tests.support.episodes import PROMPTS


def engine_with(*gpus, name="one", spent_s=0, plain_s=0):
    stats = DecodeStats(speedups={}, spent_s=spent_s, plain_s=plain_s)
    ranks = [SimpleNamespace(gpu=gpu) for gpu in gpus]
    return SimpleNamespace(instance=name, ranks=ranks, decode_stats=stats, draft=None)


def rows_of(ledger, nets, engine, first=0):
    rows = (ledger.add(step, net + 2, 2, [engine]) for step, net in enumerate(nets, first))
    return [
        {"rollout/step": step} | {key: value for key, value in row.items() if value is not None}
        for step, row in enumerate(rows, first)
    ]


def test_a_run_breaks_even_when_its_total_turns_positive_for_good():
    rows = rows_of(Ledger(), [-5, 6, -2, 3, 1], engine_with(None))
    assert [row[TOTAL_KEY] for row in rows] == [-5, 1, -1, 2, 3]
    assert [row.get(BREAK_EVEN_KEY) for row in rows] == [None, 1, None, 3, 3]
    assert [step_line("s", row, 9) for row in rows[3:]] == [
        "s | net saved +3.0 s, in all +2.0 s, broke even | 9 s",
        "s | net saved +1.0 s, in all +3.0 s | 9 s",
    ]


def test_a_gpu_that_trainer_and_engine_share_counts_once():
    ledger = Ledger()
    ledger.trainer_gpus = ["b", "c"]
    (row,) = rows_of(ledger, [1800], engine_with("a", "b"))
    assert (row[GPU_HOURS_KEY], "in all +1.50 GPU hours" in step_line("s", row, 9)) == (1.5, True)


def test_a_rollout_saves_what_its_slowest_engine_does():
    engines = [engine_with(spent_s=45, plain_s=100), engine_with(name="2", spent_s=20, plain_s=40)]
    assert SpeedupWatch().observe(engines, 50).saved_s == 55


def test_a_slime_run_goes_on_from_the_iteration_that_it_resumes(tmp_path):
    first, second = (RunFolder(tmp_path / name, SlimeSettings()) for name in "12")
    for row in rows_of(Ledger(), [-3600, 7200, 99], engine_with("a")):
        first.log_metrics(row)
    (ledger := Ledger()).resume(earlier_rows(second, 2))
    second.log_metrics(*rows_of(ledger, [3600], engine_with("a"), first=2))
    second.log_ending(RuntimeError("<b>out of memory"))
    page = write_report(tmp_path).read_text()
    for words in ("+2.00 GPU hours", "broke even in iteration 1", "&lt;b&gt;out of memory"):
        assert words in page


@pytest.mark.parametrize("key", ["spec/estimated_speedup", "spec/off_share", NET_KEY])
def test_the_report_plots_what_speculation_did(tmp_path, key):
    RunFolder(tmp_path / "run", SlimeSettings()).log_metrics({"rollout/step": 0, key: 0.5})
    assert write_report(tmp_path / "run").read_text().count("<img") == 1


def test_a_sessions_total_survives_a_resume_and_its_report_names_the_ending(engine, join):
    with pytest.raises(KeyboardInterrupt), join(engine) as session:  # noqa: PT012
        session.rollout(PROMPTS[:1])
        first = session.sync()
        session.save()
        raise KeyboardInterrupt
    assert "The run was interrupted." in (session.out / "report.html").read_text()
    with join(engine, resume=True) as session:
        session.load(lambda folder: None)
        session.rollout(PROMPTS[:1])
        second = session.sync()
    assert second[TOTAL_KEY] == pytest.approx(first[NET_KEY] + second[NET_KEY])
    upkeep_s = second["time/draft_s"] + second["time/checks_s"]
    assert upkeep_s < second["spec/overhead_s"] < upkeep_s + 2 * second["time/sync_s"]
    assert "The run finished." in (session.out / "report.html").read_text()
