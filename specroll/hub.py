"""Resolves folders and Hugging Face Hub names to local folders, and loads models from them."""

from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from specroll.console import stage
from specroll.errors import ConfigError
from specroll_core.model_names import is_commit, split_revision

TOKENIZER_FILES = ("*.json", "*.txt", "*.jinja", "*.model")
# A model's own code is run only under --trust-remote-code, which finds nothing without it.
MODEL_FILES = (*TOKENIZER_FILES, "*.safetensors", "*.py")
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
    """Returns the absolute folder of a model or draft, which it downloads if it is on the hub.

    SGLang gets folders only, because given a hub name it retries each optional file that is absent.

    Args:
        name: A folder, or a hub name with an optional `@revision`.
        files: Patterns of the files to download.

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
    """Returns `name@commit` for a hub name, as it points now, and a folder's name as it is."""
    repo, revision = split_revision(name)
    if is_commit(revision) or Path(name).expanduser().is_dir():
        return name
    # The hub's cache names each snapshot after its commit.
    return f"{repo}@{local_folder(name, CONFIG_ONLY).name}"


def _from_tensors(folder: Path, tensors: dict[str, Any], dtype: Any, may_run_code: bool) -> Any:
    """Builds the model in `folder` from these tensors, as one that was never quantised."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(folder, trust_remote_code=may_run_code)
    dtype = (config.dtype or "bfloat16") if dtype == "auto" else dtype
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(config, trust_remote_code=may_run_code)
    return type(empty).from_pretrained(None, config=empty.config, state_dict=tensors, dtype=dtype)


def load_model(folder: Path, dtype: Any, *, may_run_code: bool = False) -> Any:
    """Loads a Hugging Face checkpoint onto the CPU, as `AutoModelForCausalLM` builds it.

    Weights in FP8 or INT8 are multiplied by their scales, so the model is a plain one. With
    `may_run_code`, Python code that comes with the model is run.

    Raises:
        ConfigError: The folder holds no such model, or one that needs its own code.
    """
    from transformers import AutoModelForCausalLM

    from weight_sync.sources.scaled import ScaledFolder

    try:
        with stage("Loading the model"):
            if (stored := ScaledFolder(folder)).is_scaled:
                return _from_tensors(folder, stored.tensors(), dtype, may_run_code)
            return AutoModelForCausalLM.from_pretrained(
                folder, dtype=dtype, trust_remote_code=may_run_code
            )
    except Exception as error:  # each file format and model class has errors of its own
        if "trust_remote_code" in str(error):
            raise ConfigError(
                f"{folder} needs to run its own code. If you trust it, add --trust-remote-code to "
                "engine.flags."
            ) from None
        raise ConfigError(f"Cannot load {folder} as a causal language model: {error}") from None
