import base64
import json
import re
from html.parser import HTMLParser

import pytest
from typer.testing import CliRunner

from specroll.cli import app
from specroll.slime.settings import SlimeSettings
from specroll.storage.run_dir import RunFolder

HOSTILE = '</pre></td><script>alert(1)</script><img src="http://127.0.0.1:1/x">'
ROW = {"spec/accept_length": 2.5, "spec/accept_rate_pos/1": 0.7, "time/rollout_s": 3.0}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def run(tmp_path):
    (tmp_path / "trajectories").mkdir()
    files = {
        "metrics.jsonl": [
            ROW | {"rollout/step": step, "train/grad_norm": None} for step in range(3)
        ],
        "events.jsonl": [{"step": 1, "name": "draft-lost", "evidence": HOSTILE, "repaired": True}],
        "trajectories/000002.jsonl": [
            {"prompt": HOSTILE, "response": HOSTILE, "response_length": 1}
        ],
    }
    for name, lines in files.items():
        (tmp_path / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return tmp_path


def report(run):
    return CliRunner().invoke(app, ["report", str(run)])


def test_the_page_needs_no_network_and_model_text_stays_text(run):
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"rollout/step": 3, "spec')  # the run is still writing
    assert report(run).stdout.strip() == str(run / "report.html")
    page = Page(run / "report.html")
    assert ("script" in page.tags, page.text.count(HOSTILE)) == (False, 4)
    assert [link.partition(",")[0] for link in page.links] == ["data:image/svg+xml;base64"] * 3
    assert page.text.count("Not measured") == 1  # the policy
    assert b"<!-- alarm -->" in base64.b64decode(page.links[0].partition(",")[2])


def test_a_bad_folder_or_line_is_named(run):
    assert "has no metrics.jsonl" in report(run / "trajectories").stderr
    (run / "events.jsonl").write_text('\n{"name": 1}\n')
    result = report(run)
    assert (result.exit_code, "events.jsonl, line 2" in result.stderr) == (2, True)


def write_lines(file, lines):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_it_shows_the_policy_evaluations_own_metrics_and_conversations(run):
    keys = ["rollout/response_length", "rollout/scores/$\\bad$", "tools/add/calls", "train/my_kl"]
    keys += ["train/logprob_gap", "eval/held_out/reward"]
    write_lines(run / "metrics.jsonl", [dict.fromkeys([*keys, "rollout/step"], 1)])

    def episode(number):
        asked = [
            {"role": "system", "content": "Be brief. " * 40},
            {"role": "user", "content": f"Question {number // 8}?"},
        ]
        messages = [*asked, {"role": "tool", "content": "The result"}]
        fields = {"label": "The label", "scores": {"format": 0.25}, "reward": number % 2}
        return {"prompt": asked, "messages": messages, "response_length": 1, **fields}

    write_lines(run / "trajectories" / "000002.jsonl", map(episode, range(64)))
    write_lines(run / "evaluations" / "held_out" / "000002.jsonl", [episode(800)])
    assert report(run).exit_code == 0
    page = Page(run / "report.html")
    assert len(page.links) == len(keys) + 1  # the accept length, for its alarm
    for text in ("train/my_kl", "The result", "The label", "format: 0.25", "0: Question 100?"):
        assert text in page.text
    assert [page.text.count(f": Question {number}?") for number in range(8)] == [1] * 8


def test_failed_episodes_and_tool_errors_are_counted_at_the_top(run):
    failures = {"rollout/failed_episodes": 15, "eval/a/failed_episodes": 1, "tools/add/errors": 0}
    write_lines(run / "metrics.jsonl", (failures | {"rollout/step": step} for step in range(2)))
    assert report(run).exit_code == 0
    text = Page(run / "report.html").text
    assert ("failed episodes32" in text, "tool errors" in text) == (True, False)


def test_a_long_run_gives_a_small_page(run):
    steps, event = range(10_000), {"name": "draft-lost", "evidence": "gone", "repaired": True}
    write_lines(run / "metrics.jsonl", (ROW | {"rollout/step": step} for step in steps))
    events = (event | {"step": step, "engine": f"e{n}"} for step in steps for n in range(8))
    write_lines(run / "events.jsonl", events)
    assert report(run).exit_code == 0
    assert "0 to 9999, 80000 times" in Page(run / "report.html").text
    assert (run / "report.html").stat().st_size < 500_000


@pytest.mark.parametrize("given", ["", "specroll/runs"])
def test_the_starts_of_a_slime_run_are_joined_without_what_a_resume_ran_again(tmp_path, given):
    starts = {"20270101-000000": (range(6), 1.5), "20270102-000000": (range(3, 5), 2.5)}
    for name, (steps, length) in starts.items():
        folder = RunFolder(tmp_path / "specroll" / "runs" / name, SlimeSettings())
        for step in steps:
            folder.log_metrics({"rollout/step": step, "spec/accept_length": length})
            folder.log_event({"step": step, "name": f"alarm-{length}-{step}"})
        folder.close()
    assert report(tmp_path / given).exit_code == 0
    text = Page(tmp_path / given / "report.html").text
    assert ("iterations5" in text, "last accept length2.50" in text) == (True, True)
    expected = {"1.5-0", "1.5-1", "1.5-2", "2.5-3", "2.5-4"}
    assert set(re.findall(r"alarm-(\d\.5-\d)", text)) == expected


def test_unrelated_runs_in_one_folder_are_not_joined(run):
    assert "has no metrics.jsonl" in report(run.parent).stderr
