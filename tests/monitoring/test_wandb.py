"""The real client, offline or against a port that refuses it."""

from urllib.parse import urlparse

import psutil
import pytest
import wandb

from specroll import ConfigError
from specroll.config.settings import WandbSettings, config_for
from specroll.monitor.alarms import Alarm
from specroll.monitor.logger import RunLogger
from specroll.monitor.wandb import WandbLogger, default_mode
from specroll.storage.run_dir import RunFolder
from tests.support.runs import read_lines, wandb_history


@pytest.fixture(autouse=True)
def _own_service():
    """wandb reads its environment once, and keeps one service process."""
    wandb.teardown()
    yield
    wandb.teardown()


@pytest.fixture
def home(monkeypatch, tmp_path):
    """A user's wandb files, with nothing in them. No run is started from them."""
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    return tmp_path


@pytest.mark.parametrize(
    ("machine", "setting", "mode"),
    [
        (urlparse(wandb.Settings().base_url).netloc, "", "online"),  # as `wandb login` stores it
        ("api.wandb.ai", "", "online"),
        ("127.0.0.1:1", "base_url = http://127.0.0.1:1", "online"),
        ("api.wandb.ai", "base_url = http://127.0.0.1:1", "offline"),
        ("api.wandb.ai", "mode = offline", "offline"),
        ("127.0.0.1:1", "", "offline"),
    ],
)
def test_wandb_is_online_with_a_key_for_its_server(home, monkeypatch, machine, setting, mode):
    (home / "netrc").write_text(f"machine {machine} login user password not-a-key\n")
    (home / "settings").write_text(f"[default]\n{setting}\n")
    assert default_mode() == mode
    monkeypatch.setenv("WANDB_MODE", "disabled")
    assert default_mode() == "disabled"


def test_a_user_who_is_not_logged_in_is_told_of_the_offline_run(home, capsys):
    WandbLogger(WandbSettings(), home, {}).close(failed=False)
    assert "wandb is offline" in capsys.readouterr().err


def test_a_run_that_is_extended_keeps_the_step_of_its_final_evaluation(tmp_path, monkeypatch):
    rows = [{"rollout/step": step, "sync/target_version": step + 1} for step in range(3)]
    tracker = WandbLogger(WandbSettings(), tmp_path, {})
    # An offline run cannot be resumed, so it is given the summary that a server would return.
    monkeypatch.setattr(type(wandb.run), "resumed", True)
    wandb.run.summary.update(rows[1] | {"rollout/step": 2, "eval/eval/reward": 1.0})
    tracker.catch_up(rows[:2])
    tracker.log(rows[2], {})
    tracker.close(failed=False)
    assert wandb_history(tmp_path) == rows[2:]


def test_a_server_that_is_down_leaves_an_offline_run(monkeypatch, tmp_path, caplog):
    variables = {"BASE_URL": "http://127.0.0.1:1", "API_KEY": "a1" * 20, "INIT_TIMEOUT": "1"}
    for name, value in (variables | {"ERROR_REPORTING": "false", "MODE": "online"}).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    tracker = WandbLogger(WandbSettings(), tmp_path, {})
    tracker.log({"rollout/step": 0, "spec/accept_length": 2.5}, {})
    tracker.close(failed=False)
    assert wandb_history(tmp_path) == [{"rollout/step": 0, "spec/accept_length": 2.5}]
    assert "wandb did not start online" in caplog.text


def test_a_service_that_dies_stops_nothing_and_loses_no_metrics(tmp_path, caplog):
    run = RunFolder(tmp_path / "run", config_for("m", []))
    others = set(psutil.Process().children())
    tracker = WandbLogger(WandbSettings(tables_every=1), run.path, {})
    recorder = RunLogger(run, tracker)
    (service,) = set(psutil.Process().children()) - others
    for step in range(4):
        if step == 1:
            service.kill()
        recorder.event(step, Alarm("bad-engine", "e", ""), is_new=True)
        recorder.iteration({"rollout/step": step}, {"e": {"spec/accept_length": 2.0}}, [])
    tracker.close(failed=False)
    assert [row["rollout/step"] for row in read_lines(run.path / "metrics.jsonl")] == [0, 1, 2, 3]
    assert caplog.text.count("The run goes on") == 1

    following = WandbLogger(WandbSettings(), tmp_path, {})
    following.log({"rollout/step": 0}, {})
    following.close(failed=False)
    assert wandb_history(tmp_path) == [{"rollout/step": 0}]


@pytest.mark.parametrize("flag", ["--api-key", "--ssl-keyfile-password", "--hf-token"])
def test_a_flag_with_a_secret_is_refused_without_repeating_it(flag):
    with pytest.raises(ConfigError, match=flag) as refusal:
        config_for("m", [f"engine.flags=[{flag}=hunter2]"])
    assert "hunter2" not in str(refusal.value)
