"""The file transport, which writes safetensors files to shared memory or a shared folder.

The engine maps and validates the files before it is paused.
"""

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


def _without_aliasing(bucket: Tensors) -> Tensors:
    """Clones tensors that share memory, such as a tied pair, because safetensors refuses them."""
    seen, separate = set(), {}
    for name, tensor in bucket.items():
        separate[name] = (tensor.clone() if tensor.data_ptr() in seen else tensor).contiguous()
        seen.add(tensor.data_ptr())
    return separate


class Staging:
    """The staged files of one sync, which are removed even if the trainer is killed.

    Each bucket is written once per file system, and hard-linked into every engine's staging folder.
    """

    def __init__(self, engine_folders: Iterable[Path]) -> None:
        self._name = f"push-{uuid.uuid4().hex}"
        self._written: dict[str, list[Path]] = {}
        # An engine can outlive the trainer, and so would any file left in its staging folder.
        folders = [folder / self._name for folder in engine_folders if folder.is_dir()]
        self._reaper = ProcessReaper(folders=folders) if folders else None

    def claim(self, engine_folder: Path, size: int) -> Path | None:
        """Creates this sync's subfolder in an engine's staging folder, and returns it.

        It returns None unless this host can write there, and has more than `size` bytes free.
        """
        with suppress(OSError):
            if shutil.disk_usage(engine_folder).free > size:
                (engine_folder / self._name).mkdir(exist_ok=True)
                return engine_folder / self._name
        return None

    def write(self, folder: Path, label: str, bucket: Tensors) -> Path:
        """Writes a bucket to `folder`, or links a file of the same `label`. Returns the path."""
        path = folder / f"{label}.safetensors"
        copies = self._written.setdefault(label, [])
        for copy in copies:
            with suppress(OSError):  # on another file system, or linked already
                os.link(copy, path)
        try:
            if not path.exists():
                save_file(_without_aliasing(bucket), path)
                copies.append(path)
                path.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask
        except (OSError, SafetensorError) as error:
            raise EngineError(
                f"Cannot write {path}: {error}. Check its space and rights."
            ) from None
        return path

    def close(self) -> None:
        """Removes the staged files."""
        if self._reaper:
            self._reaper.close()


@dataclass
class FileTransport:
    """The one transport that lets the engine run until the whole model has arrived."""

    client: EngineClient
    staging: Staging
    folder: Path
    files: dict[Role, list[str]] = field(default_factory=dict)

    async def send(self, role: Role, bucket: Tensors, load_bucket: LoadBucket) -> None:
        files = self.files.setdefault(role, [])
        files.append(str(self.staging.write(self.folder, f"{role}-{len(files)}", bucket)))

    async def flush(self) -> list[WeightBucket]:
        """Waits until the engine has validated each model's files, and returns them as buckets."""
        requests = [StagedFiles(role=role, files=files) for role, files in self.files.items()]
        deadline = time.monotonic() + self.client.deadline_s
        for request in requests:
            while not (await self.client.ask(request, Done)).done:
                if time.monotonic() > deadline:
                    raise EngineError(
                        f"{self.client.url} did not read {self.folder} within "
                        f"{self.client.deadline_s:g} s. Raise the deadline, or use a faster folder."
                    )
                await asyncio.sleep(_POLL_S)
        return list(requests)
