"""What a model gets is said up front, and a run needs no draft."""

import json

import pytest
import torch
from typer.testing import CliRunner

from draft import Draft, DraftError
from draft.capture.hf import HuggingFaceTarget
from draft.eagle3.unroll import Chains
from sglang_bridge.errors import EngineError
from specroll import ConfigError, Session, load_config
from specroll.cli import app
from tests.support import published, task
from tests.support.engines import sync
from tests.support.families import checkpoint, fp8_checkpoint, model_of, mtp_checkpoint
from tests.support.runs import read_lines, write_config
from tests.support.tiny import LOSS_CONFIG, distill, features_of, make_tokenizer, question
from weight_sync import Verdict


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)))


@pytest.mark.parametrize(
    ("make", "facts"),
    [
        (
            lambda f: checkpoint(f, model_of("mistral")),
            ["eagle3): yes", "mtp): no", "every tensor"],
        ),
        (lambda f: checkpoint(f, model_of("granite")), ["no EAGLE3 for GraniteForCausalLM"]),
        (lambda f: mtp_checkpoint(f, "glm4_moe"), ["mtp): yes", "hermes format"]),
        (lambda f: checkpoint(f, model_of("glm4_moe")), ["has no MTP layers"]),
        (lambda f: fp8_checkpoint(f, model_of("qwen3")), ["every tensor, after quantising"]),
        (
            lambda f: checkpoint(f, model_of("qwen3"), quantization_config={"quant_method": "awq"}),
            ["all but its awq tensors"],
        ),
    ],
)
def test_check_lists_what_a_model_gets(tmp_path, make, facts):
    result = run("check", "--model", make(tmp_path / "model").model)
    assert (result.exit_code, [fact for fact in facts if fact not in result.stdout]) == (0, [])


def test_a_class_without_eagle3_is_named_before_an_engine_starts(tmp_path):
    policy = model_of("granite", num_hidden_layers=8)
    tiny, draft = checkpoint(tmp_path / "model", policy), tmp_path / "draft"
    given, reason = ("--model", tiny.model), "SGLang has no EAGLE3 for GraniteForCausalLM"
    results = [
        run("draft", "init", *given, "--out", draft),
        run("check", *given, "--draft", draft),
        run("serve", *given, "--draft", draft, "--port", 0),
    ]
    assert [(r.exit_code, reason in r.output) for r in results] == [(0, True), (1, True), (2, True)]
    with pytest.raises(ConfigError, match=f"{reason}. Set draft.kind to none"):
        Session(write_config(tmp_path, tiny), policy=policy, reward=task.reward)


def test_an_engines_own_error_is_the_last_thing_said(start_engine, tmp_path):
    tiny = checkpoint(tmp_path / "model", model_of("granite", num_hidden_layers=8))
    run("draft", "init", "--model", tiny.model, "--out", tmp_path / "draft")
    with pytest.raises(EngineError, match=r"Its error was: AttributeError: .*Granite[^\n]*$"):
        start_engine(tiny, draft=tmp_path / "draft")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("granite", {}),
        ("gemma2", {"final_logit_softcapping": 1.0}),
        ("gpt2", {}),
        ("qwen3_next", {"layer_types": None}),
    ],
)
def test_the_teacher_is_the_policys_own_distribution(qwen3, family, options):
    policy, draft = model_of(family, 0.2, num_hidden_layers=8, **options), qwen3.load_draft()
    target, tokens = HuggingFaceTarget(policy), torch.arange(5, 17)
    features = features_of(target, target.layers_for(draft.config), tokens)
    chains = Chains(read=None, wanted=None, sampled=torch.arange(11), lengths=None)
    replay = draft.replay(target, LOSS_CONFIG)
    teacher, _ = replay._teacher(features, support := replay._support(features), chains)
    with torch.no_grad():
        own = policy(tokens[None]).logits[0, :-1, support.token_ids].softmax(-1)
    torch.testing.assert_close(teacher, own, atol=1e-5, rtol=1e-3)


def test_logits_that_no_scale_explains_are_refused():
    policy = model_of("llama", 0.2)
    policy.lm_head.bias = torch.nn.Parameter(torch.linspace(-5, 5, 333))
    with pytest.raises(DraftError, match=r"differ by \d+% from"):
        features_of(HuggingFaceTarget(policy), (0, 1), torch.arange(4))


@pytest.mark.contract
def test_a_draft_with_norm_before_residual_trains_converts_and_serves(
    qwen3, start_engine, tmp_path
):
    policy = qwen3.load()
    trained = distill(policy, make_tokenizer(), norm_before_residual=True)
    trained.save(tmp_path / "trained")
    source = published.speculators(
        type(qwen3)(qwen3.model, tmp_path / "trained"), tmp_path / "hub", norm_before_residual=True
    )
    assert (
        run("draft", "convert", source, "--model", qwen3.model, "--out", tmp_path / "out").exit_code
        == 0
    )
    engine = start_engine(qwen3, draft=tmp_path / "out")
    assert sync(engine, draft=Draft.load(source))[0].verdict is Verdict.VERIFIED

    result = run("doctor", engine.url, "--model", qwen3.model, "--draft", source, "--json")
    (found,) = json.loads(result.stdout)["engines"]
    assert found["probe_accept_length"] == found["expected_accept_length"] > 1.5
    ignoring = start_engine(qwen3, draft=tmp_path / "out", plugin=False)
    assert ignoring.accept_length() < engine.accept_length()


def test_a_session_without_a_draft_is_verified_monitored_and_resumed(
    shared_engine, qwen3, tmp_path
):
    engine, policy = shared_engine(qwen3, reproducible=True, draft=None), qwen3.load()
    config = load_config(write_config(tmp_path, qwen3), ["draft.kind=none"])
    options = {"tools": [task.add], "reward": lambda _: 0.0, "engines": [engine.url]}
    options |= {"policy": policy, "out": tmp_path / "run"}
    with Session(config, **options) as session:
        engine.push_stock({"model.norm.weight": torch.zeros(64)})
        batch = session.rollout([question(1, 2)])
        with session.capture(batch):
            for part in batch.split(8):
                part.log_probs(policy(**part.inputs).logits)
        row = session.sync()
        session.save()
    assert (row["sync/verified_engines"], row["train/logprob_gap"] < 1e-4) == (1, True)
    assert not {"spec/accept_length", "sync/draft_version", "draft/loss"} & row.keys()
    (event,) = read_lines(tmp_path / "run" / "events.jsonl")
    assert (event["name"], event["repaired"]) == ("target-corrupted", True)
    with Session(config, **options, resume=True) as session:
        assert (session.load(lambda folder: None), session.step) == (True, 1)
    with pytest.raises(EngineError, match=r"need a draft of the kind eagle3 .* --draft DRAFT`"):
        Session(write_config(tmp_path, qwen3), **options | {"out": tmp_path / "other"})
