"""Resolves folders and Hugging Face Hub names to local folders, and loads models from them."""

from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from draft.model_names import is_commit, split_revision
from specroll.console import stage
from specroll.errors import ConfigError

TOKENIZER_FILES = ("*.json", "*.txt", "*.jinja", "*.model")
MODEL_FILES = (*TOKENIZER_FILES, "*.safetensors")
DRAFT_FILES = ("*.json", "*.safetensors", "pytorch_model*.bin")
CONFIG_ONLY = ("config.json",)


def _download(name: str, files: tuple[str, ...]) -> Path:
    repo, revision = split_revision(name)
    download = partial(snapshot_download, repo, revision=revision, allow_patterns=list(files))
    try:
        with stage(f"Downloading {name}"):
            return Path(download())
    except Exception as error:  # the hub client passes on its HTTP library's errors too
        reason = str(error).partition("\n")[0]
    if is_commit(revision):  # offline, the hub client looks in its cache only for a branch
        with suppress(OSError):
            return Path(download(local_files_only=True))
    advice = (
        "Check the name, the revision, the network and `hf auth login`."
        if revision
        else "Check the name, the network and `hf auth login`. A mirror may need NAME@REVISION."
    )
    raise ConfigError(
        f"{name} is neither a folder nor a hub model that can be downloaded ({reason}). {advice}"
    )


@cache
def local_folder(name: str, files: tuple[str, ...] = MODEL_FILES) -> Path:
    """Returns the folder of a model or draft, and downloads it first if it is on the hub.

    SGLang gets folders only, because given a hub name it retries each optional file that is absent.

    Args:
        name: A folder, or a hub name with an optional `@revision`.
        files: Patterns of the files to download.

    Returns:
        The absolute path of the folder.

    Raises:
        ConfigError: It cannot be downloaded, or has no `config.json`.
    """
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = _download(name, files)
    if not (folder / "config.json").is_file():
        raise ConfigError(f"{folder} has no config.json. Give a Hugging Face checkpoint folder.")
    return folder.resolve()


def pinned(name: str) -> str:
    """Resolves a hub name to the commit that it points to now.

    Args:
        name: A folder, or a hub name with an optional `@revision`.

    Returns:
        `name@commit` for a hub name. A folder's name is returned as it is.

    Raises:
        ConfigError: The model's `config.json` cannot be downloaded.
    """
    repo, revision = split_revision(name)
    if is_commit(revision) or Path(name).expanduser().is_dir():
        return name
    # The hub's cache names each snapshot after its commit.
    return f"{repo}@{local_folder(name, CONFIG_ONLY).name}"


def load_model(folder: Path, dtype: Any) -> Any:
    """Loads a Hugging Face causal language model onto the CPU.

    Args:
        folder: The checkpoint folder.
        dtype: The torch dtype to load the weights in.

    Returns:
        The model, as `AutoModelForCausalLM` builds it.

    Raises:
        ConfigError: The folder holds no such model.
    """
    from transformers import AutoModelForCausalLM

    try:
        with stage("Loading the model"):
            return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    except Exception as error:  # each file format and model class has errors of its own
        raise ConfigError(f"Cannot load {folder} as a causal language model: {error}") from None
