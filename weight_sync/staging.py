"""The transport on one host: a safetensors file that the engine maps into memory."""

import os
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from sglang_bridge.janitor import Janitor
from weight_sync.verdict import SyncError


class Staging:
    """Writes each model once, and links it into the staging folder of every other engine."""

    def __init__(self, engine_folders: Iterable[Path]) -> None:
        self._name = f"push-{uuid.uuid4().hex}"
        self._written: dict[str, Path] = {}
        # Engines that we joined outlive us, and so would a file that we left with them.
        self._janitor = Janitor(folders=[folder / self._name for folder in engine_folders])

    def stage(self, label: str, tensors: Mapping[str, Tensor], engine_folder: Path) -> Path:
        path = engine_folder / self._name / f"{label}.safetensors"
        try:
            path.parent.mkdir(exist_ok=True)
            if label in self._written:
                with suppress(OSError):  # on another file system
                    os.link(self._written[label], path)
            if not path.exists():
                save_file({name: t.contiguous() for name, t in tensors.items()}, path)
        except (OSError, SafetensorError) as error:
            raise SyncError(
                f"Cannot stage the {label} in {engine_folder}: {error}. Check its space and rights."
            ) from None
        self._written[label] = path
        return path

    def close(self) -> None:
        self._janitor.close()
