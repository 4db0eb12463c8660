"""Turns a folder or a hub name into a folder, and a folder into a model."""

from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from specroll.errors import ConfigError

TOKENIZER_FILES = ("*.json", "*.txt", "*.jinja", "*.model")
MODEL_FILES = (*TOKENIZER_FILES, "*.safetensors")
DRAFT_FILES = ("*.json", "*.safetensors", "pytorch_model*.bin")
CONFIG_ONLY = ("config.json",)


@cache
def local_folder(name: str, files: tuple[str, ...] = MODEL_FILES) -> Path:
    """SGLang gets folders only: given a hub name, it retries each optional file that is absent."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        try:
            folder = Path(snapshot_download(name, allow_patterns=list(files)))
        except Exception as error:  # the hub client passes on its HTTP library's errors too
            reason = str(error).partition("\n")[0]
            raise ConfigError(
                f"{name} is neither a folder nor a hub model that can be downloaded ({reason}). "
                "Check the name, the network and `hf auth login`."
            ) from None
    if not (folder / "config.json").is_file():
        raise ConfigError(f"{folder} has no config.json. Give a Hugging Face checkpoint folder.")
    return folder.resolve()


def load_model(folder: Path, dtype: Any) -> Any:
    from transformers import AutoModelForCausalLM

    try:
        return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    except Exception as error:  # each file format and model class has errors of its own
        raise ConfigError(f"Cannot load {folder} as a causal language model: {error}") from None
