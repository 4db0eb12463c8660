"""Writes and finds a run's checkpoints.

Each is written under a temporary name, and renamed once it is complete on disk.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from sglang_bridge.probe import Probe
from specroll.errors import ConfigError
from specroll.storage.integrity import check_files
from specroll_core.atomic import PARTIAL, atomic_folder

FORMAT = 1
_MANIFEST = "checkpoint.json"
_DELETING = ".doomed"
_NEARLY_FULL_BYTES = 2**20


class Manifest(BaseModel, frozen=True):
    """The contents of `checkpoint.json`: the session's state, apart from weights."""

    format: int = FORMAT
    step: int
    """The number of finished iterations."""
    has_draft: bool
    """Whether the checkpoint holds a draft. It is False while one is still to be distilled."""
    draft_data_step: int | None
    """The iteration whose data last updated the draft."""
    probe: Probe | None


@dataclass(frozen=True)
class Checkpoint:
    """A complete checkpoint on disk."""

    path: Path
    manifest: Manifest

    @property
    def draft(self) -> Path | None:
        return self.path / "draft" if self.manifest.has_draft else None


def complete_checkpoints(folder: Path) -> list[Path]:
    return sorted((p for p in folder.glob("*") if p.name.isdecimal()), key=lambda p: int(p.name))


def latest(folder: Path) -> Checkpoint | None:
    """Returns the newest checkpoint in `folder`, if any. A damaged one is a `ConfigError`."""
    if not (found := complete_checkpoints(folder)):
        return None
    check_files(found[-1])
    file = found[-1] / _MANIFEST
    try:
        raw = json.loads(file.read_bytes())
        if raw["format"] != FORMAT:
            raise ValueError(f"its format is {raw['format']}, not {FORMAT}")
        return Checkpoint(found[-1], Manifest.model_validate(raw))
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ConfigError(
            f"Cannot resume from {file}: {error}. Upgrade specroll if a newer one wrote it, or "
            "move its folder away to go back to the checkpoint before."
        ) from None


def remove(checkpoint: Path) -> None:
    """Deletes a checkpoint. It is renamed first, so that a half-deleted one is never resumed."""
    shutil.rmtree(checkpoint.rename(checkpoint.with_name(_DELETING + checkpoint.name)))


def _write_error(folder: Path, error: Exception) -> OSError:
    is_full = shutil.disk_usage(folder).free < _NEARLY_FULL_BYTES or "No space" in str(error)
    reason = "the disk is full. Free some space" if is_full else f"{error!r}. Fix that"
    complete = complete_checkpoints(folder)
    last = f"{complete[-1]} is complete" if complete else "There is no earlier one"
    return OSError(f"Cannot write a checkpoint in {folder}: {reason}, and resume. {last}.")


@contextmanager
def writing(folder: Path, manifest: Manifest) -> Iterator[Path]:
    """Yields a temporary folder to fill, which becomes the checkpoint when the block ends."""
    final = folder / f"{manifest.step:06d}"
    if final.exists():
        raise ConfigError(f"{final} is there already. Call `save` once after a `sync`.")
    for leftover in [*folder.glob(f"{_DELETING}*"), *folder.glob(f"{PARTIAL}*")]:
        shutil.rmtree(leftover, ignore_errors=True)  # a run has one writer
    folder.mkdir(exist_ok=True)
    with ExitStack() as unfinished:
        # Catch inside the stack, to measure free space before the partial folder is removed.
        try:
            partial = unfinished.enter_context(atomic_folder(final))
            yield partial
            (partial / _MANIFEST).write_text(manifest.model_dump_json())
            unfinished.close()
        except Exception as error:  # torch and safetensors raise different types for a failed write
            raise _write_error(folder, error) from error
