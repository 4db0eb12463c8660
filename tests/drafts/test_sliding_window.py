"""A draft with a sliding window is read, trained and served with just that window."""

import json
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from draft import Draft, DraftError
from draft.capture.hf import HuggingFaceTarget
from draft.drafting import Drafting
from draft.eagle3.kind import Eagle3Kind
from draft.eagle3.unroll import Unroller
from draft.features import Features
from sglang_bridge.errors import EngineError
from specroll.cli import app
from tests.support import published
from tests.support.families import MOE
from tests.support.tiny import LOSS_CONFIG, Tiny, features_of, new_model, perturb

FLAG = "speculative_draft_window_size"


def with_window(tiny, size):
    draft = tiny.load_draft()
    return replace(draft, config=draft.config.model_copy(update={"sliding_window": size}))


@pytest.mark.parametrize(
    ("fields", "window"),
    [
        ({"use_sliding_window": True, "layer_types": ["sliding_attention"]}, 8),
        ({"layer_types": ["sliding_attention"]}, 8),
        ({"use_sliding_window": True, "layer_types": ["full_attention"]}, None),
        ({"use_sliding_window": False}, None),
        ({}, None),
    ],
)
def test_only_a_window_that_is_turned_on_is_kept_and_given_to_sglang(
    qwen3, tmp_path, fields, window
):
    source = published.speculators(qwen3, tmp_path / "source", sliding_window=8, **fields)
    Draft.load(source, qwen3.model).save(tmp_path / "out")
    assert Draft.load(tmp_path / "out").config.sliding_window == window
    assert Eagle3Kind().server_args(Drafting(3), tmp_path / "out").get(FLAG) == (window and 7)


def test_a_window_in_only_some_layers_is_refused(qwen3, tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    source = published.speculators(qwen3, tmp_path / "source", sliding_window=8, layer_types=kinds)
    with pytest.raises(DraftError, match="Only some of its layers"):
        Draft.load(source)


@pytest.mark.parametrize("has_gap", [False, True])
def test_each_step_sees_just_the_last_positions(qwen3, has_gap):
    draft, target = with_window(qwen3, 6), HuggingFaceTarget(qwen3.load())
    whole = features_of(target, target.layers_for(draft.config), torch.arange(3, 23))
    positions = torch.arange(20) + 100 * has_gap * (torch.arange(20) >= 12)
    aux = whole.aux.clone().requires_grad_()
    features = Features(**vars(whole) | {"positions": positions})
    object.__setattr__(features, "aux", aux)
    network = draft.network(torch.device("cpu"), copy=True)
    unroller = Unroller(network, draft.vocab, target, LOSS_CONFIG)
    branches = unroller._branches(features, unroller._context(features, 16), torch.tensor([15]))
    for step in range(3):
        alone = branches._replace(hidden=branches.hidden.detach())  # from earlier steps' attention
        branches, states = unroller._step(alone, whole.tokens[:1])
        (gradient,) = torch.autograd.grad(states[0, 0], aux, retain_graph=True)
        seen = gradient.any(1).nonzero()[:, 0].tolist()
        assert seen == list(range(max(10 + step, 12 * has_gap), 16))


@pytest.mark.contract
def test_an_engine_accepts_what_the_trainer_expects_of_a_windowed_draft(
    qwen3, start_engine, tmp_path
):
    with_window(qwen3, 4).save(tmp_path / "draft")
    engine = start_engine(qwen3, draft=tmp_path / "draft")
    lengths = []
    for draft in (tmp_path / "draft", qwen3.draft):
        words = ["doctor", engine.url, "--model", qwen3.model, "--draft", draft, "--json"]
        (found,) = json.loads(CliRunner().invoke(app, list(map(str, words))).stdout)["engines"]
        lengths.append(found["expected_accept_length"])
    assert 1 < found["probe_accept_length"] == lengths[0] != lengths[1]


def test_an_engine_that_would_ignore_the_window_does_not_start(
    qwen3, start_engine, tmp_path, monkeypatch
):
    with_window(qwen3, 4).save(tmp_path / "draft")
    monkeypatch.setattr("draft.eagle3.kind.window_in", lambda _: None)
    with pytest.raises(EngineError, match="Add --speculative-draft-window-size 3"):
        start_engine(qwen3, draft=tmp_path / "draft")


@pytest.mark.parametrize("family", ["gemma3_text", "mellum"])  # the second has two caches
def test_the_cpu_engine_serves_a_target_with_a_sliding_window(start_engine, tmp_path, family):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2}
    own = MOE if family == "mellum" else {}
    model = perturb(new_model(family, tied=not own, sliding_window=4, **layers, **own), 0.1).eval()
    start_engine(Tiny.untrained(tmp_path, model), draft=None).assert_serves(model)
