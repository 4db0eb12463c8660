"""What the fault matrix leaves out: no references, no plugin, repair, and the output."""

import asyncio
import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from sglang_bridge.client import EngineClient
from specroll.cli import app
from specroll.monitor import doctor as doctor_module
from tests.monitoring.test_repair import zero_the_draft
from tests.support import patches
from tests.support.tiny import parameters, perturb, with_new_map


def doctor(*arguments):
    return CliRunner().invoke(app, ["doctor", *map(str, arguments)])


def findings(*arguments):
    result = doctor(*arguments, "--json")
    charts = json.loads(result.stdout)["engines"]
    return result.exit_code, [
        [finding["name"] for finding in chart["findings"]] for chart in charts
    ]


@pytest.mark.essential
@pytest.mark.contract
def test_a_healthy_engine_gets_a_table_and_no_finding(engine):
    result = doctor(engine.url, "--model", engine.tiny.model, "--draft", engine.tiny.draft)
    assert result.exit_code == 0, result.output
    for text in (engine.url, "no finding", "probe accept length", "expected accept length"):
        assert text in result.stdout
    assert findings(engine.url) == (0, [[]])


def test_it_finds_a_dead_draft_unaided_and_repairs_it_when_given_the_weights(engine, shared_engine):
    tiny = engine.tiny
    victim, given = shared_engine(tiny), ["--model", tiny.model, "--draft", tiny.draft]
    healthy = victim.accept_length()
    zero_the_draft(victim)
    assert findings(victim.url) == (1, [["draft-accepts-nothing"]])
    assert findings(engine.url, victim.url) == (
        1,
        [["engines-disagree"], ["bad-engine", "engines-disagree"]],
    )

    victim.push_stock(parameters(perturb(tiny.load())), selector="target")
    assert findings(victim.url, *given, "--repair") == (0, [["stale-target", "draft-not-loaded"]])
    assert (findings(victim.url, *given), victim.accept_length()) == ((0, [[]]), healthy)


def test_it_works_without_the_plugin(qwen3, start_engine, tmp_path):
    draft = qwen3.load_draft()
    replace(draft, vocab=with_new_map(draft).vocab).save(tmp_path / "dead")
    engines = [
        start_engine(qwen3, plugin=False, draft=tmp_path / "dead"),
        start_engine(qwen3, plugin=False, setup=patches.simulate_acceptance),
        start_engine(qwen3, plugin=False, draft=None),
    ]
    assert [findings(engine.url) for engine in engines] == [
        (1, [["plugin-missing", "draft-accepts-nothing"]]),
        (1, [["plugin-missing", "simulated-acceptance"]]),
        (0, [[]]),
    ]
    assert json.loads(doctor(engines[2].url, "--json").stdout)["engines"][0]["speculation"] == "off"


def test_an_engine_that_cannot_apply_its_chat_template_is_probed_with_text(engine, monkeypatch):
    post = EngineClient.post

    def without_tokenize(client, route, *rest):
        return post(client, route.replace("tokenize", "absent"), *rest)

    monkeypatch.setattr(EngineClient, "post", without_tokenize)
    result = doctor(
        engine.url, "--model", engine.tiny.model, "--draft", engine.tiny.draft, "--json"
    )
    (chart,) = json.loads(result.stdout)["engines"]
    assert (chart["probe_accept_length"] >= 1, chart["expected_accept_length"]) == (True, None)


def test_an_engine_that_hangs_or_is_gone_is_a_finding(engine, monkeypatch):
    monkeypatch.setattr(doctor_module, "_LOOK_EVERY_S", 1.0)
    with engine.frozen():
        assert findings(engine.url, "http://127.0.0.1:1") == (1, [["out-of-service"]] * 2)
    asyncio.run(engine.client.pause())
    assert '"it is paused"' in doctor(engine.url, "--json").stdout


def test_a_slow_engine_is_waited_for_and_a_busy_one_needs_no_restart(
    qwen3, start_engine, monkeypatch
):
    monkeypatch.setattr(doctor_module, "_LOOK_EVERY_S", 0.05)
    engine = start_engine(qwen3, extra_flags=("--max-running-requests", "1"))
    assert findings(engine.url) == (0, [[]])

    monkeypatch.setattr(doctor_module, "_MAX_WAIT_S", 1.0)
    engine.stock.post("slow_down", {"forward_sleep_time": 0.1})
    assert findings(engine.url) == (0, [["engine-busy"]])


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["http://127.0.0.1:1", "--repair"], "Give --model, --draft or both"),
        (["127.0.0.1:1"], "is not a URL"),
        (["http://me:hunter2@127.0.0.1:1"], "must hold no password"),
    ],
)
def test_bad_usage_exits_with_2(arguments, reason):
    result = doctor(*arguments)
    assert (result.exit_code, reason in result.stderr, "hunter2" in result.output) == (
        2,
        True,
        False,
    )
