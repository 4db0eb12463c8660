"""Wrong samples stop a run by default, and nothing that it has learnt is lost."""

import asyncio
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from typer.testing import CliRunner

from specroll import EngineError, HealthError, Session, grpo, load_config
from specroll.cli import app
from specroll.session import orchestrator
from tests.support import task
from tests.support.episodes import PROMPTS, play
from tests.support.runs import read_lines, write_config
from tests.support.tiny import perturb
from tests.support.trainers import on_ranks

LOSSY = {"server_args": {"speculative_accept_threshold_acc": 0.5}}


def make_lossy(engine):
    asyncio.run(engine.client.post("set_internal_state", LOSSY))


def alarm_names(run):
    return [event["name"] for event in read_lines(run / "events.jsonl")]


def checkpoints(run):
    return sorted(int(path.name) for path in (run / "checkpoints").iterdir())


def test_a_lossy_engine_is_not_joined(engine, join):
    make_lossy(engine)
    with pytest.raises(HealthError, match=r"lossy-acceptance on .* wrong samples"):
        join(engine)
    with pytest.raises(EngineError, match=r"accepts drafts from a probability of 0\.5"):
        play(engine)


def test_a_run_that_is_set_to_warn_goes_on_with_a_lossy_engine(engine, join):
    make_lossy(engine)
    with join(engine, "monitor.on_alarm=warn") as session:
        session.rollout(PROMPTS[:1])
        assert session.sync()["health/open_alarms"] == 1
    assert alarm_names(session.out) == ["lossy-acceptance"]


def test_a_checkpoint_without_the_policy_keeps_the_weights_of_the_stop(engine, join):
    with join(engine) as session:
        make_lossy(engine)
        with pytest.raises(HealthError, match="lossy-acceptance"):
            session.sync()
        session.save()
    assert (session.out / "stopped" / "000001" / "rank0-chunk0.pt").exists()


def test_a_script_that_catches_a_divergence_resumes_before_it_with_a_new_seed(
    engine, join, monkeypatch
):
    seeds, open_engines = [], orchestrator.open_engines

    def recording(config, *rest):
        seeds.append(config.seed)
        return open_engines(config, *rest)

    monkeypatch.setattr(orchestrator, "open_engines", recording)
    with join(engine, "draft.time_share=0") as session:
        session.sync()
        session.save()
        session.sync({"train/grad_norm": 1})
        session.sync({"train/grad_norm": torch.inf})
        with pytest.raises(HealthError, match="has diverged"):
            session.sync({"train/grad_norm": torch.inf})
        session.save()
    with join(engine, resume=True) as resumed:
        assert (resumed.out, resumed.step, len(set(seeds))) == (session.out, 1, 2)


def script_that_never_saves(tiny, client, config, out):
    model = tiny.load()
    policy = DistributedDataParallel(model)
    functions = {"reward": task.reward, "tools": [task.add]}
    with Session(config, policy=policy, **functions, engines=[client.url], out=out) as session:
        session.sync()
        perturb(model, 1e-3)
        if dist.get_rank() == 0:
            asyncio.run(client.post("set_internal_state", LOSSY))
        with pytest.raises(HealthError, match="lossy-acceptance"):
            session.sync()
    saved = torch.load(out / "stopped" / "000002" / "rank0-chunk0.pt")
    assert saved.keys() == model.state_dict().keys()
    return all(saved[name].equal(weight) for name, weight in model.state_dict().items())


def test_a_script_stops_on_all_ranks_with_its_weights_saved(engine, tmp_path):
    settings = [f"draft.path={engine.tiny.draft}"]
    config, run = load_config(write_config(tmp_path, engine.tiny), settings), tmp_path / "run"
    assert on_ranks(2, script_that_never_saves, engine.tiny, engine.client, config, run) == [1, 1]
    assert [file.name for file in run.glob("stopped/*/*")] == ["rank0-chunk0.pt"]
    assert len(read_lines(run / "metrics.jsonl")) == 2


@pytest.mark.essential
def test_a_gross_gap_stops_training_and_the_checkpoint_from_before_it_stays(
    engine, tmp_path, monkeypatch
):
    backward = grpo.Learner.backward

    def misscaled(learner, batch):
        if learner.steps_begun == 1:
            for layer in learner.policy.model.layers:
                layer.self_attn.scaling /= 100
        backward(learner, batch)

    monkeypatch.setattr(grpo, "Session", partial(Session, engines=[engine.url]))
    monkeypatch.setattr(grpo.Learner, "backward", misscaled)
    monkeypatch.setattr("specroll.storage.retention.Retention.best", None)
    settings = ["steps=9", "checkpoint.keep=1", f"draft.path={engine.tiny.draft}"]
    run = tmp_path / "run"
    command = ["train", str(write_config(tmp_path, engine.tiny)), "--out", str(run)]
    result = CliRunner().invoke(app, command + [w for one in settings for w in ("--set", one)])
    assert (result.exit_code, "for 3 iterations" in result.stderr) == (1, True)
    assert (checkpoints(run), (run / "stopped").exists()) == ([1, 4], False)


def test_a_collapse_is_named_and_the_checkpoint_from_before_it_stays(engine, join):
    settings = ["checkpoint.keep=1", "draft.time_share=0"]
    with join(engine, *settings, reward=lambda episode: level) as session:
        for level in (1, 1, 1, 0, 0, 0, 0):  # noqa: B007
            session.rollout([PROMPTS[0]] * 4)
            row = session.sync()
            session.save()
    assert (alarm_names(session.out), row["health/collapsed"]) == (["reward-collapsed"], 1)
    assert checkpoints(session.out) == [2, 7]
