"""Injects each fault of the matrix into a real engine, in one run."""

import asyncio
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from rollout import Prompt
from specroll.cli import app
from tests.support import patches
from tests.support.episodes import PROMPTS, SHIFTED
from tests.support.runs import read_lines
from tests.support.tiny import parameters, perturb, with_new_map

MANUAL = Path(__file__).parents[2] / "docs" / "faults.md"
NOT_FINITE = {"train/grad_norm": float("nan")}
# For each fault: the run's alarms, whether it is repaired, and the doctor's findings.
EXPECTED = {
    "The draft is zeroed, as by an offload": ({"draft-lost"}, True, {"draft-not-loaded"}),
    "The target's norm overwrites the draft's": (
        {"draft-overwritten"},
        True,
        {"draft-overwritten"},
    ),
    "The draft gets an earlier map": ({"stale-map"}, True, {"stale-map"}),
    "An earlier draft is pushed": ({"stale-draft"}, True, {"draft-overwritten"}),
    "One bit of the target flips": ({"target-corrupted"}, True, {"target-corrupted"}),
    "An earlier target is pushed": ({"stale-target"}, True, {"stale-target"}),
    "The traffic leaves the draft's domain": ({"draft-unsuited"}, False, set()),
    "The trainer's attention has a wrong scale": ({"log-probs-differ"}, False, set()),
    "The gradient is not finite, twice": ({"policy-diverged"}, False, set()),
    "All engines get weights that overflow": ({"policy-diverged"}, False, set()),
    "An acceptance threshold is lowered": ({"lossy-acceptance"}, False, {"lossy-acceptance"}),
    "An engine is restarted": ({"engine-restarted"}, True, {"stale-target", "draft-overwritten"}),
    "An engine is stopped": ({"out-of-service"}, False, {"out-of-service"}),
    "An engine is killed": ({"out-of-service"}, False, {"out-of-service"}),
    "An engine skips a pushed draft": ({"draft-not-loaded"}, False, {"draft-overwritten"}),
    "An engine ignores grammars": ({"constraint-not-applied"}, False, {"constraint-not-applied"}),
    "An engine runs without the plugin": ({"plugin-missing"}, False, {"plugin-missing"}),
    "Acceptance is simulated": ({"simulated-acceptance"}, False, {"simulated-acceptance"}),
    "An engine runs the EAGLE algorithm": (
        {"wrong-algorithm", "plugin-missing", "out-of-service"},
        False,
        {"wrong-algorithm", "plugin-missing"},
    ),
    "Concurrency is left at 48": ({"concurrency-capped"}, False, {"concurrency-capped"}),
    "An engine has no draft": ({"draft-not-loaded", "out-of-service"}, False, {"draft-not-loaded"}),
    "One engine has the wrong draft config": ({"bad-engine"}, False, {"bad-engine"}),
    "All engines have it": ({"draft-not-running"}, False, {"draft-not-running"}),
}


def test_the_manual_has_these_results_however_it_words_the_faults():
    section = MANUAL.read_text().partition("## Fault matrix")[2]
    rows = [line.strip("| ").split(" | ") for line in section.splitlines() if line[:2] == "| "]
    assert list(EXPECTED.values()) == [
        (set(alarms.split("`")[1::2]), repaired == "yes", set(findings.split("`")[1::2]))
        for _, alarms, repaired, findings in rows[1:]
    ]


def with_a_flipped_bit(tensor):
    flipped = tensor.clone()
    flipped.view(torch.int32).view(-1)[5] ^= 1
    return flipped


class Saboteur:
    def __init__(self, tiny, start_engine, folder):
        self.tiny, self.start, self.folder = tiny, start_engine, folder
        self.engines = [start_engine(tiny), start_engine(tiny)]
        # The run serves other models than its engines start from, which are therefore stale.
        self.policy, self.draft = perturb(tiny.load(), 1e-4), with_new_map(tiny.load_draft())
        self.policy.save_pretrained(folder / "policy")
        self.draft.save(folder / "draft")
        # An epsilon this large makes the engine's norms squash every input.
        config = self.draft.config.model_copy(update={"rms_norm_eps": 1e3, "aux_layers": (0, 1, 2)})
        replace(self.draft, config=config).save(folder / "misconfigured")

    def push_draft(self, changes):
        self.engines[1].push_stock(self.draft.tensors() | changes, selector="draft")

    def restart(self, index=1, *flags, **options):
        self.engines[index].close()
        port = self.engines[index].port
        self.engines[index] = self.start(self.tiny, port=port, extra_flags=flags, **options)

    def restart_current(self, index=1, *flags, **options):
        """With the run's own weights, so that the one fault is all that is wrong."""
        current = {"draft": self.folder / "draft"} | options
        self.restart(index, *flags, **current)
        if options.get("plugin", True):
            self.engines[index].push_stock(parameters(self.policy), selector="target")

    def misscale(self, session):
        with session.capture(batch := session.rollout(PROMPTS)), pytest.MonkeyPatch.context() as m:
            for layer in self.policy.model.layers:
                m.setattr(layer.self_attn, "scaling", layer.self_attn.scaling / 100)
            self.policy(**batch.split(12)[0].inputs)

    def kill_once_back(self, session):
        """An alarm that still stands is not raised again."""
        for process in self.engines[1].children():
            process.resume()
        session.sync()
        self.engines[1].close()

    def faults(self, session):
        weights, launched = self.draft.weights, self.tiny.load_draft().tensors()
        name, wrong = "model.layers.3.mlp.up_proj.weight", self.folder / "misconfigured"
        thresholds = {"server_args": {"speculative_accept_threshold_single": 0.5}}
        norm = self.policy.model.layers[1].post_attention_layernorm.weight.data
        sound_norm = norm.clone()
        many = [Prompt(PROMPTS[0].content, "")] * 25
        return {
            "The draft is zeroed, as by an offload": lambda: self.push_draft(
                {key: torch.zeros_like(tensor) for key, tensor in weights.items()}
            ),
            "The target's norm overwrites the draft's": lambda: self.push_draft(
                {"norm.weight": parameters(self.policy)["model.norm.weight"]}
            ),
            "The draft gets an earlier map": lambda: self.push_draft({"d2t": launched["d2t"]}),
            "An earlier draft is pushed": lambda: self.push_draft(launched),
            "One bit of the target flips": lambda: self.engines[1].push_stock(
                {name: with_a_flipped_bit(parameters(self.policy)[name])}, selector="target"
            ),
            "An earlier target is pushed": lambda: self.engines[1].push_stock(
                parameters(self.tiny.load()), selector="target"
            ),
            "The traffic leaves the draft's domain": lambda: session.rollout([SHIFTED] * 2),
            "The trainer's attention has a wrong scale": lambda: self.misscale(session),
            "The gradient is not finite, twice": lambda: session.sync(NOT_FINITE),
            "All engines get weights that overflow": lambda: norm.fill_(1e30),
            "An acceptance threshold is lowered": lambda: (
                norm.copy_(sound_norm),
                session.sync(),
                asyncio.run(self.engines[1].client.post("set_internal_state", thresholds)),
            ),
            "An engine is restarted": self.restart,
            "An engine is stopped": lambda: [p.suspend() for p in self.engines[1].children()],
            "An engine is killed": lambda: self.kill_once_back(session),
            "An engine skips a pushed draft": lambda: self.restart_current(
                draft=self.tiny.draft, setup=patches.skip_pushed_drafts
            ),
            "An engine ignores grammars": lambda: self.restart_current(
                setup=patches.ignore_grammars
            ),
            "An engine runs without the plugin": lambda: self.restart_current(plugin=False),
            "Acceptance is simulated": lambda: self.restart_current(
                setup=patches.simulate_acceptance
            ),
            "An engine runs the EAGLE algorithm": lambda: self.restart_current(
                1, "--speculative-algorithm", "EAGLE", plugin=False
            ),
            "Concurrency is left at 48": lambda: (
                session.rollout(many),
                self.restart_current(1, "--max-running-requests", "48"),
            ),
            "An engine has no draft": lambda: self.restart_current(draft=None),
            "One engine has the wrong draft config": lambda: self.restart_current(draft=wrong),
            "All engines have it": lambda: self.restart_current(0, draft=wrong),
        }

    def doctor(self):
        given = ["--model", str(self.folder / "policy"), "--draft", str(self.folder / "draft")]
        result = CliRunner().invoke(
            app, ["doctor", *(e.url for e in self.engines), *given, "--json"]
        )
        charts = json.loads(result.stdout)["engines"]
        findings = {finding["name"] for chart in charts for finding in chart["findings"]}
        assert result.exit_code == bool(findings)
        return findings


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_each_fault_is_caught_in_its_iteration_and_named(qwen3, start_engine, join, tmp_path):
    saboteur, found = Saboteur(qwen3, start_engine, tmp_path), {}
    sound, victim = saboteur.engines
    settings = [
        f"draft.path={tmp_path / 'draft'}",
        "draft.time_share=0",
        "monitor.on_alarm=warn",
        "rollout.max_response_tokens=200",
    ]
    with join(sound, *settings, policy=saboteur.policy, others=[victim.url]) as session:
        session.rollout(PROMPTS * 2)
        healthy = session.sync()
        assert (healthy["health/alarms"], saboteur.doctor()) == (0, set())
        for fault, inject in saboteur.faults(session).items():
            inject()
            findings = saboteur.doctor()
            row = session.sync(NOT_FINITE if "gradient" in fault else {})
            events = [
                e
                for e in read_lines(session.out / "events.jsonl")
                if e["step"] == row["rollout/step"]
            ]
            if len(events) > 1:  # the means of the injection, and not the fault
                events = [event for event in events if event["name"] != "engine-restarted"]
            repaired = bool(events) and all(event["repaired"] for event in events)
            found[fault] = ({event["name"] for event in events}, repaired, findings)
            if not fault.startswith("All"):
                assert {event["engine"] for event in events} <= {victim.url, "all engines"}
            if repaired:
                assert (row["health/repairs"], row["sync/verified_engines"]) == (1, 2)
                probe = "engine/1/spec/probe_accept_length"
                assert row[probe] == healthy[probe] > 2
                assert row["spec/probe_lag"] == 0
    assert found == EXPECTED
