import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from draft import Draft, DraftError, VocabMap
from draft.config import DraftConfig


def test_a_saved_draft_has_the_common_layout_and_loads_back(qwen3, tmp_path):
    draft = qwen3.load_draft()
    draft.save(tmp_path)

    stored, loaded = load_file(tmp_path / "model.safetensors"), Draft.load(tmp_path)
    assert len(stored) == 15
    assert (stored["d2t"] + torch.arange(96)).equal(stored["t2d"].nonzero()[:, 0])
    assert (loaded.config, loaded.version) == (draft.config, 1)
    torch.testing.assert_close(loaded.tensors(), draft.tensors(), rtol=0, atol=0)


def test_the_config_names_layer_outputs(qwen3):
    raw = qwen3.load_draft().config.to_json()
    assert DraftConfig.from_json(raw).captured_layers(30) == (2, 15, 27)
    raw["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [1, 14, 26]}
    config = DraftConfig.from_json(raw)
    assert (config.captured_layers(30), config.to_json()) == ((2, 15, 27), raw)
    with pytest.raises(DraftError, match="target with 8"):
        config.captured_layers(8)


@pytest.mark.parametrize(
    ("tensors", "config", "reason"),
    [
        ({"fc.weight": None}, {}, "fc.weight is missing"),
        ({"d2t": None}, {}, "d2t is missing"),
        ({"extra": torch.ones(1)}, {}, "extra is unknown"),
        ({"d2t": torch.arange(96) * 3}, {}, "must hold offsets"),
        ({}, {"intermediate_size": 100}, "down_proj.weight has shape"),
        ({}, {"draft_vocab_size": None}, "no usable value for draft_vocab_size"),
        ({}, {"norm_output": True}, "norm_output, which is not supported"),
        ({}, {"rope_scaling": {"rope_type": "yarn"}}, "scaled RoPE"),
    ],
)
def test_a_faulty_draft_is_refused_with_the_reason(qwen3, tmp_path, tensors, config, reason):
    stored = load_file(qwen3.draft / "model.safetensors") | tensors
    save_file({k: v for k, v in stored.items() if v is not None}, tmp_path / "model.safetensors")
    raw = json.loads((qwen3.draft / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(raw | config))
    with pytest.raises(DraftError, match=reason):
        Draft.load(tmp_path)


def test_a_cut_off_file_is_refused(qwen3, tmp_path):
    shutil.copy(qwen3.draft / "config.json", tmp_path)
    (tmp_path / "model.safetensors").write_bytes(
        (qwen3.draft / "model.safetensors").read_bytes()[:5000]
    )
    with pytest.raises(DraftError, match="Cannot read the draft"):
        Draft.load(tmp_path)


def test_the_vocabulary_takes_frequent_tokens_then_low_ids():
    vocab = VocabMap.most_frequent(torch.tensor([0, 0, 0, 5, 0, 1]), 3)
    assert (vocab.token_ids.tolist(), vocab.d2t.tolist()) == ([0, 3, 5], [0, 2, 3])
    assert vocab.coverage(torch.tensor([3, 3, 5, 1])) == 0.75
