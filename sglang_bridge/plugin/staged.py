"""Opens and validates staged weight files in a thread, so that generation need not pause for it."""

import os
import threading
import time
from pathlib import Path

from sglang_bridge.plugin import ranks
from sglang_bridge.plugin.live_model import LiveModel
from sglang_bridge.protocol import STAGING_DIR_VARIABLE, Role, StagedFiles
from sglang_bridge.weights import delta, packing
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

    def __init__(self, request: StagedFiles) -> None:
        self.request = request
        self.validated = threading.Event()
        self.problem: str | None = None
        self.tensors: Tensors | None = None

    def start(self, model: LiveModel) -> None:
        threading.Thread(target=self._open_and_keep, args=(model,), daemon=True).start()

    def _open(self, model: LiveModel) -> Tensors:
        mapped = [packing.map_file(inside_staging_dir(file)) for file in self.request.files]
        tensors = {name: tensor for found in mapped for name, tensor in found.items()}
        # A target's push leaves out what the engine holds. Checking also pages the files in.
        model.check(delta.separate(tensors)[0], strict=True, whole=self.request.role == "draft")
        return tensors

    def _open_and_keep(self, model: LiveModel) -> None:
        try:
            self.tensors = self._open(model)
        except Exception as error:
            self.problem = ranks.describe(error)
        self.validated.set()
        # Unmapping takes time, so it happens here and not in the pause. A trainer that dies has
        # its files deleted, and their memory is freed only once they are unmapped.
        while self.tensors and _staged.get(self.request.role) is self and self._files_exist():
            time.sleep(_POLL_S)
        self.tensors = None

    def _files_exist(self) -> bool:
        return all(map(os.path.exists, self.request.files))


_staged: dict[Role, _StagedModel] = {}


def is_ready(request: StagedFiles, model: LiveModel) -> bool:
    """Returns whether all ranks have validated the files, and starts on them if they are new.

    It raises `Refusal` if they must not be loaded.
    """
    if request.role not in _staged or _staged[request.role].request != request:
        _staged[request.role] = _StagedModel(request)
        _staged[request.role].start(model)
    staged = _staged[request.role]
    if not all(ranks.gather(staged.validated.is_set())):
        return False
    ranks.raise_if_any_failed(staged.problem)
    return True


def release() -> None:
    """Lets go of all staged files, at the end of a push."""
    _staged.clear()


def tensors_of(request: StagedFiles) -> Tensors:
    """Returns the validated tensors of staged files. Raises `ValueError` if there are none."""
    staged = _staged.get(request.role)
    tensors = staged.tensors if staged and staged.request == request else None
    if tensors is None:
        raise ValueError(f"these files of the {request.role} are not staged, or are gone")
    return tensors
