"""Opens and validates staged weight files in a thread, so that generation need not pause for it."""

import os
import threading
import time
from pathlib import Path

from sglang_bridge.plugin import ranks
from sglang_bridge.plugin.live_model import LiveModel
from sglang_bridge.protocol import STAGING_DIR_VARIABLE, Role, StagedFiles
from sglang_bridge.weights import delta
from sglang_bridge.weights.packing import StagedFile
from sglang_bridge.weights.tensors import Tensors

_POLL_S = 0.5


def staging_dir() -> str | None:
    """Returns the folder from which this engine accepts weight files, if it has one."""
    return os.environ.get(STAGING_DIR_VARIABLE) or None


def inside_staging_dir(path: str) -> Path:
    """Resolves `path`, and raises `ValueError` if it is outside the staging folder."""
    folder, resolved = staging_dir(), Path(path).resolve()
    if folder is None or not resolved.is_relative_to(Path(folder).resolve()):
        raise ValueError(f"{path} is outside this engine's {STAGING_DIR_VARIABLE}")
    return resolved


class _StagedModel:
    """One model's staged files, which a thread maps, validates and keeps open."""

    def __init__(self, request: StagedFiles, earlier: "_StagedModel | None") -> None:
        self.request = request
        self.files: dict[Path, StagedFile] = dict(earlier.files) if earlier else {}
        self.validated = threading.Event()
        self.is_spent = False
        self.problem: str | None = None
        self.tensors: Tensors | None = None

    def start(self, model: LiveModel) -> None:
        threading.Thread(target=self._open_and_keep, args=(model,), daemon=True).start()

    def _open(self, model: LiveModel) -> Tensors:
        paths = map(inside_staging_dir, self.request.files)
        self.files = {path: self.files.get(path) or StagedFile(path) for path in paths}
        tensors = {name: t for file in self.files.values() for name, t in file.read().items()}
        named, is_draft = delta.separate(tensors)[0], self.request.role == "draft"
        if is_draft or any(file.is_newly_mapped for file in self.files.values()):
            # A target's push leaves out what the engine holds. Checking also pages the files in.
            model.check(named, strict=True, whole=is_draft)
        else:  # the trainer has read the values, and the digests cover them
            model.validator.check(named, {}, strict=True)
        return tensors

    def _open_and_keep(self, model: LiveModel) -> None:
        try:
            self.tensors = self._open(model)
        except Exception as error:
            self.problem = ranks.describe(error)
        self.validated.set()
        # Unmapping takes time, so it happens here and not in the pause. A trainer that dies has
        # its files deleted, and their memory is freed only once they are unmapped.
        while not self.problem and _staged.get(self.request.role) is self and self._files_exist():
            time.sleep(_POLL_S)
        self.tensors, self.files = None, {}

    def _files_exist(self) -> bool:
        return all(map(os.path.exists, self.request.files))


_staged: dict[Role, _StagedModel] = {}


def is_ready(request: StagedFiles, model: LiveModel) -> bool:
    """Returns whether all ranks have validated the files, and starts on them if they are new.

    It raises `Refusal` if they must not be loaded.
    """
    earlier = _staged.get(request.role)
    if earlier is None or earlier.request != request or earlier.is_spent:
        _staged[request.role] = _StagedModel(request, earlier)
        _staged[request.role].start(model)
    staged = _staged[request.role]
    if not all(ranks.gather(staged.validated.is_set())):
        return False
    ranks.raise_if_any_failed(staged.problem)
    return True


def release(*, keep_mapped: bool) -> None:
    """Ends a push, after which its files must be validated again before another loads them."""
    for staged in _staged.values():
        staged.tensors, staged.is_spent = None, True
    if not keep_mapped:
        _staged.clear()


def tensors_of(request: StagedFiles) -> Tensors:
    """Returns the validated tensors of staged files. Raises `ValueError` if there are none."""
    staged = _staged.get(request.role)
    tensors = staged.tensors if staged and staged.request == request else None
    if tensors is None:
        raise ValueError(f"these files of the {request.role} are not staged, or are gone")
    return tensors
