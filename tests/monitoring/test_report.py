import base64
import json
from html.parser import HTMLParser

import pytest
from typer.testing import CliRunner

from specroll.cli import app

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
    assert ("script" in page.tags, page.text.count(HOSTILE)) == (False, 3)
    assert [link.partition(",")[0] for link in page.links] == ["data:image/svg+xml;base64"] * 3
    assert page.text.count("Not measured") == 1  # the reward
    assert b"<!-- alarm -->" in base64.b64decode(page.links[0].partition(",")[2])


def test_a_bad_folder_or_line_is_named(run):
    assert "has no metrics.jsonl" in report(run / "trajectories").stderr
    (run / "events.jsonl").write_text('\n{"name": 1}\n')
    result = report(run)
    assert (result.exit_code, "events.jsonl, line 2" in result.stderr) == (2, True)
