import re
from functools import partial

import pytest
from typer.testing import CliRunner

from sglang_bridge.launch.process import EngineProcess
from specroll.bench import arms
from specroll.bench.results import Results, Rollout, advice
from specroll.cli import app
from tests.support.forking import ForkedServer
from tests.support.runs import read_lines, write_config


@pytest.mark.own_engine
def test_bench_measures_each_arm_on_real_engines(qwen3, tmp_path, monkeypatch):
    monkeypatch.setattr(arms, "EngineProcess", partial(EngineProcess, spawn=ForkedServer))
    out, config = tmp_path / "bench", write_config(tmp_path, qwen3)
    settings = f"--set draft.path={qwen3.draft}"
    command = f"bench {config} --out {out} {settings} --batch 8 --batch 2 --rounds 1 --iterations 1"
    result = CliRunner().invoke(app, command.split())

    assert result.exit_code == 0, result.stderr
    results = Results.model_validate_json((out / "bench.json").read_text())
    assert (list(results.rollouts), len(results.iterations)) == ([2, 8], 1)
    for size in (2, 8):
        assert [r.verify_steps for r in results.of(size, "none")] == [0]
        assert all(r.accepted > r.verify_steps / 2 for r in results.of(size, "frozen"))
        assert sorted(results.step_speedups[size]) == [0, 1, 2, 3]
        assert f"{results.speedup(size, 'online'):.2f}" in result.stdout
    assert result.stdout.endswith(advice(results) + "\n")
    updates = {
        name: [row["draft/updates"] for row in read_lines(out / name / "metrics.jsonl")]
        for name in ("frozen", "online")
    }
    assert updates == {"frozen": [0], "online": [2]}
    assert CliRunner().invoke(app, command.split()).exit_code == 2


@pytest.mark.soak
def test_bench_times_an_untrained_draft_before_it_learns(qwen3, tmp_path, monkeypatch):
    monkeypatch.setattr(arms, "EngineProcess", partial(EngineProcess, spawn=ForkedServer))
    out, config = tmp_path / "bench", write_config(tmp_path, qwen3)
    settings = "--set draft.distill_updates=0 --set draft.max_updates=60"
    command = f"bench {config} --out {out} {settings} --batch 2 --rounds 1 --iterations 2"
    result = CliRunner().invoke(app, command.split())

    assert result.exit_code == 0, result.stderr
    assert "before any training" in result.stdout
    results = Results.model_validate_json((out / "bench.json").read_text())
    (swept,), rows = results.of(2, "online"), read_lines(out / "online" / "metrics.jsonl")
    assert 1 + swept.accepted / swept.verify_steps < rows[1]["spec/accept_length"]
    for row, seconds in zip(rows, results.iterations, strict=True):
        assert seconds["online"]["upkeep"] > row["draft/train_s"] > 0


@pytest.mark.parametrize(
    ("speedups", "seconds", "words"),
    [
        ({1: {0: 1, 1: 1.4, 3: 1.3}, 8: {0: 1, 1: 0.9}}, 1, "draft_steps: 1. .* 0 for batch 8.$"),
        ({1: {0: 1, 1: 0.9}, 8: {0: 1, 1: 0.9}}, 1, "does not pay"),
        ({1: {0: 1, 1: 1.4}, 4: {0: 1, 1: 0.9}}, 1, "draft_steps: 1. .* 0 for batch 8.$"),
        ({}, 1, r"draft_steps: 3.*\n.*engine.draft_steps=5.$"),
        ({1: {0: 1, 1: 1.4}}, 3, "does not pay"),
    ],
)
def test_the_advice_follows_the_figures(speedups, seconds, words):
    times = {"none": 2, "frozen": seconds, "online": seconds}
    rollouts = {
        a: Rollout(tokens=9, seconds=s, verify_steps=0, accepted=0) for a, s in times.items()
    }
    results = Results(
        concurrency=8,
        draft_steps=3,
        iterations=[{arm: {"rollout": s} for arm, s in times.items()}],
        rollouts={1: [rollouts]},
        step_speedups=speedups,
    )
    assert re.search(words, advice(results))
