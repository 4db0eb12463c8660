"""Any draft with weights of its own is kept from the policy's pushes, digested and monitored."""

import asyncio
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from sglang_bridge import versions
from sglang_bridge.errors import EngineRefusalError
from sglang_bridge.protocol import DraftInfo
from specroll import Session, load_config
from specroll.cli import app
from specroll.slime.engines import SlimeEngines
from specroll.slime.mtp_check import MtpCheck
from specroll.slime.target_check import TargetCheck
from tests.support import patches, task
from tests.support.engines import changed
from tests.support.runs import read_lines, write_config
from tests.support.stock_client import ROUTES
from tests.support.tiny import Tiny, new_model, parameters, perturb, question
from weight_sync import Verdict, WeightSync

pytestmark = pytest.mark.contract


def small_llama(**options):
    return new_model("llama", tied=False, **{"num_hidden_layers": 2} | options)


def standalone_pair(folder):
    """The draft is a copy of the target, so it would take every tensor of a push."""
    target = Tiny.untrained(folder / "model", small_llama())
    return replace(target, draft=Tiny.untrained(folder / "draft", small_llama()).model)


def eagle_pair(folder):
    """The draft has one layer, and shares the target's embedding and head."""
    pair = standalone_pair(folder)
    small_llama(num_hidden_layers=1).save_pretrained(pair.draft)
    file, config = pair.draft / "model.safetensors", pair.draft / "config.json"
    unused = ("lm_head.weight", "model.norm.weight", "model.layers.0.input_layernorm.weight")
    tensors = {n.removeprefix("model."): t for n, t in load_file(file).items() if n not in unused}
    save_file(tensors | {"fc.weight": torch.eye(64, 128), "fc.bias": torch.ones(64)}, file)
    architecture = {"architectures": ["LlamaForCausalLMEagle"]}
    config.write_text(json.dumps(json.loads(config.read_text()) | architecture))
    return pair


@pytest.fixture
def start(start_engine, tmp_path):
    def start(algorithm, **options):
        pair = {"STANDALONE": standalone_pair, "EAGLE": eagle_pair}[algorithm](tmp_path)
        # With a prefix cache, a draft's accept length depends on the order in which prompts come.
        flags = ("--speculative-algorithm", algorithm, "--disable-radix-cache")
        return start_engine(pair, extra_flags=flags, **options)

    return start


def draft_checksums(engine):
    """SGLang's own, which need no plugin."""
    found = engine.stock.post("weights_checker", {"action": "checksum"})["ranks"][0]["checksums"]
    return {name: value for name, value in found.items() if name.startswith("draft.")}


def test_a_policy_push_overwrites_a_standalone_draft_on_stock_sglang(start, tmp_path):
    engine = start("STANDALONE", plugin=False)
    policy = engine.tiny.load()
    survives_tensors = versions.installed().has_update_sessions  # SGLang 0.5.15 dies of them
    for route in ("send_flattened", "disk") if survives_tensors else ("disk",):
        before = draft_checksums(engine)
        engine.stock.push(route, parameters(perturb(policy)), tmp_path)
        assert draft_checksums(engine) != before


@pytest.mark.parametrize(
    "algorithm", [pytest.param("STANDALONE", marks=pytest.mark.essential), "EAGLE"]
)
def test_a_policy_push_leaves_the_draft_untouched(start, algorithm, tmp_path):
    engine = start(algorithm)
    policy, first = engine.tiny.load(), engine.weight_digests()
    proposes = algorithm == "EAGLE" and versions.installed().takes_proposals
    assert engine.handshake().draft == DraftInfo(
        algorithm=algorithm,
        weights="own",
        is_digested=True,
        steps=3,
        topk=1,
        tokens=4,
        rule="rejection" if proposes else "greedy",
        lookup=proposes,
        blocks=proposes,
    )
    stored = load_file(engine.tiny.draft / "model.safetensors").keys() - {"embed_tokens.weight"}
    assert {shard.name for shard, _ in first["draft"]} == stored

    for route in ROUTES:
        before = engine.weight_digests()
        engine.stock.push(route, parameters(perturb(policy)), tmp_path)
        after = engine.weight_digests()
        assert (after["draft"], after["target"] & before["target"]) == (first["draft"], set())
    engine.assert_serves(policy, "1")
    assert sum(engine.handshake().accept_histogram) > 0


@pytest.mark.sglang("has_update_sessions")
def test_a_push_of_the_draft_cannot_reach_what_it_shares_with_the_policy(start):
    engine = start("EAGLE")
    before = engine.weight_digests()
    with pytest.raises(EngineRefusalError, match="shared with the target"):
        engine.push_stock({"embed_tokens.weight": torch.ones(333, 64)}, selector="draft")
    engine.push_stock({"fc.bias": torch.zeros(64)}, selector="draft")
    after = engine.weight_digests()
    assert changed(before["draft"], after["draft"]) == {"fc.bias"}
    assert after["target"] == before["target"]


def lose_the_draft(engine):
    for route in ("release_memory_occupation", "resume_memory_occupation"):
        engine.stock.post(route, {})


def doctor(engine):
    result = CliRunner().invoke(app, ["doctor", engine.url, "--json"])
    (summary,) = json.loads(result.stdout)["engines"]
    return summary["probe_accept_length"], [finding["name"] for finding in summary["findings"]]


@pytest.mark.sglang("has_cpu_speculation")  # without it, the probe nears doctor's deadline
def test_a_draft_that_changes_is_named_by_each_monitor_and_a_push_restores_it(start):
    engine = start("STANDALONE", setup=patches.lose_weights_in_an_offload)
    weights = WeightSync([engine.url])
    targets = TargetCheck(has_trainer=False, expects_accepts=True)
    slime = SlimeEngines(engine.url, targets, MtpCheck(trainer_has_layers=False))

    def drifts():
        reports = asyncio.run(weights.sync(target=engine.tiny.model))
        reports += asyncio.run(slime.reconcile(0, None))
        assert [report.verdict for report in reports] == [Verdict.VERIFIED] * 2
        return [[(d.role, d.is_left_alone) for d in report.drifts] for report in reports]

    assert drifts() == [[], []]
    healthy, findings = doctor(engine)
    assert (healthy > 1.5, findings) == (True, [])

    lose_the_draft(engine)
    assert drifts() == drifts() == [[("draft", True)]] * 2
    assert doctor(engine)[1] == ["draft-accepts-nothing"]

    tensors = load_file(engine.tiny.draft / "model.safetensors")
    (report,) = asyncio.run(weights.sync(draft=SimpleNamespace(tensors=lambda: tensors)))
    assert (report.verdict, report.synced_draft) == (Verdict.VERIFIED, True)
    assert (drifts(), doctor(engine)) == ([[], []], (healthy, []))


def test_a_session_without_a_draft_of_its_own_monitors_the_engines(start, tmp_path):
    engine = start("STANDALONE", setup=patches.lose_weights_in_an_offload)
    settings = ["draft.kind=none", "rollout.max_reasoning_chars=null"]  # for slime's xgrammar
    config = load_config(write_config(tmp_path, engine.tiny), settings)
    options = {"reward": lambda _: 0.0, "engines": [engine.url], "out": tmp_path / "run"}
    with Session(config, policy=engine.tiny.load(), tools=[task.add], **options) as session:
        session.rollout([question(1, 2)])
        row = session.sync()
        assert row["spec/probe_accept_length"] > 1.5
        assert {"spec/accept_length", "spec/accept_rate_pos/3"} <= row.keys()
        lose_the_draft(engine)
        assert session.sync()["sync/verified_engines"] == 1
    events = read_lines(tmp_path / "run" / "events.jsonl")
    # An untrained policy samples at random, which no draft suits.
    (event,) = (one for one in events if one["name"] != "draft-unsuited")
    assert (event["name"], event["step"], event["repaired"]) == ("draft-lost", 1, False)
    assert "restart the engine" in event["evidence"]


TRUNK, NEXTN = "model.layers.0.mlp.down_proj.weight", "model.layers.61.eh_proj.weight"


@pytest.mark.parametrize(
    ("architecture", "path", "names", "is_in_target"),
    [
        ("TargetNextN", "target", [TRUNK, NEXTN], True),
        ("TargetDSpark", "target", [TRUNK, NEXTN], True),
        ("TargetMTP", "copy", [NEXTN], True),
        ("TargetMTP", "fuller", [TRUNK, NEXTN, "mtp.fc.weight"], True),
        ("TargetNextN", "exported", [TRUNK, "model.layers.0.eh_proj.weight"], False),
        ("Target", "target", [TRUNK, NEXTN], False),
        ("DraftOfTomorrow", "draft", [TRUNK], False),
    ],
)
def test_a_draft_has_its_own_weights_unless_they_are_in_the_targets_checkpoint(
    monkeypatch, architecture, path, names, is_in_target
):
    from sglang_bridge.plugin import first_load, speculation

    classes = {name: type(name, (SimpleNamespace,), {}) for name in ("Target", architecture)}

    def runner(architecture, path, names):
        config = SimpleNamespace(model_path=path)
        return SimpleNamespace(model=classes[architecture](names=set(names)), model_config=config)

    monkeypatch.setattr(first_load, "recorded_names", lambda model: model.names)
    draft, target = runner(architecture, path, names), runner("Target", "target", [TRUNK, NEXTN])
    assert speculation._is_in_target(draft, target) == is_in_target
