import re

import pytest

from sglang_bridge.counts import AcceptCounts
from sglang_bridge.weights.digest import Drift
from specroll.monitor.alarms import FIXES, Alarm, AlarmLog
from specroll.monitor.diagnose import EngineHealth, calibrated_tolerance, diagnose
from specroll.monitor.trends import CollapseWatch, TrafficWatch
from tests.monitoring.test_fault_matrix import MANUAL


def probed(steps, expected=None, engine="e", **more):
    """For 120 tokens."""
    counts = [count and AcceptCounts(count, 120 - count) for count in (steps, expected)]
    return EngineHealth(
        engine, probe=counts[0], expected=counts[1], **{"draft_is_verified": True} | more
    )


@pytest.mark.parametrize(
    ("fleet", "names"),
    [
        ([probed(42, 40)], []),
        ([probed(119, 110)], []),
        ([probed(120)], []),
        ([probed(120, draft_is_verified=False)], ["draft-accepts-nothing"]),
        ([probed(50, 40)], ["draft-not-running"]),
        ([probed(40), probed(42), probed(90)], ["bad-engine"]),
        ([probed(40, 40), probed(90, 88)], []),
        ([EngineHealth("e", unverifiable="it is quantised")], ["unverifiable"]),
    ],
)
def test_a_low_accept_length_is_a_finding_only_if_more_was_expected(fleet, names):
    assert [alarm.name for alarm in diagnose(fleet, 0.15)] == names


def test_a_push_is_a_repair_only_if_the_probe_recovers():
    drifts = [Drift("draft", ("fc.weight",), is_total=False)]
    assert [alarm.repaired for alarm in diagnose([probed(40, 40, drifts=drifts)])] == [True]
    assert [alarm.repaired for alarm in diagnose([probed(99, 40, drifts=drifts)])] == [False] * 2


def test_calibration_widens_the_tolerance_but_cannot_hide_a_dead_draft():
    assert calibrated_tolerance([probed(40, 40)]) == 0.15
    assert calibrated_tolerance([probed(43, 40)]) == pytest.approx(0.225)
    dead = [probed(120, 40)]
    assert diagnose(dead, calibrated_tolerance(dead))


def test_an_alarm_is_news_again_only_after_it_has_cleared():
    log, alarm, news = AlarmLog(), Alarm("bad-engine", "e", ""), []
    for alarms in ([alarm, alarm], [alarm], [], [alarm]):
        news.append(len(log.new_alarms(alarms)))
        log.end_iteration()
    assert news == [1, 0, 0, 1]


def test_traffic_is_judged_on_enough_steps_and_does_not_flap():
    watch = TrafficWatch()
    steps = [(300, 600), (10, 0), (300, 600), (300, 250), (300, 330), (300, 500)]
    raised = [bool(watch.observe(AcceptCounts(*counts))) for counts in steps]
    assert raised == [False, False, False, True, True, False]


@pytest.mark.parametrize(
    ("before", "reason"), [(300, "and has been 2.00"), (45, "so hardly any draft token")]
)
def test_an_unsuited_draft_is_said_to_have_fallen_only_if_it_has(before, reason):
    watch = TrafficWatch()
    assert watch.observe(AcceptCounts(300, before)) == []
    (alarm,) = watch.observe(AcceptCounts(300, 30))
    assert f"is 1.10, {reason}" in alarm.evidence


@pytest.mark.parametrize(("alone", "is_dead"), [((), False), ((200, 100), False), ((298, 2), True)])
def test_lookup_does_not_hide_a_dead_network_in_live_traffic(alone, is_dead):
    live = AcceptCounts.binned([150, 50, 100], alone=alone)
    assert bool(TrafficWatch().observe(live, steps_vary=True)) == is_dead
    assert CollapseWatch(expects_accepts=True).observe(live) == is_dead


def test_the_manual_explains_every_alarm():
    first_cells = "".join(re.findall(r"(?m)^\| (`[^|]*)\|", MANUAL.read_text()))
    assert [name for name in FIXES if f"`{name}`" not in first_cells] == []
