"""MTP layers are a draft like any other: digested, proved, named and repaired."""

import asyncio
import json

import pytest
from typer.testing import CliRunner

from specroll import Session, load_config
from specroll.cli import app
from tests.support import patches, task
from tests.support.engines import sync
from tests.support.families import MTP, mtp_checkpoint, tensors_of
from tests.support.runs import read_lines, write_config
from tests.support.tiny import perturb, question
from weight_sync import SyncError, Verdict, WeightSync

pytestmark = pytest.mark.contract

EH_PROJ = f"{MTP}eh_proj.weight"


def command(*words):
    result = CliRunner().invoke(app, list(map(str, words)))
    return result.exit_code, result.stdout


@pytest.mark.parametrize(
    ("family", "ranks", "transport"),
    [pytest.param("glm4_moe", 2, "gloo", marks=pytest.mark.essential), ("deepseek_v3", 1, "file")],
)
def test_mtp_layers_are_proved_after_a_push(start_engine, tmp_path, family, ranks, transport):
    engine = start_engine(mtp_checkpoint(tmp_path / "old", family), mtp=True, tensor_parallel=ranks)
    new = mtp_checkpoint(tmp_path / "new", family, 0.05)
    before = engine.weight_digests()
    names = {shard.name for shard, _ in before["draft"]}
    assert names == {name for name in tensors_of(new) if name.startswith(MTP)}

    (report,) = sync(engine, target=new.model, transport=transport)
    assert (report.problem, report.verdict, report.synced_draft) == (None, Verdict.VERIFIED, True)
    assert {shard.name for shard, _ in engine.weight_digests()["draft"] - before["draft"]} == names
    engine.assert_serves(new.load())

    with pytest.raises(SyncError, match=f"{EH_PROJ} is missing"):
        sync(engine, target={n: t for n, t in tensors_of(new).items() if n != EH_PROJ})
    (report,) = sync(engine, target=engine.tiny.load())
    assert (report.verdict, report.synced_draft) == (Verdict.VERIFIED, False)
    asyncio.run(WeightSync([engine.url]).sync(target=engine.tiny.load(), mtp=engine.tiny.model))
    assert engine.weight_digests() == before


@pytest.mark.sglang("has_cpu_speculation")  # without it, the probe nears doctor's deadline
def test_doctor_names_a_stale_layer_and_push_repairs_it(start_engine, tmp_path):
    tiny = mtp_checkpoint(tmp_path / "model", "glm4_moe")
    engine, tensors = start_engine(tiny, mtp=True), tensors_of(tiny)
    sync(engine, target=tensors | {EH_PROJ: -tensors[EH_PROJ]})
    doctor = ("doctor", engine.url, "--model", tiny.model, "--json")

    status, output = command(*doctor)
    (finding,) = json.loads(output)["engines"][0]["findings"]
    assert (status, finding["name"], EH_PROJ in finding["evidence"]) == (
        1,
        "draft-overwritten",
        True,
    )
    assert "MTP layers included" in command("push", engine.url, "--model", tiny.model)[1]
    status, output = command(*doctor)
    assert (status, json.loads(output)["engines"][0]["draft_verified"]) == (0, True), output


def test_a_session_restores_layers_that_an_offload_lost(start_engine, tmp_path):
    tiny = mtp_checkpoint(tmp_path / "model", "glm4_moe", 0.05)  # so that no bias is zero
    engine = start_engine(tiny, mtp=True, setup=patches.lose_weights_in_an_offload)
    settings = ["draft.kind=mtp", "rollout.max_reasoning_chars=null"]  # for slime's xgrammar
    config, policy = load_config(write_config(tmp_path, tiny), settings), tiny.load()
    layers = engine.weight_digests()["draft"]
    with Session(
        config,
        policy=policy,
        tools=[task.add],
        reward=lambda _: 0.0,
        engines=[engine.url],
        out=tmp_path / "run",
    ) as session:
        session.rollout([question(1, 2)])
        session.sleep()
        perturb(policy)
        row = session.sync()
    assert (row["sync/verified_engines"], row["spec/accept_length"] >= 1) == (1, True)
    events = read_lines(tmp_path / "run" / "events.jsonl")
    (event,) = (one for one in events if one["name"] in ("draft-lost", "draft-overwritten"))
    assert (event["repaired"], engine.weight_digests()["draft"]) == (True, layers)
    engine.assert_serves(policy)


@pytest.mark.sglang("has_cpu_speculation")
def test_layers_that_guess_nothing_are_turned_down(start_engine, tmp_path):
    tiny, options = mtp_checkpoint(tmp_path, "glm4_moe"), {"temperature": 0, "ignore_eos": True}
    engine = start_engine(tiny, mtp=True, lookup=False, adaptive_steps=True)
    (reply,) = engine.generate([[5, 6, 7]], max_new_tokens=96, **options)
    assert reply.counts.off_share > 0.5
    engine.assert_serves(tiny.load())
