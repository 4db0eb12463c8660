"""Records the digests of a checkpoint, and checks a resume against them.

Those of the files show damage on disk. Those of the policy show whether the trainer's own functions
brought back the weights that it had, whatever format they use.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import xxhash
from pydantic import BaseModel
from torch import Tensor

from sglang_bridge.protocol import TargetModelInfo
from sglang_bridge.weights.digest import combined_digest, digests
from specroll.config.settings import Config
from specroll.errors import ConfigError
from specroll.hub import local_folder
from specroll.user_code import optional_function
from specroll_core.target_folder import TargetFolder
from weight_sync.sources import Target, open_source
from weight_sync.sources.hf import ModuleSource

_FILE = "digests.json"
_PIECE_BYTES = 2**24
_READERS = 8


class _Record(BaseModel, frozen=True):
    files: dict[str, str] = {}
    policy: dict[str, str] = {}


def _piece_digest(descriptor: int, start: int) -> str:
    return xxhash.xxh3_64_hexdigest(os.pread(descriptor, _PIECE_BYTES, start))


def _file_digest(file: Path) -> str:
    """Reads many pieces at once, since most of a checkpoint may be one file."""
    with file.open("rb") as opened, ThreadPoolExecutor(_READERS) as readers:
        starts = range(0, file.stat().st_size, _PIECE_BYTES)
        return combined_digest(readers.map(partial(_piece_digest, opened.fileno()), starts))


def policy_digests(config: Config, policy: Target) -> dict[str, str]:
    """Returns a digest of each whole tensor, however it is sharded. All ranks must call it."""
    source = open_source(policy, optional_function(config.sync.converter))
    if isinstance(source, ModuleSource):
        tensors = source.unmerged()  # a merge is not the same bit for bit on other hardware
    else:
        model = TargetFolder(local_folder(config.model_name))
        info = TargetModelInfo(
            architecture=model.architecture, vocab_size=model.vocab_size, tied=False
        )
        tensors = source.tensors(info)
    names: list[str] = []

    def unnamed() -> Iterator[Tensor]:
        for name, tensor in tensors:
            names.append(name)
            yield tensor

    return dict(zip(names, digests(unnamed()), strict=True))


def record(folder: Path, policy: dict[str, str]) -> None:
    """Writes the digests of the policy, and of every file in `folder`, into that folder."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    files = {str(path.relative_to(folder)): _file_digest(path) for path in paths}
    (folder / _FILE).write_text(_Record(files=files, policy=policy).model_dump_json(indent=1))


def _refusal(folder: Path, problem: str) -> ConfigError:
    return ConfigError(
        f"Cannot resume from {folder}: {problem}, or move the folder away to go back to the "
        f"checkpoint before. If you made the change on purpose, delete its {_FILE}."
    )


def _recorded(folder: Path) -> _Record:
    try:
        return _Record.model_validate_json((folder / _FILE).read_bytes())
    except FileNotFoundError:  # releases up to 0.2 wrote none
        return _Record()
    except (OSError, ValueError):
        raise _refusal(folder, f"{_FILE} cannot be read. Restore it") from None


def check_files(folder: Path) -> None:
    """Raises `ConfigError` unless each file of a checkpoint is as it was written."""
    for name, digest in _recorded(folder).files.items():
        try:
            is_intact = _file_digest(folder / name) == digest
        except OSError as error:
            raise _refusal(folder, f"{name}: {error.strerror}. Restore it") from None
        if not is_intact:
            raise _refusal(folder, f"{name} does not match its digest. Restore it")


def check_policy(folder: Path, loaded: dict[str, str]) -> None:
    """Raises `ConfigError` unless `loaded` has the digests of the policy that was saved."""
    saved = _recorded(folder).policy
    if wrong := [name for name, digest in saved.items() if loaded.get(name) != digest]:
        raise _refusal(
            folder,
            f"the policy that was loaded is not the one that was saved. {len(wrong)} of its "
            f"{len(saved)} tensors do not match their digests, such as {wrong[0]}. Have `write` "
            "and `read` keep all the weights, in their own dtype",
        )
