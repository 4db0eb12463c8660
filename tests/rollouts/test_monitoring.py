import pytest

from rollout.diagnosis import Evidence, diagnose
from rollout.tracking import default_mode
from sglang_bridge.counts import AcceptCounts


def test_accept_length_pools_verify_steps():
    counts = AcceptCounts.total([AcceptCounts((3,)), AcceptCounts((1, 2, 0, 2))])
    assert counts.accept_length == 2.0
    assert [counts.rate_at(position) for position in (1, 2, 3, 4)] == [0.5, 0.25, 0.25, 0.0]
    assert AcceptCounts((1,)).accept_length == 1.0
    assert AcceptCounts().accept_length is None


@pytest.mark.parametrize(
    ("evidence", "names"),
    [
        (Evidence("e", True, (), 2.9, 3.0), []),
        (Evidence("e", True, (), 1.02, 1.1), []),
        (Evidence("e", True, (), 1.2, 3.0), ["draft-not-running"]),
        (Evidence("e", False), ["unverifiable"]),
    ],
)
def test_a_low_accept_length_is_a_finding_only_if_more_was_expected(evidence, names):
    assert [alarm.name for alarm in diagnose(evidence)] == names


def test_wandb_is_offline_unless_the_user_is_logged_in(monkeypatch, tmp_path):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert default_mode() == "offline"
    (tmp_path / "netrc").write_text("machine api.wandb.ai login user password not-a-key\n")
    assert default_mode() == "online"
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert default_mode() == "disabled"
