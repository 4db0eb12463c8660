import json

import pytest
from typer.testing import CliRunner

from specroll import TaskError
from specroll.cli import app
from specroll.trainer.dataset import read_episodes
from tests.support import task
from tests.support.runs import read_lines
from tests.support.tiny import question

ROWS = [{"prompt": question(a, 1), "label": a + 1} for a in range(4)]
SETTINGS = [
    "tool_choice=required",
    "samples_per_prompt=2",
    "max_reasoning_chars=30",
    "parallel_calls=false",
]
STRICT = [word for setting in SETTINGS for word in ("--set", f"rollout.{setting}")]


@pytest.fixture
def command(qwen3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, rows=ROWS, suffix=""):
        (tmp_path / "p.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        given = ["--model", str(qwen3.model), "--prompts", f"p.jsonl{suffix}", *arguments]
        return CliRunner().invoke(app, ["rollout", *given])

    return run


def test_episodes_are_written_in_the_order_of_their_prompts(engine, command):
    arguments = [engine.url, "--tools", task.__file__, "--out", "out/e.jsonl", *STRICT]
    result = command(*arguments)
    assert result.exit_code == 0, result.output
    assert result.stdout.startswith("Wrote 8 episodes")
    lines = read_lines("out/e.jsonl")
    assert [line["label"] for line in lines] == list("11223344")
    for line in lines:
        call = line["tool_calls"][0]
        assert (call["name"], call["result"]) == ("add", str(sum(call["arguments"].values())))
        assert len(line["loss_mask"]) == len(line["rollout_log_probs"]) == line["response_length"]
        assert isinstance(line["reward"], float)

    again = command(*arguments)
    assert (again.exit_code, "never overwritten" in again.stderr) == (2, True)
    assert read_lines("out/e.jsonl") == lines


def test_a_failed_episode_is_kept_and_is_a_finding(engine, command):
    rows = [{"prompt": question(1, 1)}, {"prompt": "7" * 2000}]
    result = command(
        engine.url, "--out", "e.jsonl", "--set", "rollout.samples_per_prompt=1", rows=rows
    )
    assert (result.exit_code, "leaves no room" in result.stderr) == (1, True)
    assert [line["status"] == "failed" for line in read_lines("e.jsonl")] == [False, True]


def test_a_dry_run_prints_the_prompts_as_read(command):
    result = command("--dry-run", suffix="@[2:]")
    assert [json.loads(line) for line in result.stdout.splitlines()] == [
        {"prompt": question(a, 1), "label": str(a + 1), "metadata": {}, "tools": None}
        for a in (2, 3)
    ]


@pytest.mark.parametrize(
    ("arguments", "status", "reason"),
    [
        ([], 2, "Give the URL"),
        (["--tools", "absent.py"], 2, "Cannot load the tools"),
        (["http://127.0.0.1:1", *STRICT], 2, "tool_choice is `required`"),
        (["http://127.0.0.1:1", "--set", "rollout.retries=0"], 1, "did not answer"),
    ],
)
def test_a_run_that_cannot_work_says_why_and_leaves_no_file(
    command, tmp_path, arguments, status, reason
):
    result = command("--out", "e.jsonl", *arguments)
    assert (result.exit_code, reason in result.stderr) == (status, True), result.output
    assert not (tmp_path / "e.jsonl").exists()


@pytest.mark.parametrize(
    ("row", "settings", "reason"),
    [
        ({}, ["rollout.tool_choice=addd"], "line 1: tool_choice is `addd`"),
        ({"tools": ["addd"]}, [], "line 2: A prompt names the tool addd"),
        ({"tools": []}, ["rollout.tool_choice=required"], "line 2: tool_choice is `required`"),
        ({"label": None}, [], "line 2: the label is null"),
        ({"prompt": "7" * 2000}, [], "line 2: A prompt of 20"),
        ({}, ["engine.flags=[--grammar-backend, outlines]"], "grammar backend outlines"),
        (
            {"prompt": [{"role": "system", "content": "-"}]},
            [
                "rollout.chat_template_kwargs={chat_template: \"{{ raise_exception('no system') "
                "if messages[0].role == 'system' else messages | map(attribute='content') | join "
                '}}"}'
            ],
            "line 2: The model's chat template refuses these messages: no system",
        ),
    ],
)
def test_a_dry_run_finds_what_a_run_would(command, row, settings, reason):
    overrides = [word for setting in settings for word in ("--set", setting)]
    result = command(
        "--dry-run", "--tools", task.__file__, *overrides, rows=[ROWS[0], ROWS[1] | row]
    )
    assert (result.exit_code, reason in result.stderr) == (2, True), result.output


def test_each_grammar_is_stored_once_and_read_back(engine, command, tmp_path):
    command(engine.url, "--tools", task.__file__, "--out", "e.jsonl", *STRICT)
    turns = [turn for line in read_lines("e.jsonl") for turn in line["grammars"]]
    assert sum("grammar" in turn for turn in turns) == len({turn["id"] for turn in turns}) < 4
    episodes = read_episodes(tmp_path / "e.jsonl", engine.tiny.model, 333)
    assert [episode.masks.allow_everything for episode in episodes] == [False] * 8

    (cut := tmp_path / "cut.jsonl").write_text((tmp_path / "e.jsonl").read_text().split("\n", 1)[1])
    with pytest.raises(TaskError, match="line 1: no earlier line has the grammar"):
        read_episodes(cut, engine.tiny.model, 333)
