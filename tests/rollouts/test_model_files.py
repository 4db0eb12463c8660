"""No code in a model's folder runs, and nobody is asked whether it may."""

import base64
import json
from collections import Counter

import pytest
from tokenizers import Tokenizer, models

from rollout.chat.model_files import KIMI_PIECES, read_text_config, read_tokenizer
from specroll.model_support import describe
from tests.support.templates import FAMILIES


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


def test_a_tokenizer_that_only_its_code_can_read_is_refused(folder):
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ValueError, match=r"only its own code.*tokenizer\.json"):
        read_tokenizer(str(folder))


@pytest.mark.parametrize("model_type", ["kimi_k2", "deepseek_v3"])
def test_kimis_tokenizer_has_tiktokens_ids(folder, tmp_path_factory, model_type):
    import tiktoken

    text = "getUserName it's 你好world 12345 \n\n  OK"
    data = text.encode()
    merged = Counter(data[at : at + size] for size in (2, 3) for at in range(len(data) - size + 1))
    ranks = {piece: at for at, piece in enumerate([*(bytes([b]) for b in range(256)), *merged])}
    lines = (f"{base64.b64encode(piece).decode()} {at}\n" for piece, at in ranks.items())
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenizer.json").unlink()
    added = {"[EOS]": len(ranks), "<|im_end|>": len(ranks) + 2, "<think>": len(ranks) + 5}
    tokenizer = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["own.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            at: {"content": t, "special": "k" not in t} for t, at in added.items()
        },
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(FAMILIES["kimi-k2"].template)
    config = {"model_type": model_type, "architectures": ["DeepseekV3ForCausalLM"]}
    config |= {"vocab_size": 512, "hidden_size": 32, "num_hidden_layers": 8}
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoConfig": "own.C"}}))

    theirs = tiktoken.Encoding(
        "k", pat_str=KIMI_PIECES, mergeable_ranks=ranks, special_tokens=added
    )
    whole, ours = f"<think>{text}<|im_end|>", read_tokenizer(str(folder))
    ours.save_pretrained(saved := tmp_path_factory.mktemp("saved"))
    for one in (ours, read_tokenizer(str(saved))):
        assert one.encode(whole) == theirs.encode(whole, allowed_special="all")
    assert ranks[b"tU"] not in ours.encode(text)  # as it would be with transformers' pattern
    said = "\n".join(describe(folder))
    assert "Tool calls: the kimi-k2 format" in said
    assert "--trust-remote-code to engine.flags" in said
