"""What is said of MTP layers, in the order in which slime's hooks learn of them."""

import pytest

from sglang_bridge.protocol import Digests
from specroll.slime.mtp_check import MtpCheck
from specroll.slime.shared_store import TrainerReport
from tests.slime.test_target_check import LAYOUT, weights


def engine(value):
    return {"e": (LAYOUT, Digests(shards=weights(value), opaque={}))}


@pytest.mark.parametrize(
    ("served", "trained", "alarms"),
    [
        ([1, 2, 3, 4, 5], [1, 2, 3, 4, 5], "- - - - -"),
        ([1, 1, 2, 3, 4], [1, 2, 3, 4, 5], "- - - - -"),
        ([1, 1, 1, 1, 1], [1, 2, 3, 4, 5], "- - differs differs differs"),
        ([1, 1, 1, 4, 5], [1, 2, 3, 4, 5], "- - differs differs -"),
        ([1, 1, 1, 1, 1], [1, 1, 1, 1, 1], "- - - not-trained not-trained"),
        ([1, 1, 1, 1, 1], None, "- - - not-trained not-trained"),
        ([1, 1, 7, 7, 7], None, "- - differs differs differs"),
        ([0, 0, 0, 0, 0], None, "differs differs differs differs differs"),
    ],
    ids=["trained", "async", "stale", "recovered", "frozen", "absent", "changed", "zeros"],
)
def test_stale_lost_and_untrained_layers_are_named(served, trained, alarms):
    check, found, reports = MtpCheck(trainer_has_layers=bool(trained)), [], []
    for step, value in enumerate(served):
        check.observe_engines(step, engine(value), engine(step + 1))
        check.observe_trainer(reports)
        found += [alarm.name.removeprefix("mtp-") for alarm in check.alarms] or ["-"]
        if trained:
            reports = [TrainerReport(step, mtp_digests={LAYOUT.id: weights(trained[step])})]
    assert found == alarms.split()
