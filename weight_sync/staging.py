"""The transport on one host: a safetensors file that the engine maps into memory."""

import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from weight_sync.verdict import SyncError


class Staging:
    """Writes each model once, and links it into the staging folder of every other engine."""

    def __init__(self) -> None:
        self._files: dict[str, list[Path]] = {}

    def stage(self, label: str, tensors: Mapping[str, Tensor], folder: Path) -> Path:
        path = folder / f"{label}-{uuid.uuid4().hex}.safetensors"
        copies = self._files.setdefault(label, [])
        copies.append(path)
        if len(copies) > 1:
            with suppress(OSError):  # on another file system
                os.link(copies[0], path)
                return path
        try:
            save_file({name: t.detach().contiguous() for name, t in tensors.items()}, path)
        except (OSError, SafetensorError) as error:
            raise SyncError(f"Cannot stage the {label} in {folder}: {error}. Make room.") from None
        return path

    def close(self) -> None:
        for copies in self._files.values():
            for path in copies:
                path.unlink(missing_ok=True)
