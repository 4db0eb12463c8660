"""Safetensors files in shared memory or a shared folder, which the engine maps before its pause."""

import asyncio
import os
import shutil
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError
from sglang_bridge.launch.reaper import ProcessReaper
from sglang_bridge.protocol import Done, Role, StagedFiles, WeightBucket
from sglang_bridge.weights.tensors import Tensors
from weight_sync.transports.base import LoadBucket

_POLL_S = 0.02


def _apart(bucket: Tensors) -> Tensors:
    """Safetensors refuses tensors that overlap, such as a tied pair."""
    seen, apart = set(), {}
    for name, tensor in bucket.items():
        apart[name] = (tensor.clone() if tensor.data_ptr() in seen else tensor).contiguous()
        seen.add(tensor.data_ptr())
    return apart


class Staging:
    """Writes each bucket once per file system, and links it into every engine's staging folder."""

    def __init__(self, engine_folders: Iterable[Path]) -> None:
        self._name = f"push-{uuid.uuid4().hex}"
        self._written: dict[str, list[Path]] = {}
        # Engines that we joined outlive us, and so would a file that we left with them.
        ours = [folder / self._name for folder in engine_folders if folder.is_dir()]
        self._reaper = ProcessReaper(folders=ours) if ours else None

    def claim(self, engine_folder: Path, size: int) -> Path | None:
        """A folder of our own inside the engine's, if that exists here and has room."""
        with suppress(OSError):
            if shutil.disk_usage(engine_folder).free > size:
                (engine_folder / self._name).mkdir(exist_ok=True)
                return engine_folder / self._name
        return None

    def write(self, folder: Path, label: str, bucket: Tensors) -> Path:
        path = folder / f"{label}.safetensors"
        copies = self._written.setdefault(label, [])
        for copy in copies:
            with suppress(OSError):  # on another file system, or linked already
                os.link(copy, path)
        try:
            if not path.exists():
                save_file(_apart(bucket), path)
                copies.append(path)
                path.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask
        except (OSError, SafetensorError) as error:
            raise EngineError(
                f"Cannot write {path}: {error}. Check its space and rights."
            ) from None
        return path

    def close(self) -> None:
        if self._reaper:
            self._reaper.close()


@dataclass
class FileTransport:
    """The one carrier that leaves the engine running until the whole model is there."""

    client: EngineClient
    staging: Staging
    folder: Path
    files: dict[Role, list[str]] = field(default_factory=dict)

    async def send(self, role: Role, bucket: Tensors, load_bucket: LoadBucket) -> None:
        files = self.files.setdefault(role, [])
        files.append(str(self.staging.write(self.folder, f"{role}-{len(files)}", bucket)))

    async def flush(self) -> list[WeightBucket]:
        orders = [StagedFiles(role=role, files=files) for role, files in self.files.items()]
        deadline = time.monotonic() + self.client.deadline_s
        for order in orders:
            while not (await self.client.ask(order, Done)).done:
                if time.monotonic() > deadline:
                    raise EngineError(
                        f"{self.client.url} did not read {self.folder} within "
                        f"{self.client.deadline_s:g} s. Raise the deadline, or use a faster folder."
                    )
                await asyncio.sleep(_POLL_S)
        return list(orders)
