"""Reads a model's tokenizer and config as data, without running any code that comes with them."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoTokenizer,
    PretrainedConfig,
    PreTrainedTokenizerFast,
)
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils.hub import cached_file

_TEMPLATES = Path(__file__).with_name("templates")
_CAPITAL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_SMALL = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_PIECES = "|".join(
    [
        r"[\p{Han}]+",
        _WORD % f"{_CAPITAL}*{_SMALL}+",
        _WORD % f"{_CAPITAL}+{_SMALL}*",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
"""How Kimi's code cuts a text before it merges bytes. transformers would take GPT-4's pattern."""


def _file(name: str, revision: str | None, file: str) -> str | None:
    return cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)


def _kimi_tokenizer(name: str, revision: str | None, ranks: str) -> Any:
    """Builds a tokenizer from `tiktoken.model`, with the ids that Kimi's own class gives."""
    config = get_tokenizer_config(name, revision=revision)
    backend = TikTokenConverter(ranks, pattern=KIMI_PIECES).converted()
    added = {int(index): token for index, token in config.get("added_tokens_decoder", {}).items()}
    for index in range(backend.get_vocab_size(), max(added, default=0) + 1):
        token = added.get(index, {"content": f"<|reserved_token_{index}|>", "special": True})
        special = token.get("special", False)
        backend.add_tokens([AddedToken(token["content"], special=special, normalized=False)])
    named = {key: config.get(key) for key in ("bos_token", "eos_token", "pad_token", "unk_token")}
    template = _file(name, revision, "chat_template.jinja")
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        name_or_path=name,
        chat_template=Path(template).read_text("utf-8")
        if template
        else config.get("chat_template"),
        **{k: v["content"] if isinstance(v, dict) else v for k, v in named.items() if v},
    )


def _config_fields(name: str, revision: str | None) -> dict[str, Any]:
    return dict(PretrainedConfig.get_config_dict(name, revision=revision)[0])


def has_own_tokenizer(name: str, revision: str | None = None) -> bool:
    """Returns whether a model's tokenizer is a class that comes with it."""
    return "auto_map" in get_tokenizer_config(name, revision=revision)


def read_tokenizer(name: str, revision: str | None = None) -> Any:
    """Returns a model's tokenizer. One with a class of its own is built from its files alone."""
    kind = get_tokenizer_config(name, revision=revision).get("tokenizer_class")
    if kind == "TikTokenTokenizer" and (ranks := _file(name, revision, "tiktoken.model")):
        return _kimi_tokenizer(name, revision, ranks)
    try:
        return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
    if not _file(name, revision, "tokenizer.json"):
        raise ValueError(
            "only its own code can read it, and grammars need a tokenizer.json. Convert it, and "
            "put that file into the model's folder"
        )
    return PreTrainedTokenizerFast.from_pretrained(
        name, revision=revision or "main", trust_remote_code=False
    )


def stand_in_template(name: str, revision: str | None = None) -> str | None:
    """Returns our chat template for a family that ships Python code in place of one."""
    family = _config_fields(name, revision).get("model_type")
    found = (file for file in _TEMPLATES.iterdir() if file.stem == family)
    return next((file.read_text("utf-8") for file in found), None)


def read_text_config(name: str, revision: str | None = None) -> dict[str, Any]:
    """Returns the config of a model's language part, with its family's defaults if it is known."""
    fields = _config_fields(name, revision)
    if fields.get("model_type") in CONFIG_MAPPING:
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        return dict(config.get_text_config().to_dict())
    return dict(fields | (fields.get("text_config") or fields.get("llm_config") or {}))
