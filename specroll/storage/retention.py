"""Decides which of a run's checkpoints are kept."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from specroll.storage.checkpoints import complete_checkpoints, remove


@dataclass
class Retention:
    """Keeps the newest `keep` checkpoints, and the newest whose policy is known to be sound.

    Whether a step has ruined the policy shows only in the next, after its checkpoint is written.
    """

    folder: Path
    keep: int
    sound_step: int

    def _sound(self) -> Path | None:
        found = reversed(complete_checkpoints(self.folder))
        return next((path for path in found if int(path.name) <= self.sound_step), None)

    def prune(self, sound_step: int = -1) -> None:
        self.sound_step = max(self.sound_step, sound_step)
        for old in set(complete_checkpoints(self.folder)[: -self.keep]) - {self._sound()}:
            remove(old)

    def set_aside_unsound(self) -> str:
        """Renames the later checkpoints, and returns a sentence on where a resume would begin."""
        for path in complete_checkpoints(self.folder):
            if int(path.name) > self.sound_step:
                path.rename(tempfile.mkdtemp(prefix=f"diverged-{path.name}-", dir=self.folder))
        if sound := self._sound():
            return f"The last sound checkpoint is {sound}, and a resume begins there."
        return "No checkpoint is from before the policy diverged, so a resume begins anew."
