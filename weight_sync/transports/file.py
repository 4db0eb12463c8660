"""The file transport, which writes buckets to shared memory or a shared folder.

The engine maps and validates the files before it is paused.
"""

import asyncio
import os
import shutil
import time
import uuid
import weakref
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError
from sglang_bridge.launch.reaper import ProcessReaper
from sglang_bridge.protocol import Done, Role, StagedFiles, WeightBucket
from sglang_bridge.weights.packing import StagedFile
from sglang_bridge.weights.tensors import Tensors
from weight_sync.transports.base import LoadBucket

_POLL_S = 0.02


class Staging:
    """A trainer's staged files, which are removed even if it is killed.

    Each bucket is written once per file system, and hard-linked into every engine's staging folder.
    Until `discard`, each sync overwrites the files of the one before.
    """

    def __init__(self) -> None:
        self._name = f"push-{uuid.uuid4().hex}"
        self._folders: set[Path] = set()
        self._remove: weakref.finalize[[], Staging] | None = None
        self._counts: Counter[Role] = Counter()
        self._copies: list[Path] = []
        self._files: dict[Path, StagedFile] = {}

    def begin(self, engine_folders: Iterable[Path]) -> None:
        """Prepares for a sync of the engines that have these staging folders."""
        self._counts.clear()
        self.next_bucket()
        folders = {folder / self._name for folder in engine_folders if folder.is_dir()}
        if not folders <= self._folders:
            self.discard()
            # An engine can outlive the trainer, and so would any file left in its staging folder.
            self._remove = weakref.finalize(self, ProcessReaper(folders=folders).close)
            self._folders = folders

    def claim(self, engine_folder: Path, size: int) -> Path | None:
        """Creates the trainer's subfolder in an engine's staging folder, and returns it.

        It returns None unless this host can write there, and has room for `size` bytes.
        """
        folder = engine_folder / self._name
        with suppress(OSError):
            held = sum(file.stat().st_size for file in folder.glob("*"))
            if shutil.disk_usage(engine_folder).free + held > size:
                folder.mkdir(exist_ok=True)
                return folder
        return None

    def next_bucket(self) -> None:
        """Has the next `write` start a new file."""
        self._copies = []

    def _link(self, path: Path) -> bool:
        """Makes `path` a name of the present bucket's file, if its file system has one."""
        for copy in self._copies:
            with suppress(OSError):  # the file system has no hard links
                if copy.stat().st_dev == path.parent.stat().st_dev:
                    if not (path.exists() and path.samefile(copy)):
                        path.unlink(missing_ok=True)
                        self._files.pop(path, None)
                        os.link(copy, path)
                    return True
        return False

    def write(self, folder: Path, role: Role, bucket: Tensors) -> Path:
        """Puts the present bucket into `folder`, and returns its path."""
        self._counts[role] += not self._copies
        path = folder / f"{role}-{self._counts[role]}"
        if not self._link(path):
            try:
                self._files.setdefault(path, StagedFile(path)).write(bucket)
            except OSError as error:
                raise EngineError(
                    f"Cannot write {path}: {error}. Check its space and rights."
                ) from None
            self._copies.append(path)
        return path

    def discard(self) -> None:
        """Removes the staged files."""
        if self._remove:
            self._remove()
        self._folders, self._files = set(), {}


@dataclass
class FileTransport:
    """The one transport that lets the engine run until the whole model has arrived."""

    client: EngineClient
    staging: Staging
    folder: Path
    files: dict[Role, list[str]] = field(default_factory=dict)

    async def send(self, role: Role, bucket: Tensors, load_bucket: LoadBucket) -> None:
        self.files.setdefault(role, []).append(str(self.staging.write(self.folder, role, bucket)))

    async def flush(self) -> list[WeightBucket]:
        """Waits until the engine has validated each model's files, and returns them as buckets."""
        push = uuid.uuid4().hex
        requests = [StagedFiles(role=r, files=files, push=push) for r, files in self.files.items()]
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
