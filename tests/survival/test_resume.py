import json
import os
import random
import shutil
import subprocess
import time
from functools import partial
from itertools import islice

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from specroll import ConfigError, Session, grpo, load_config
from specroll.cli import app
from specroll.config.settings import config_for
from specroll.storage.run_dir import RunFolder
from specroll.task import Task
from tests.support.episodes import PROMPTS
from tests.support.runs import read_lines, wandb_history, write_config
from tests.support.tiny import perturb, with_new_map
from tests.support.trainers import started

STEPS = 8


def train_on(url, config, out, marker):
    os.environ.pop("WANDB_SERVICE", None)  # that of the tests, which would outlive this driver
    grpo.Session = partial(Session, engines=[url])
    marker.touch()
    grpo.train(config, Task.load(config), out, resume=True)


@pytest.mark.soak
def test_a_driver_that_is_killed_again_and_again_loses_and_repeats_nothing(qwen3, engine, tmp_path):
    config = load_config(write_config(tmp_path, qwen3), [f"steps={STEPS}", "checkpoint.keep=1"])
    out, marker = tmp_path / "run", tmp_path / "started"
    rng, kills = random.Random(0), 0

    def progress():
        return max((path.name for path in out.glob("checkpoints/0*")), default="")

    # In start-up, in a checkpoint, and anywhere in an iteration.
    moments = [marker.exists, lambda: any(out.glob("checkpoints/.partial*"))]
    while progress() < f"{STEPS - 2:06d}":
        marker.unlink(missing_ok=True)
        due, before = moments.pop(0) if moments else None, progress()
        with started(train_on, engine.url, config, out, marker) as driver:  # ends with SIGKILL
            while not (due() if due else progress() > before):
                assert driver.is_alive()
                time.sleep(0.001)
            time.sleep(0 if kills == 1 else rng.uniform(0, 0.7))
        kills += 1
    with started(train_on, engine.url, config, out, marker) as driver:
        driver.join()
        assert driver.exitcode == 0

    rows = read_lines(out / "metrics.jsonl")
    assert kills >= 4
    assert [row["rollout/step"] for row in rows] == list(range(STEPS))
    assert wandb_history(out) == rows
    assert len({run.name.split("-")[-1] for run in out.rglob("offline-run-*")}) == 1
    assert all(row["train/logprob_gap"] < 1e-4 for row in rows)
    order = grpo.shuffled_forever(Task.load(config).prompts, config.seed)
    for step in range(STEPS):
        asked = [e["prompt"] for e in read_lines(out / "trajectories" / f"{step:06d}.jsonl")]
        assert asked == [prompt.content for prompt in islice(order, 2) for _ in range(4)]
    *best, checkpoint = sorted((out / "checkpoints").iterdir())
    assert [path.name.isdecimal() for path in best] in ([], [True])
    assert torch.load(checkpoint / "trainer.pt")["optimizer"]["state"][0]["step"] == STEPS
    draft_steps = load_file(checkpoint / "draft/training/state.safetensors")["step.fc.weight"]
    assert draft_steps == sum(r["draft/updates"] for r in rows)


def iterate(session, policy):
    batch = session.rollout(PROMPTS)
    with session.capture(batch):
        policy(**batch.split(12)[0].inputs)
    perturb(policy, 1e-3)
    return session.sync()


def constant(episode):
    """With it the best checkpoint is the newest, and not one that sampling has picked."""
    return 1.0


def test_a_resumed_session_is_as_at_its_checkpoint(qwen3, engine, join, tmp_path):
    policy = qwen3.load()
    with_new_map(qwen3.load_draft()).save(tmp_path / "draft")
    draft = f"draft.path={tmp_path}/draft"
    with join(engine, draft, policy=policy, reward=constant, resume=True) as session:
        assert not session.load(pytest.fail)
        for _ in range(3):
            row = iterate(session, policy)
            folder = session.save(lambda at: torch.save(policy.state_dict(), at / "mine.pt"))
        saved = engine.weight_digests()
        with pytest.raises(ConfigError, match="still going"):
            join(engine, resume=True)
        lost = iterate(session, policy)
    assert sorted(path.name for path in folder.parent.iterdir()) == ["000002", "000003"]
    assert engine.weight_digests() != saved

    policy = qwen3.load()
    with join(engine, "draft.path=null", policy=policy, resume=True) as session:
        with pytest.raises(ConfigError, match="Call `load` first"):
            session.rollout(PROMPTS)
        assert session.load(lambda at: policy.load_state_dict(torch.load(at / "mine.pt")))
        assert (session.step, engine.weight_digests()) == (3, saved)
        again = session.sync()

    assert again["spec/probe_accept_length"] == row["spec/probe_accept_length"]
    rows = read_lines(session.out / "metrics.jsonl")
    assert (rows[2:], wandb_history(session.out)) == ([row, again], rows)
    (attempt,) = (session.out / "attempts").iterdir()
    assert read_lines(attempt / "metrics.jsonl") == [lost]
    assert len(read_lines(attempt / "trajectories" / "000003.jsonl")) == 12
    optimizer = load_file(session.out / "draft" / "training" / "state.safetensors")
    assert optimizer["step.fc.weight"] == sum(row["draft/updates"] for row in rows) > 0


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "run").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "small", disk]).returncode:
        pytest.skip("needs the right to mount a filesystem")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.root
@pytest.mark.parametrize("room", [0, 2**20, 3 * 2**20])
def test_a_full_disk_is_named_and_leaves_the_last_checkpoint_whole(
    qwen3, engine, join, small_disk, tmp_path, room
):
    settings = ("checkpoint.keep=1", "wandb.mode=disabled")
    learner = grpo.Learner(load_config(write_config(tmp_path, qwen3)), PROMPTS)
    with join(engine, *settings, policy=learner.policy, reward=constant) as session:
        grpo.iterate(session, learner)
        first = session.save(learner.write)
        before = {path: path.read_bytes() for path in first.rglob("*") if path.is_file()}
        grpo.iterate(session, learner)
        ballast = small_disk / "ballast"
        ballast.write_bytes(bytes(shutil.disk_usage(small_disk).free - room))
        with pytest.raises(OSError, match=r"the disk is full.*000001 is complete"):
            session.save(learner.write)
        assert list(first.parent.iterdir()) == [first]
        assert all(path.read_bytes() == content for path, content in before.items())

        ballast.unlink()
        second = session.save(learner.write)
        assert sorted(first.parent.iterdir()) == [first, second]
        grpo.iterate(session, learner)  # which shows that the second is sound
        assert list(first.parent.iterdir()) == [second]


def test_a_line_that_was_cut_off_is_set_aside(tmp_path):
    run = RunFolder(tmp_path, config_for("m", []))
    run.log_metrics({"rollout/step": 0})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"rollout/st')
    run.logs.rmdir()  # to make room, say
    run.rewind(1)
    run.log_metrics({"rollout/step": 1})
    assert read_lines(tmp_path / "metrics.jsonl") == [{"rollout/step": 0}, {"rollout/step": 1}]
    assert next(tmp_path.glob("attempts/*/metrics.jsonl")).read_text() == '{"rollout/st'


@pytest.mark.parametrize(
    ("file", "content", "arguments", "reason"),
    [
        ("run.json", {"format": 2, "id": "a"}, [], "Upgrade specroll"),
        ("checkpoints/000001/checkpoint.json", {"format": 2}, [], "its format is 2"),
        ("checkpoints/000001/checkpoint.json", [], [], "move its folder away"),
        ("notes", "", ["--set", "seed=1"], "has seed: 0"),
    ],
)
def test_what_cannot_be_resumed_is_refused_and_left_alone(
    qwen3, tmp_path, file, content, arguments, reason
):
    out = tmp_path / "run"
    RunFolder(out, load_config(write_config(tmp_path, qwen3))).close()
    (out / file).parent.mkdir(parents=True, exist_ok=True)
    (out / file).write_text(json.dumps(content))
    before = sorted(out.rglob("*"))
    result = CliRunner().invoke(app, ["train", "--resume", "--out", str(out), *arguments])
    assert (result.exit_code, reason in result.stderr) == (2, True), result.stderr
    assert sorted(out.rglob("*")) == before


def test_only_a_run_folder_is_resumed(tmp_path):
    (tmp_path / "precious").touch()
    for arguments, reason in ([], "needs --out"), (["--out", str(tmp_path)], "never overwritten"):
        result = CliRunner().invoke(app, ["train", "--resume", *arguments])
        assert (result.exit_code, reason in result.stderr) == (2, True)
