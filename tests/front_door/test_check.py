"""`specroll check` and `specroll draft convert`, against what a real engine does."""

import re
import shutil

import pytest
import torch
from typer.testing import CliRunner

from draft import Draft
from sglang_bridge.errors import EngineError
from specroll.cli import app
from tests.support import published
from tests.support.engines import sync
from tests.support.tiny import Tiny, new_model
from weight_sync import Verdict

AUX = "eagle_aux_hidden_state_layer_ids"


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def check(tiny, draft, *options):
    return run("check", "--model", tiny.model, "--draft", draft, *options)


def convert(tiny, source, out):
    return run("draft", "convert", source, "--model", tiny.model, "--out", out)


each_family = pytest.mark.parametrize(
    ("family", "works_as_it_is"),
    [
        (published.specforge, True),
        (published.eagle, False),
        (published.angelslim, False),
        (published.speculators, False),
        (published.modelopt, True),
        (published.full_vocabulary, True),
        (published.targets_head, True),
    ],
)


@each_family
def test_each_family_converts_to_the_draft_that_was_trained(
    qwen3, tmp_path, family, works_as_it_is
):
    source = family(qwen3, tmp_path / "source")
    assert check(qwen3, source).exit_code == (0 if works_as_it_is else 1)

    assert convert(qwen3, source, tmp_path / "out").exit_code == 0

    assert check(qwen3, tmp_path / "out").stdout.startswith("ok:")
    converted, trained = Draft.load(tmp_path / "out"), qwen3.load_draft()
    assert converted.config.captured_layers(8) == trained.config.captured_layers(8)
    rows, expected = converted.vocab.rows_of(trained.vocab.token_ids), dict(trained.weights)
    if family is published.targets_head:
        expected["lm_head.weight"] = qwen3.load().lm_head.weight[trained.vocab.token_ids]
    found = converted.weights | {"lm_head.weight": converted.weights["lm_head.weight"][rows]}
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=1e-3, atol=1e-6)


@each_family
def test_each_family_converts_to_what_stock_sglang_runs(
    qwen3, start_engine, tmp_path, family, works_as_it_is
):
    source = family(qwen3, tmp_path / "source")
    assert convert(qwen3, source, tmp_path / "out").exit_code == 0
    converted = start_engine(qwen3, draft=tmp_path / "out", plugin=False).accept_length()
    # This fixture's layers were not trained with the target's head.
    assert converted > (1 if family is published.targets_head else 2)
    if works_as_it_is:
        assert start_engine(qwen3, draft=source, plugin=False).accept_length() == converted
    else:
        with pytest.raises(EngineError, match="exited"):
            start_engine(qwen3, draft=source, plugin=False)


def test_an_engine_that_started_with_no_map_takes_that_draft_again(qwen3, start_engine, tmp_path):
    source = published.full_vocabulary(qwen3, tmp_path / "source")
    engine, draft = start_engine(qwen3, draft=source), Draft.load(source)
    draft.weights["norm.weight"].mul_(2)
    assert sync(engine, draft=draft)[0].verdict is Verdict.VERIFIED
    assert engine.accept_length() > 2


def absolute(tensors):
    return tensors["d2t"] + torch.arange(96)


@pytest.mark.parametrize(
    ("config", "change", "reason", "repairable"),
    [
        ({}, lambda t: {"fc.weight": None}, "fc.weight is missing", False),
        ({}, lambda t: {"lm_head.weight": None}, "lm_head.weight is missing", False),
        (
            {},
            lambda t: {"midlayer.mlp.up_proj.weight": torch.ones(120, 64)},
            r"up_proj.weight has shape \(120",
            False,
        ),
        (
            {},
            lambda t: {"midlayer.self_attn.q_norm.weight": torch.ones(16)},
            "q_norm.weight is unknown",
            False,
        ),
        (
            {},
            lambda t: {"norm.weight": t["norm.weight"] * torch.nan},
            "norm.weight holds NaN",
            False,
        ),
        ({}, lambda t: {"fc.weight": 0 * t["fc.weight"]}, "fc.weight is all zeros", False),
        ({}, lambda t: {"d2t": absolute(t)}, "absolute ids", True),
        ({}, lambda t: {"d2t": absolute(t), "t2d": None}, "absolute ids", False),
        ({}, lambda t: {"d2t": None}, "d2t is missing", True),
        ({}, lambda t: {"d2t": None, "t2d": None}, "d2t is missing", False),
        ({}, lambda t: {"d2t": -torch.arange(96) // 2, "t2d": None}, "duplicate", False),
        ({}, lambda t: {"d2t": t["d2t"] + 100, "t2d": None}, "out of the range", False),
        ({}, lambda t: {"d2t": t["d2t"][1:]}, "not an integer for each of 96 rows", False),
        ({}, lambda t: {"t2d": t["t2d"].roll(1)}, "d2t and t2d name different tokens", False),
        ({}, lambda t: {"d2t": 0 * t["d2t"], "t2d": t["t2d"] | True}, "never set", False),
        ({}, lambda t: {"embed_tokens.weight": torch.ones(333, 64)}, "not this target's", False),
        ({"intermediate_size": 100}, dict, "intermediate_size 100, but the tensors have 128", True),
        ({"target_hidden_size": None}, dict, "target_hidden_size None", True),
        ({"num_aux_hidden_states": 4}, dict, "num_aux_hidden_states 4", True),
        ({"bias": True}, dict, "bias True", True),
        ({"max_position_embeddings": 256}, dict, "SGLang will not start", True),
        ({"eagle_config": {AUX: [1, 3, 7]}}, dict, r"aux layers \(2, 4, 8\)", False),
        ({"eagle_config": {AUX: [1, 3]}}, dict, "another number of aux layers", False),
        ({AUX: [0, 2, 3]}, dict, "outside eagle_config", False),
        ({"eagle_config": {"norm_before_residual": True}}, dict, "not at the top", True),
        ({"eagle_config": {"use_last_layernorm": False}}, dict, "use_last_layernorm", False),
    ],
)
def test_a_fault_is_named_with_its_fix(qwen3, tmp_path, config, change, reason, repairable):
    good, tensors = published.parts(qwen3)
    source = published.write(tmp_path / "source", good | config, tensors | change(tensors))

    result = check(qwen3, source)
    assert result.exit_code == 1
    assert re.search(rf"error: .*{reason}.*\n  fix: \S", result.stdout), result.stdout

    assert convert(qwen3, source, tmp_path / "out").exit_code == (0 if repairable else 1)
    assert (tmp_path / "out").exists() == repairable
    if repairable:
        repaired, original = Draft.load(tmp_path / "out"), qwen3.load_draft()
        moved = {"norm_before_residual": "norm_before_residual" in str(config)}
        assert repaired.config == original.config.model_copy(update=moved)
        torch.testing.assert_close(repaired.tensors(), original.tensors(), rtol=0, atol=0)


def test_all_faults_are_named_at_once_from_the_targets_config_alone(qwen3, tmp_path):
    new_model("qwen3", tied=False, vocab_size=400, hidden_size=32).config.save_pretrained(
        tmp_path / "other"
    )
    config, tensors = published.parts(qwen3)
    faults = {"norm.weight": None, "d2t": absolute(tensors)}
    source = published.write(
        tmp_path / "source", config | {"max_position_embeddings": 256}, tensors | faults
    )

    result = check(
        Tiny(tmp_path / "other", None), source, "--algorithm", "EAGLE", "--max-length", 512
    )

    for reason in [
        "norm.weight is missing",
        "absolute",
        "333, not 400",
        "hidden size 64",
        "EAGLE3.",
        "rollouts' 512",
    ]:
        assert reason in result.stdout


def test_a_short_context_passes_for_rollouts_that_fit(qwen3, start_engine, tmp_path):
    config, tensors = published.parts(qwen3)
    source = published.write(
        tmp_path / "source", config | {"max_position_embeddings": 256}, tensors
    )
    result = check(qwen3, source, "--max-length", 200)
    assert (result.exit_code, "--context-length 256" in result.stdout) == (0, True)
    with pytest.raises(EngineError, match="context_length"):
        start_engine(qwen3, draft=source)
    assert (
        start_engine(qwen3, draft=source, extra_flags=("--context-length", "256")).accept_length()
        > 2
    )


def test_unreadable_input_exits_with_2_and_nothing_is_overwritten(qwen3, tmp_path):
    (tmp_path / "bare").mkdir()
    shutil.copy(qwen3.draft / "config.json", tmp_path / "bare")
    config, tensors = published.parts(qwen3)
    garbled = published.write(tmp_path / "garbled", config | {"eagle_config": 3}, tensors)
    for result, reason in [
        (check(qwen3, tmp_path / "bare"), "neither safetensors files nor"),
        (check(qwen3, garbled), "wrong type"),
        (convert(qwen3, qwen3.draft, tmp_path / "bare"), "never overwritten"),
    ]:
        assert (result.exit_code, reason in result.stderr) == (2, True), result.stderr
    swapped = check(qwen3, qwen3.model)
    assert (swapped.exit_code, "not those of an EAGLE3 draft" in swapped.stdout) == (1, True)
