import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from draft import Draft, DraftError, VocabMap
from specroll_core.atomic import atomic_folder
from tests.support import published


def test_a_saved_draft_has_the_common_layout_and_loads_back(qwen3, tmp_path):
    draft = qwen3.load_draft()
    draft.save(tmp_path)

    stored, loaded = load_file(tmp_path / "model.safetensors"), Draft.load(tmp_path)
    assert len(stored) == 16
    assert (stored["d2t"] + torch.arange(96)).equal(stored["t2d"].nonzero()[:, 0])
    assert (loaded.config, loaded.version) == (draft.config, 1)
    torch.testing.assert_close(loaded.tensors(), draft.tensors(), rtol=0, atol=0)


def test_the_config_names_layer_outputs(qwen3, tmp_path):
    assert qwen3.load_draft().config.captured_layers(30) == (2, 15, 27)
    config, tensors = published.parts(qwen3)
    outputs = {"eagle_aux_hidden_state_layer_ids": [1, 14, 26]}
    loaded = Draft.load(
        published.write(tmp_path, config | {"eagle_config": outputs}, tensors)
    ).config
    assert (loaded.captured_layers(30), loaded.to_json()["eagle_config"]) == ((2, 15, 27), outputs)
    with pytest.raises(DraftError, match="target with 8"):
        loaded.captured_layers(8)


def test_speculators_names_layer_inputs(qwen3, tmp_path):
    folder = published.speculators(qwen3, tmp_path, eagle_aux_hidden_state_layer_ids=[1, 3, 7])
    assert Draft.load(folder).config.captured_layers(8) == (1, 3, 7)


def test_the_tensors_outvote_the_config(qwen3, tmp_path):
    config, tensors = published.parts(qwen3)
    sizes = ("hidden_size", "intermediate_size", "draft_vocab_size", "vocab_size", "head_dim")
    wrong = config | dict.fromkeys(sizes, 48) | {"num_hidden_layers": 8}
    assert Draft.load(published.write(tmp_path, wrong, tensors)).config == qwen3.load_draft().config


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return self.marker.touch, ()


def test_a_pickle_is_never_run(qwen3, tmp_path):
    config, tensors = published.parts(qwen3)
    published.write(tmp_path, config, tensors, "bin")
    torch.save(tensors | {"extra": Payload(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(DraftError, match="no pickle is run"):
        Draft.load(tmp_path)
    assert not (tmp_path / "ran").exists()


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


def test_reselecting_replaces_only_tokens_that_are_beaten():
    vocab = VocabMap(torch.tensor([2, 5, 7]), 8)
    assert vocab.reselected(torch.tensor([0, 3, 0, 0, 0, 0, 0, 1])).token_ids.tolist() == [1, 2, 7]


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_saved_weights_follow_the_umask(qwen3, tmp_path, umask):
    before = os.umask(umask)
    try:
        qwen3.load_draft().save(tmp_path / "draft")
        with atomic_folder(tmp_path / "checkpoint") as partial:
            qwen3.load().save_pretrained(partial / "policy")
    finally:
        os.umask(before)
    modes = [file.stat().st_mode & 0o777 for file in tmp_path.rglob("*.safetensors")]
    assert modes == [0o666 & ~umask] * 2
