"""Runs each Python block of the manual, with the names that it takes for granted."""

import ast
import asyncio
import inspect
import os
import shlex
import shutil
import sys
from contextlib import ExitStack
from functools import partial
from itertools import repeat
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
import torch
import yaml
from typer.testing import CliRunner

import draft
import rollout
import specroll
import weight_sync
from specroll import Prompt, Session, grpo
from specroll.cli import app
from tests.support import mcp_server, task
from tests.support.episodes import PROMPTS, flat
from tests.support.manual import BLOCKS
from tests.support.runs import ROLLOUT, read_lines, write_config
from tests.support.trainers import on_ranks

TUTORIAL = [block for block in BLOCKS if block.page == "tutorial.md"]
PYTHON = [block for block in BLOCKS if block.language == "python"]
covered = [block for block in TUTORIAL if block.mark.startswith("file: ")]


def runs(page, content):
    """Gives a test the page's Python block that holds `content`, as its argument `block`."""
    found = [block for block in PYTHON if block.page == page and content in block.text]
    covered.extend(found)
    return pytest.mark.parametrize("block", found or [None], ids=lambda _: page)


def run(block, **given):
    """Returns the block's names after it has run. It also has those of our packages."""
    assert block, "The page no longer has this block. Move this test with it, or delete it."
    packages = (specroll, rollout, weight_sync, draft)
    names = {name: getattr(package, name) for package in packages for name in package.__all__}
    names |= {"rollout": rollout, "torch": torch} | given
    code = compile(block.text, str(block), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.iscoroutine(result := eval(code, names)):
        asyncio.run(result)
    return names


def test_every_python_block_is_run():
    assert [str(block) for block in PYTHON if block not in covered] == []


def policy_gradient(log_probs, part):
    return -(log_probs * part.advantages).mean()


@pytest.fixture
def trainer(engine, tmp_path, monkeypatch):
    """A script's names, in a folder with its config. A `Session` joins the shared engine."""
    monkeypatch.chdir(tmp_path)
    config = write_config(tmp_path, engine.tiny)
    settings = yaml.safe_load(config.read_text()) | {"wandb": {"mode": "disabled"}}
    settings["draft"]["path"], settings["rollout"]["samples_per_prompt"] = str(engine.tiny.draft), 2
    config.write_text(yaml.safe_dump(settings))
    model = engine.tiny.load()
    with ExitStack() as sessions:

        def joining(*arguments, **options):
            options = {"tools": [task.add], "engines": [engine.url]} | options
            session = Session(*arguments, **options)
            sessions.callback(session.close)
            opened.append(session)
            return session

        def start(*overrides, reward=task.reward):
            return joining(specroll.load_config(config, overrides), policy=model, reward=reward)

        opened = []
        monkeypatch.setattr(specroll, "Session", joining)
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
        names = {"config": config, "model": model, "optimizer": optimizer, "score": task.reward}
        names |= {"calculator": task.add, "my_loss": policy_gradient}
        yield SimpleNamespace(run=partial(run, **names), start=start, sessions=opened, **names)


def rows_of(session):
    return read_lines(session.out / "metrics.jsonl")


@runs("README.md", "session.capture")
def test_the_loop(block, trainer):
    before = trainer.model.lm_head.weight.clone()
    rows = rows_of(trainer.run(block, loader=[PROMPTS] * 2)["session"])
    assert [(row["sync/verified_engines"], row["draft/updates"]) for row in rows] == [(1, 2)] * 2
    assert max(row["train/logprob_gap"] for row in rows) < 1e-4
    assert not trainer.model.lm_head.weight.equal(before)


@runs("agents.md", "def agent")
def test_an_agent(block, engine, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    agent = run(block, openai=openai)["agent"]
    settings = rollout.RolloutSettings(samples_per_prompt=2, max_response_tokens=48)
    manager = rollout.RolloutManager(engine.tiny.model, settings, agent=agent)
    for episode in flat(asyncio.run(manager.rollout([engine.url], [Prompt("What is 1?", "add")]))):
        assert (len(episode.turns), episode.reward) == (1, "add" in episode.answer)


@runs("gpu.md", "part.forward")
def test_a_pass_without_logits(block, trainer):
    trainer.run(block, batch=trainer.start().rollout(PROMPTS))
    assert trainer.model.lm_head.weight.grad.any()


@runs("long-runs.md", "session.save")
def test_a_stopped_script_resumes(block, trainer):
    def one_step(start, _stop):
        return [start]

    assert trainer.run(block, range=one_step)["step"] == 0
    saved = trainer.model.lm_head.weight.clone()
    trainer.model.lm_head.weight.data.zero_()
    assert trainer.run(block, range=one_step)["step"] == 1
    assert trainer.model.lm_head.weight.equal(saved)


@runs("recipes.md", "session.evaluate")
def test_an_evaluation(block, trainer, capsys):
    trainer.run(block, session=trainer.start(reward=lambda _: 0.25), held_out=PROMPTS)
    assert capsys.readouterr().out.splitlines()[-1] == "0.25"


@runs("recipes.md", ".filter(")
def test_dynamic_sampling(block, trainer):
    rewards = iter([0, 0, *range(1000)])
    brief = ["tool_choice=none", "reasoning=none", "max_turns=1", "max_response_tokens=2"]
    session = trainer.start(*(f"rollout.{one}" for one in brief), reward=lambda _: next(rewards))
    loader = iter([PROMPTS[:1], *repeat(PROMPTS * 7, 2)])
    groups = trainer.run(block, session=session, loader=loader)["batch"].groups
    assert [len({episode.reward for episode in group}) for group in groups] == [2] * 32


@runs("recipes.md", "session.submit")
def test_rollouts_that_overlap_training(block, trainer):
    session = trainer.start("rollout.max_staleness=1")
    batch = trainer.run(block, session=session, loader=repeat(PROMPTS[:1], 3))["batch"]
    assert [row["sync/target_version"] for row in rows_of(session)] == [1, 2]
    assert len(batch.trajectories) == 2


@runs("tool-calls.md", "mcp_tools")
def test_the_tools_of_an_mcp_server(block, trainer, monkeypatch):
    shutil.copy(mcp_server.__file__, "server.py")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    settings = yaml.safe_load(trainer.config.read_text())
    settings["rollout"]["tool_choice"] = "add"
    trainer.config.write_text(yaml.safe_dump(settings))
    trainer.run(block)
    (call,) = trainer.sessions[0].rollout(PROMPTS[:1]).trajectories[0].tool_calls
    assert call.result == str(sum(call.arguments.values()))


@runs("rollouts.md", "(Environment)")
def test_an_environment(block, engine):
    class Box:
        async def run(self, command):
            return command

        async def tests_pass(self):
            self.checks += 1
            return self.checks > 1

        async def stop(self):
            stopped.append(self.image)

    async def start_box(image):
        box = Box()
        box.image, box.checks = image, 0
        return box

    stopped, sandbox = [], run(block, start_box=start_box)["Sandbox"]
    # The schema ends each turn, whatever the model makes of a prompt that it was not trained on.
    settings = rollout.RolloutSettings(
        samples_per_prompt=1, reasoning="none", tool_choice="none", answer_schema={"const": 1}
    )
    manager = rollout.RolloutManager(engine.tiny.model, settings, environment=sandbox)
    prompts = [Prompt("Mend it.", metadata={"image": "repo"})]
    (episode,) = flat(asyncio.run(manager.rollout([engine.url], prompts)))
    assert (episode.reward, episode.scores["calls"], stopped) == (1, 0, ["repo"])
    assert "The tests still fail." in [message["content"] for message in episode.messages]


@runs("api.md", "RolloutManager(")
def test_a_rollout_manager(block, engine):
    given = {"model_folder": engine.tiny.model, "add": task.add, "score": task.reward}
    short = partial(rollout.RolloutSettings, max_response_tokens=ROLLOUT["max_response_tokens"])
    (group,) = run(block, urls=[engine.url], RolloutSettings=short, **given)["groups"]
    assert [episode.reward for episode in group] == [task.reward(one) for one in group] != []


@runs("api.md", "WeightSync(")
def test_a_weight_sync(block, engine):
    model = engine.tiny.load()
    model.lm_head.weight.data *= 1.5
    names = run(block, urls=[engine.url], model=model, folder=engine.tiny.draft)
    assert [report.verdict for report in names["reports"]] == [weight_sync.Verdict.VERIFIED]
    engine.assert_serves(model, "1")


def update_from_megatron(block, tiny):
    from tests.support import megatron, megatron_training

    chunks = megatron.build(tiny.load().config, tp=1, pp=1, adapt=megatron_training.adapt)
    megatron.randomise(chunks)
    torch.manual_seed(0)
    data = [[torch.randint(333, (16,)) for _ in range(4)] for _ in range(4)]
    names = run(
        block,
        model_chunks=chunks,
        draft=tiny.load_draft(),
        learner=None,
        forward_backward_func=lambda _: megatron_training.forward_backward(chunks, data, False),
        sampled_positions=lambda tokens: torch.arange(2, len(tokens)),
    )
    return len(names["sequences"]), names["learner"].current.version


@runs("api.md", "MegatronTarget(")
def test_a_draft_learns_from_megatron(block, qwen3):
    assert on_ranks(1, update_from_megatron, block, qwen3) == [(16, qwen3.load_draft().version + 1)]


def test_the_tutorial_runs_as_written(engine, tmp_path, monkeypatch):
    """With a tiny model in place of the hub's, on an engine that is running already."""
    for block in TUTORIAL:
        if block.mark.startswith("file: "):
            (tmp_path / block.mark.removeprefix("file: ")).write_text(block.text)
    script = "".join(block.text for block in TUTORIAL if block.mark == "run")
    tiny = ["--set", f"model={engine.tiny.model}", "--set", "draft.vocab_size=96"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(grpo, "Session", partial(Session, engines=[engine.url]))
    for line in script.splitlines():
        program, *words = shlex.split(line, comments=True)
        result = CliRunner().invoke(app, words + tiny)
        assert (program, result.exit_code) == ("specroll", 0), result.output

    rows = read_lines("runs/add/metrics.jsonl")
    assert [(row["sync/verified_engines"], row["tools/valid_call_rate"]) for row in rows] == [
        (1, 1)
    ] * 2
    assert Path("runs/add/report.html").is_file()
    assert Path("runs/add/checkpoints/000002/policy/model.safetensors").is_file()
