"""Turns a folder or a hub name into a folder."""

from functools import cache
from pathlib import Path

from huggingface_hub import snapshot_download

from specroll.errors import ConfigError

_FILES = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"]


@cache
def local_folder(name: str) -> Path:
    """SGLang gets folders only: given a hub name, it retries each optional file that is absent."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        try:
            folder = Path(snapshot_download(name, allow_patterns=_FILES))
        except Exception as error:  # the hub client passes on its HTTP library's errors too
            reason = str(error).partition("\n")[0]
            raise ConfigError(
                f"{name} is neither a folder nor a hub model that can be downloaded ({reason}). "
                "Check the name, the network and `hf auth login`."
            ) from None
    if not (folder / "config.json").is_file():
        raise ConfigError(f"{folder} has no config.json. Give a Hugging Face checkpoint folder.")
    return folder.resolve()
