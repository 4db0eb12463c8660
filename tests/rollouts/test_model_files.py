"""No code in a model's folder runs, and nobody is asked whether it may."""

import json

import pytest
from tokenizers import Tokenizer, models

from rollout.chat.model_files import read_text_config, read_tokenizer


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda _: "y")
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}, "vocab_size": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokenizer = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(tokenizer | {"chat_template": "a"}))
    Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a")).save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def test_a_model_with_its_own_classes_is_read_as_data(folder):
    tokenizer = read_tokenizer(str(folder))
    assert (tokenizer.encode("b"), tokenizer.chat_template) == ([1], "a")
    assert read_text_config(str(folder))["vocab_size"] == 2
