import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from rollout.chat.chat_template import ChatTemplate
from specroll import Prompt, Session, load_config
from specroll.config.files import read_yaml
from specroll.slime.launch.config_files import read_settings
from specroll.task import tools_named
from tests.support import task
from tests.support.episodes import PROMPTS
from tests.support.runs import read_lines, write_config
from tests.support.scripted_engine import ScriptedEngine
from tests.support.trainers import on_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"
CONFIGS = EXAMPLES.parent / "configs"


@pytest.fixture
def config(qwen3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_config(tmp_path, qwen3)
    settings = yaml.safe_load(path.read_text())
    settings["draft"]["path"], settings["rollout"]["samples_per_prompt"] = str(qwen3.draft), 2
    path.write_text(yaml.safe_dump(settings))
    return path


def run(name, *arguments):
    argv, path = sys.argv, list(sys.path)
    sys.argv, sys.path[:0] = [name, *map(str, arguments)], [str(EXAMPLES)]
    try:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    finally:
        sys.argv, sys.path[:] = argv, path


def assert_trained(folder):
    rows = read_lines(next(folder.glob("run*/**/metrics.jsonl")))
    assert [row["sync/target_version"] for row in rows] == [1, 2]
    for row in rows:
        assert (row["sync/verified_engines"], row["health/alarms"], row["draft/updates"]) == (
            1,
            0,
            2,
        )
        assert row["train/logprob_gap"] < 1e-4
        assert row["spec/probe_accept_length"] == row["spec/expected_accept_length"] > 1


def test_every_example_is_run_here_or_imported_by_one_that_is():
    files = [f for f in EXAMPLES.rglob("[!_]*.*") if "__pycache__" not in f.parts]
    run_here = [f for f in files if f'{f.name}"' in Path(__file__).read_text()]
    sources = "".join(file.read_text() for file in run_here)
    assert [f.name for f in files if f not in run_here and f"from {f.stem} " not in sources] == []


def test_the_agent_calls_its_calculator_and_scores_its_answer(qwen3, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    call = '<tool_call>\n{"name": "calculator", "arguments": {"expression": "6 * 7"}}\n</tool_call>'
    chat = ChatTemplate(qwen3.model)
    engine = ScriptedEngine(chat, lambda text: "It is 42." if "tool\n42" in text else call)
    agent = runpy.run_path(str(EXAMPLES / "own_agent.py"))["agent"]
    prompts = [Prompt("Go", "42"), Prompt("Go", "2")]
    assert [e.reward for e in engine.play(prompts, agent=agent, samples_per_prompt=1)] == [1, 0]


@pytest.mark.parametrize("file", sorted(CONFIGS.glob("*.yaml")), ids=lambda file: file.name)
def test_a_shipped_config_loads_with_its_tools(file):
    if "specroll" in read_yaml(file):
        tools = read_settings(file).get("tools", ())
    else:
        tools = load_config(file).task.tools
    assert len(tools_named(tools)) == len(tools)


@pytest.mark.parametrize("mode", ["colocated", "disaggregated", "tools"])
def test_the_slime_example_puts_slime_run_into_a_launch_script(tmp_path, mode):
    """tests/slime/test_real_slime.py gives it slime's own script."""
    (scripts := tmp_path / "scripts").mkdir()
    (scripts / "run-qwen3-4B.sh").write_text("submit -- python3 train.py Qwen3-4B --colocate\n")
    subprocess.run([EXAMPLES / "slime/run-qwen3-8b.sh", tmp_path, mode], check=True)
    written = (scripts / "run-qwen3-8B-specroll.sh").read_text()
    found = re.match(r"submit -- specroll slime-run (\S+) -- python3 train.py Qwen3-8B", written)
    assert ("tools" in read_settings(Path(found[1]))) == (mode == "tools")
    assert ("--colocate" in written) == (mode != "disaggregated")


def test_the_hugging_face_example(engine, config):
    run("train_hugging_face.py", config, engine.url)
    assert_trained(config.parent)


def test_the_megatron_example(engine, config):
    on_ranks(2, run, "train_megatron.py", config, engine.url)
    assert_trained(config.parent)


def train_under_ddp(tiny, config, url, *overrides):
    policy = torch.nn.parallel.DistributedDataParallel(tiny.load())
    optimizer, seen = torch.optim.Adam(policy.parameters(), lr=1e-4), []
    options = {
        "tools": [task.add],
        "reward": task.reward,
        "engines": [url],
        "out": config.parent / "run",
    }
    with Session(load_config(config, overrides), policy=policy, **options) as session:
        with pytest.raises(ValueError, match="a prompt for each data-parallel rank"):
            session.rollout(PROMPTS[:1])
        for _ in range(2):
            batch = session.rollout(PROMPTS)
            with session.capture(batch):
                for part in batch.split(2):  # of 4 episodes on one rank, and 2 on the other
                    part.log_probs(policy(**part.inputs).logits).mean().backward()
            optimizer.step()
            seen.append(([group[0].label for group in batch.groups], session.sync()))
        rank = torch.distributed.get_rank()
        with pytest.raises((OSError, ZeroDivisionError), match="by zero"):
            session.save(lambda folder: 1 / (1 - rank))
        folder = session.save(lambda folder: (folder / f"rank-{rank}").touch())
    with Session(load_config(config), policy=policy, resume=True, **options) as session:
        assert session.load(lambda folder: (folder / f"rank-{rank}").stat())
        assert (session.step, list(folder.parent.iterdir())) == (2, [folder])
    return seen


def test_each_data_parallel_rank_gets_whole_groups_and_the_same_metrics(qwen3, engine, config):
    first, second = on_ranks(2, train_under_ddp, qwen3, config, engine.url)
    assert (first[0][0], second[0][0]) == (["4", "6"], ["5"])
    assert [row for _, row in first] == [row for _, row in second]
    assert_trained(config.parent)


@pytest.mark.own_engine
def test_all_ranks_train_the_draft_during_a_rollout(qwen3, start_engine, config):
    arguments = (qwen3, config, start_engine(qwen3).url, "draft.train_during_rollout=true")
    first, _ = on_ranks(2, train_under_ddp, *arguments)
    assert [(row["draft/updates"], row["sync/verified_engines"]) for _, row in first] == [
        (0, 1),
        (2, 1),
    ]


def test_the_example_that_breaks_a_draft_shows_it_repaired(qwen3, engine, config, capsys):
    config.write_text(config.read_text().replace("samples_per_prompt: 2", "samples_per_prompt: 3"))
    run("break_a_draft.py", engine.url, qwen3.draft, "--config", config)
    lines = capsys.readouterr().out.splitlines()[:6]
    steps = [{k: float(v) for k, v in re.findall(r"(\w+) ([\d.]+)", line)} for line in lines]
    assert [step["repairs"] for step in steps] == [0, 0, 0, 1, 0, 0]
    assert min(steps, key=lambda step: step["live"]) is steps[3]
    assert all(step["probe"] == steps[0]["probe"] > 2 for step in steps)
    events = read_lines(next(config.parent.glob("runs/*/events.jsonl")))
    assert [event["name"] for event in events] == ["draft-lost"]


@pytest.mark.own_engine
def test_the_acceptance_script_passes_on_cpu(config, capsys):
    with pytest.raises(SystemExit) as ended:
        run("acceptance.py", config)
    lines = capsys.readouterr().out.splitlines()[1:]
    assert (ended.value.code, [line[:2] for line in lines]) == (False, ["ok"] * 10), lines
