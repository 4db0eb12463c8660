"""A run's checkpoints. Each is written under another name, and renamed once it is on disk."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from draft.atomic import atomic_folder
from sglang_bridge.probe import Probe
from specroll.errors import ConfigError

FORMAT = 1
_MANIFEST = "checkpoint.json"
_DELETING = ".doomed"
_NEARLY_FULL_BYTES = 2**20


class Manifest(BaseModel, frozen=True):
    format: int = FORMAT
    step: int
    """Iterations that are done."""
    has_draft: bool
    """False until one has been distilled."""
    draft_data_step: int | None
    probe: Probe | None


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest

    @property
    def draft(self) -> Path | None:
        return self.path / "draft" if self.manifest.has_draft else None


def _whole(folder: Path) -> list[Path]:
    return sorted((p for p in folder.glob("*") if p.name.isdecimal()), key=lambda p: int(p.name))


def latest(folder: Path) -> Checkpoint | None:
    if not (found := _whole(folder)):
        return None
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


def _remove(checkpoint: Path) -> None:
    """Renamed first, so that half of one is never taken for a checkpoint."""
    shutil.rmtree(checkpoint.rename(checkpoint.with_name(_DELETING)))


def _failure(folder: Path, error: Exception) -> OSError:
    is_full = shutil.disk_usage(folder).free < _NEARLY_FULL_BYTES or "No space" in str(error)
    reason = "the disk is full. Free some space" if is_full else f"{error!r}. Mend that"
    last = f"{whole[-1]} is whole" if (whole := _whole(folder)) else "There is no earlier one"
    return OSError(f"Cannot write a checkpoint in {folder}: {reason}, and resume. {last}.")


@contextmanager
def writing(folder: Path, manifest: Manifest, keep: int) -> Iterator[Path]:
    """Yields the folder to fill. Older checkpoints go only once the new one is whole."""
    final = folder / f"{manifest.step:06d}"
    if final.exists():
        raise ConfigError(f"{final} is there already. Call `save` once after a `sync`.")
    shutil.rmtree(folder / _DELETING, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    with ExitStack() as unfinished:
        # Inside the stack, so that the disk is looked at before a partial folder is removed.
        try:
            partial = unfinished.enter_context(atomic_folder(final))
            yield partial
            (partial / _MANIFEST).write_text(manifest.model_dump_json())
            unfinished.close()
        except Exception as error:  # torch and safetensors each have their own for a failed write
            raise _failure(folder, error) from error
    for old in _whole(folder)[:-keep]:
        _remove(old)
