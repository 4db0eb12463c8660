"""Opens and vets staged files in a thread, so that generation need not stand still for it."""

import os
import threading
import time
from pathlib import Path

from draft.weight_files import map_files
from sglang_bridge.plugin import ranks
from sglang_bridge.plugin.models import LiveModel
from sglang_bridge.protocol import STAGING_DIR_VARIABLE, Role, StagedFiles
from sglang_bridge.weights.tensors import Tensors

_POLL_S = 0.5


def staging_dir() -> str | None:
    return os.environ.get(STAGING_DIR_VARIABLE) or None


def inside_staging_dir(path: str) -> Path:
    folder, resolved = staging_dir(), Path(path).resolve()
    if folder is None or not resolved.is_relative_to(Path(folder).resolve()):
        raise ValueError(f"{path} is outside this engine's {STAGING_DIR_VARIABLE}")
    return resolved


class _Opening:
    def __init__(self, order: StagedFiles) -> None:
        self.order = order
        self.validated = threading.Event()
        self.problem: str | None = None
        self.tensors: Tensors | None = None

    def start(self, model: LiveModel) -> None:
        threading.Thread(target=self._hold, args=(model,), daemon=True).start()

    def _open(self, model: LiveModel) -> Tensors:
        tensors = map_files(inside_staging_dir(file) for file in self.order.files)
        model.check(tensors, ours=True, whole=True)  # which also pages them in
        return tensors

    def _hold(self, model: LiveModel) -> None:
        try:
            self.tensors = self._open(model)
        except Exception as error:
            self.problem = ranks.describe(error)
        self.validated.set()
        # The files go when their trainer is done or dead, and only then can their memory.
        while self.tensors and _openings[self.order.role] is self and self._files_exist():
            time.sleep(_POLL_S)
        self.tensors = None

    def _files_exist(self) -> bool:
        return all(map(os.path.exists, self.order.files))


_openings: dict[Role, _Opening] = {}


def is_ready(order: StagedFiles, model: LiveModel) -> bool:
    """Starts on `order` if it is new. Raises if it must not be loaded."""
    if order.role not in _openings or _openings[order.role].order != order:
        _openings[order.role] = _Opening(order)
        _openings[order.role].start(model)
    opening = _openings[order.role]
    if not all(ranks.gather(opening.validated.is_set())):
        return False
    ranks.vote(opening.problem)
    return True


def tensors_of(order: StagedFiles) -> Tensors:
    opening = _openings.get(order.role)
    tensors = opening.tensors if opening and opening.order == order else None
    if tensors is None:
        raise ValueError(f"these files of the {order.role} are not staged, or are gone")
    return tensors
