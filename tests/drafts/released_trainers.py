"""Drafts that the released trainers save by default are converted, served and trained.

`make test-trainers` installs their newest versions, and names this file to pytest.
"""

import json
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from draft import Draft
from draft.capture.hf import HuggingFaceTarget
from draft.training.trainer import DraftTrainer
from specroll.cli import app
from tests.support.engines import sync
from tests.support.tiny import LOSS_CONFIG, Tiny, features_of, make_tokenizer, new_model
from weight_sync import Verdict

# A new key may change the network without changing a tensor. Handle it in `layouts.py`, or add it.
KNOWN_KEYS = """
    architectures attention_bias attention_dropout auto_map bos_token_id draft_vocab_size dtype
    eagle_aux_hidden_state_layer_ids embed_requires_grad eos_token_id fc_norm head_dim hidden_act
    hidden_size initializer_range intermediate_size layer_types max_position_embeddings
    max_window_layers mlp_bias model_type norm_before_fc norm_before_residual norm_output
    num_attention_heads num_hidden_layers num_key_value_heads pad_token_id pretraining_tp
    rms_norm_eps rope_parameters rope_theta sliding_window speculators_config
    speculators_model_type speculators_version target_hidden_size tie_word_embeddings
    transformer_layer_config transformers_version use_cache use_sliding_window vocab_size
"""


def speculators(model, folder):
    from speculators.train.cli import main
    from speculators.train.config import TrainConfig

    paths = ["--verifier-name-or-path", model, "--save-path", folder, "--data-path", folder]
    main(TrainConfig.resolve([*paths, "--dry-run"]))


def specforge(model, folder):
    from specforge.algorithms.eagle3.providers import algorithm_providers
    from specforge.config.schema import Config
    from specforge.export.to_sglang import export_to_sglang
    from specforge.modeling.auto import AutoDraftModel
    from specforge.training.model_loading import resolve_draft_config

    run = Config(model={"target_model_path": model}, data={"hidden_states_path": folder})
    config = resolve_draft_config(run, provider=algorithm_providers().model.draft_config)
    draft, home = AutoDraftModel.from_config(config), Path(folder).parent
    # A run takes the most frequent tokens from its data.
    draft.t2d.copy_(torch.arange(config.vocab_size) < config.draft_vocab_size)
    config.to_json_file(home / "draft.json")
    torch.save({"strategy": "eagle3", "draft_state_dict": draft.state_dict()}, home / "state.pt")
    export_to_sglang(str(home / "state.pt"), str(home / "draft.json"), folder)


@pytest.mark.parametrize("save", [speculators, specforge])
def test_a_trainers_default_draft_converts_serves_and_trains(save, start_engine, tmp_path):
    model, source, out = (tmp_path / name for name in ("model", "source", "out"))
    policy = new_model("qwen3", tied=False, vocab_size=33_000)  # SpecForge keeps 32,000 tokens
    for part in (policy, make_tokenizer()):
        part.save_pretrained(model)
    save(str(model), str(source))
    config = json.loads((source / "config.json").read_text())
    assert {*config, *config.get("transformer_layer_config", ())} <= {*KNOWN_KEYS.split()}

    words = ["draft", "convert", source, "--model", model, "--out", out]
    result = CliRunner().invoke(app, list(map(str, words)))
    assert result.exit_code == 0, result.output
    draft, target = Draft.load(out), HuggingFaceTarget(policy)
    features = features_of(target, target.layers_for(draft.config), torch.arange(3, 40))
    trainer = DraftTrainer(draft, target, LOSS_CONFIG)
    trainer.update(trainer.choose([features]), 1e-3)
    trained = trainer.snapshot(1)
    assert not trained.weights["fc.weight"].equal(draft.weights["fc.weight"].float())

    engine = start_engine(Tiny(model, out))
    assert sync(engine, draft=trained)[0].verdict is Verdict.VERIFIED
    assert engine.accept_length() >= 1
