import asyncio
import json
import re

import pytest
import torch

from specroll import HealthError
from specroll.monitor.ledger import BREAK_EVEN_KEY, GPU_HOURS_KEY
from specroll.monitor.wandb_workspace import workspace
from tests.support.episodes import PROMPTS
from tests.support.runs import metric_keys, read_lines, wandb_history, wandb_records
from tests.support.tiny import parameters, perturb

SECRETS = {"WANDB_API_KEY": "a1" * 20, "HF_TOKEN": "hf_not_a_real_token"}


def zero_the_draft(engine):
    draft = engine.tiny.load_draft()
    zeros = {name: torch.zeros_like(tensor) for name, tensor in draft.weights.items()}
    engine.push_stock(draft.tensors() | zeros, selector="draft")


def test_what_breaks_after_a_sync_is_repaired_before_it_samples(qwen3, engine, join, monkeypatch):
    for name, value in SECRETS.items():
        monkeypatch.setenv(name, value)
    rows, policy = [], qwen3.load()
    with join(engine, "wandb.tables_every=2", "draft.time_share=0", policy=policy) as session:
        for step in range(4):
            if step in (1, 2):
                zero_the_draft(engine)
            if step == 3:
                engine.push_stock(parameters(perturb(qwen3.load())), selector="target")
            batch = session.rollout(PROMPTS)
            with session.capture(batch):
                policy(**batch.split(12)[0].inputs)
            rows.append(session.sync())

    assert all(row["spec/accept_length"] > 1.5 and row["train/logprob_gap"] < 1e-4 for row in rows)
    assert [(r["health/alarms"], r["health/repairs"]) for r in rows] == [
        (0, 0),
        (1, 1),
        (0, 1),
        (1, 1),
    ]
    events = [(e["step"], e["name"], e["repeat"]) for e in read_lines(session.out / "events.jsonl")]
    assert events == [
        (1, "draft-lost", False),
        (2, "draft-lost", True),
        (3, "target-corrupted", False),
    ]

    records = list(wandb_records(session.out))
    alerts = [record.alert for record in records if record.HasField("alert")]
    assert [alert.title for alert in alerts] == [
        f"{n}: {engine.url}" for n in ("draft-lost", "target-corrupted")
    ]
    assert "After the push, the probe's accept length is" in alerts[0].text
    axes = {r.metric.name: r.metric.step_metric for r in records if r.HasField("metric")}
    assert {axes[key] for key in rows[0] if key != "rollout/step"} == {"rollout/step"}
    first, second = wandb_history(session.out, tables=True)
    assert (first["rollout/step"], second["rollout/step"]) == (0, 2)
    engines, episodes = (
        json.loads(
            next(
                session.out.glob(f"wandb/offline-*/files/{second[f'tables/{name}.path']}")
            ).read_text()
        )
        for name in ("engines", "episodes")
    )
    (shown,) = (dict(zip(engines["columns"], row, strict=True)) for row in engines["data"])
    assert (shown["engine"], shown["spec/accept_length"]) == (
        engine.url,
        rows[2]["spec/accept_length"],
    )
    saved = {line["response"] for line in read_lines(session.out / "trajectories" / "000002.jsonl")}
    assert {row[1] for row in episodes["data"]} <= saved
    assert len(episodes["data"]) == 8
    assert len({row[0] for row in episodes["data"]}) == len(PROMPTS)

    written = b"".join(file.read_bytes() for file in session.out.rglob("*") if file.is_file())
    for secret in (*SECRETS.values(), engine.client.admin_key):
        assert secret.encode() not in written


def test_a_run_that_is_set_to_stop_stops_for_what_no_push_repairs(engine, join):
    with join(engine, "monitor.on_alarm=stop") as session:
        session.rollout(PROMPTS)
        zero_the_draft(engine)
        assert session.sync()["health/repairs"] == 1
        lowered = {"server_args": {"speculative_accept_threshold_acc": 0.5}}
        asyncio.run(engine.client.post("set_internal_state", lowered))
        with pytest.raises(HealthError, match=r"lossy-acceptance on .* monitor.on_alarm"):
            session.sync()
    assert len(read_lines(session.out / "metrics.jsonl")) == 2


def test_the_workspace_view_plots_keys_that_a_run_logs():
    view = workspace("team", "project")
    view._to_model()  # as `save` sends it
    *plots, table = [plot for section in view.sections for plot in section.panels]
    keys = metric_keys(1) | {"eval/held_out/reward", "rollout/scores/format"}
    keys |= {GPU_HOURS_KEY, BREAK_EVEN_KEY}  # which test_ledger.py finds
    assert table.table_name == "tables/episodes"
    assert {key for plot in plots for key in plot.y} <= keys
    assert all(
        plot.y or any(re.fullmatch(plot.metric_regex, key) for key in keys) for plot in plots
    )
