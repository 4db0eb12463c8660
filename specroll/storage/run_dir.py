"""Creates, locks and writes the folder of one run."""

import json
import os
import secrets
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rollout import Trajectory
from rollout.metrics import STEP_KEY
from rollout.trajectory import sequences_of
from sglang_bridge.secrets import masked
from specroll.config.settings import Section
from specroll.errors import ConfigError
from specroll_core.atomic import atomic_file, lock

FORMAT = 1
ENDING = "logs/ending.txt"
_IDENTITY = "run.json"
_CLAIM = ".claimed"
_STEP_KEYS = {"metrics.jsonl": STEP_KEY, "events.jsonl": "step"}


def check_unused(path: Path, ignored: str = "") -> None:
    """Raises `ConfigError` unless `path` does not exist, or is a folder with only `ignored`."""
    if path.exists() and (not path.is_dir() or any(p.name != ignored for p in path.iterdir())):
        hint = ", or resume its run" if (path / _IDENTITY).exists() else ""
        raise ConfigError(f"{path} is in use, and is never overwritten. Choose a new folder{hint}.")


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Makes an unused folder, and keeps other commands out of it during the block."""
    check_unused(path, _CLAIM)
    try:
        path.mkdir(parents=True, exist_ok=True)
        claim = (path / _CLAIM).open("a")
    except OSError as error:
        raise ConfigError(f"Cannot make {path}: {error.strerror}.") from None
    with claim:
        try:
            lock(claim)
        except BlockingIOError:
            raise ConfigError(f"Another command is writing {path}. Choose a new folder.") from None
        try:
            check_unused(path, _CLAIM)  # another command may have finished meanwhile
            yield
        finally:
            (path / _CLAIM).unlink(missing_ok=True)


def check_resumable(path: Path) -> None:
    """Raises `ConfigError` unless `path` holds a run or is unused."""
    if not (path / _IDENTITY).exists():
        check_unused(path)


def _replace_text(file: Path, text: str) -> None:
    with atomic_file(file) as partial:
        partial.write_text(text, encoding="utf-8", errors="surrogateescape")


def _step_of(line: str, key: str) -> float | None:
    with suppress(ValueError, LookupError, TypeError):
        return float(json.loads(line)[key])
    return None


class RunFolder:
    """The folder of one run, which stays locked until `close` or the end of the process."""

    def __init__(self, path: str | Path | None, config: Section, *, resume: bool = False) -> None:
        self.path = Path(path or time.strftime("runs/%Y%m%d-%H%M%S")).resolve()
        self.logs = self.path / "logs"
        self.draft = self.path / "draft"
        self.checkpoints = self.path / "checkpoints"
        self._config = config
        self._groups: Counter[str] = Counter()
        self._grammars: dict[str, set[str]] = {}
        (check_resumable if resume else check_unused)(self.path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            # Of two runs that race for one folder, one fails here or at the lock.
            self._lock = (self.path / _IDENTITY).open("a+" if resume else "x+")
        except OSError as error:
            raise ConfigError(f"Cannot make {self.path}: {error.strerror}.") from None
        try:
            self.id = self._lock_and_read_id()
        except ConfigError:
            self.close()
            raise
        if not resume:
            self._create_layout()

    def _lock_and_read_id(self) -> str:
        """Locks the folder and returns the run's id, which is created if the run is new."""
        try:
            lock(self._lock)
        except BlockingIOError:
            raise ConfigError(f"The run in {self.path} is still going. End it first.") from None
        self._lock.seek(0)
        text = self._lock.read()
        if not text:
            text = json.dumps({"format": FORMAT, "id": secrets.token_hex(8)})
            self._lock.write(text)
            self._lock.flush()
        with suppress(ValueError, LookupError, TypeError):
            identity = json.loads(text)
            if identity["format"] == FORMAT:
                return str(identity["id"])
        raise ConfigError(
            f"{self.path / _IDENTITY} is not of format {FORMAT}. Upgrade specroll if a newer one "
            "wrote it, or else empty it."
        )

    def _create_layout(self) -> None:
        self.logs.mkdir(exist_ok=True)
        (self.path / "trajectories").mkdir(exist_ok=True)
        _replace_text(self.path / "config.yaml", self._config.to_yaml())
        (self.path / "events.jsonl").touch()

    def close(self) -> None:
        self._lock.close()

    def rewind(self, step: int) -> None:
        """Prepares to resume at `step`, by moving all output from that step on to `attempts/`."""
        if [entry.name for entry in self.path.iterdir()] == [_IDENTITY]:
            self._create_layout()
            return
        (self.path / "attempts").mkdir(exist_ok=True)
        archive = Path(
            tempfile.mkdtemp("", time.strftime("%Y%m%d-%H%M%S-"), self.path / "attempts")
        )
        shutil.copymode(self.path, archive)
        for name, key in _STEP_KEYS.items():
            lines = self._lines(name)
            steps = [_step_of(line, key) if line.endswith("\n") else None for line in lines]
            kept = next((n for n, at in enumerate(steps) if at is not None and at >= step), None)
            if kept is None and lines and steps[-1] is None:  # the last line is incomplete
                kept = len(lines) - 1
            if kept is not None:
                _replace_text(archive / name, "".join(lines[kept:]))
                _replace_text(self.path / name, "".join(lines[:kept]))
        saved = [*self.path.glob("trajectories/*.jsonl"), *self.path.glob("evaluations/*/*.jsonl")]
        later = (file for file in saved if file.stem >= f"{step:06d}")
        # An offline wandb run cannot be added to, so the new one gets all rows again.
        for entry in [*later, *self.path.glob("wandb/offline-run-*"), *self.logs.glob("*")]:
            moved = archive / entry.relative_to(self.path)
            moved.parent.mkdir(parents=True, exist_ok=True)
            entry.rename(moved)
        with suppress(FileNotFoundError):
            shutil.copy(self.path / "config.yaml", archive)
        self._create_layout()

    def _lines(self, name: str) -> list[str]:
        with (
            suppress(FileNotFoundError),
            (self.path / name).open(encoding="utf-8-sig", errors="surrogateescape") as file,
        ):
            return file.readlines()
        return []

    def logged_rows(self) -> list[dict[str, Any]]:
        """Returns the rows of `metrics.jsonl`, without lines that cannot be parsed."""
        lines = self._lines("metrics.jsonl")
        return [json.loads(line) for line in lines if _step_of(line, STEP_KEY) is not None]

    def _append(self, name: str, lines: Iterable[str]) -> None:
        path = self.path / name
        size = path.stat().st_size if path.exists() else 0
        try:
            with path.open("a") as file:
                file.writelines(f"{line}\n" for line in lines)
        except OSError as error:
            with suppress(OSError):  # the run may go on, and half a line would spoil the next
                os.truncate(path, size)
            raise OSError(f"Cannot write {path}: {error.strerror}.") from None

    def log_metrics(self, metrics: Mapping[str, float | None]) -> None:
        self._append("metrics.jsonl", [json.dumps(metrics)])

    def log_event(self, event: Mapping[str, Any]) -> None:
        self._append("events.jsonl", [json.dumps(event)])

    def log_ending(self, error: BaseException | None = None) -> None:
        """Records how the run ended, for its report. A resume sets that aside with the logs."""
        words = "The run finished."
        if isinstance(error, KeyboardInterrupt | SystemExit):
            words = "The run was interrupted."
        elif error:
            words = f"The run failed. {type(error).__name__}: {masked(str(error), 2000)}"
        with suppress(OSError):  # a full disk may be why it ended
            _replace_text(self.path / ENDING, words.encode(errors="replace").decode())

    def log_trajectories(
        self, step: int, groups: Iterable[list[Trajectory]], evaluation: str | None = None
    ) -> None:
        folder = f"evaluations/{evaluation}" if evaluation else "trajectories"
        (self.path / folder).mkdir(parents=True, exist_ok=True)
        name = f"{folder}/{step:06d}.jsonl"
        episodes = []
        for group in filter(None, groups):  # one file may get several rollouts
            for episode in sequences_of(group):
                episode.group = self._groups[name]
            self._groups[name] += 1
            episodes += group
        written = self._grammars.pop(name, set())  # which a failed write must not leave behind
        self._append(name, (episode.to_json(written) for episode in episodes))
        self._grammars = {name: written}
