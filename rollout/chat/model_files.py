"""Reads a model's tokenizer and config as data, without running any code that comes with them."""

from typing import Any

from transformers import AutoConfig, AutoTokenizer, PretrainedConfig, PreTrainedTokenizerFast


def _needs_own_code(error: ValueError) -> bool:
    return "trust_remote_code" in str(error)


def read_tokenizer(name: str, revision: str | None = None) -> Any:
    """Returns a model's tokenizer. One with a class of its own is built from `tokenizer.json`."""
    try:
        return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except ValueError as error:
        if not _needs_own_code(error):
            raise
    return PreTrainedTokenizerFast.from_pretrained(name, revision=revision or "main")


def read_text_config(name: str, revision: str | None = None) -> dict[str, Any]:
    """Returns the config of a model's language part, with its family's defaults if it is known."""
    try:
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        return dict(config.get_text_config().to_dict())
    except ValueError as error:
        if not _needs_own_code(error):
            raise
    fields, _ = PretrainedConfig.get_config_dict(name, revision=revision)
    return dict(fields | (fields.get("text_config") or fields.get("llm_config") or {}))
