"""Decides what a session saves, and which of its checkpoints it keeps."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from rollout.metrics import measured_only
from specroll.config.settings import Config
from specroll.console import note
from specroll.monitor.monitor import Monitor
from specroll.session.rpc import Ranks
from specroll.session.worker import TrainerWorker
from specroll.storage import checkpoints
from specroll.storage.checkpoints import Manifest
from specroll.storage.retention import Retention
from specroll.storage.run_dir import RunFolder
from specroll_core.atomic import atomic_folder


class Saver:
    """Writes a run's checkpoints, and rotates them by what the monitor knows of the policy.

    `step` is the one at which the run starts or resumes.
    """

    def __init__(
        self,
        config: Config,
        run: RunFolder,
        ranks: Ranks,
        trainer: TrainerWorker,
        monitor: Monitor,
        step: int,
    ) -> None:
        self._run, self._ranks, self._trainer, self._monitor = run, ranks, trainer, monitor
        self._retention = Retention(
            run.checkpoints, config.checkpoint.keep, step - 1, config.rollout.max_staleness
        )
        self._saved_step = step
        self.saves_at_stop = True
        for row in run.logged_rows():
            self._replay(measured_only(row))

    def _replay(self, row: Mapping[str, float]) -> None:
        """Takes a row that the monitor has not judged."""
        self._monitor.rewards.observe(row)
        self._retention.observe(row, self._monitor.rewards.low_since)

    def end_step(self, step: int, row: Mapping[str, float], *, was_sound: bool) -> None:
        """Takes an iteration's row. `was_sound` is the verdict on the policy that it began with."""
        self._retention.observe(row, self._monitor.rewards.low_since)
        if was_sound:
            self._retention.prune(sound_step=step)

    def save_draft(self, folder: Path) -> None:
        if self._trainer.learner:
            self._ranks.collective_rpc(self._trainer.learner.save, folder)

    @contextmanager
    def checkpointing(self, step: int) -> Iterator[Path]:
        """Yields a new checkpoint's folder with the draft in it, and completes it afterwards."""
        learner = self._trainer.learner
        manifest = Manifest(
            step=step,
            has_draft=bool(learner and not learner.is_placeholder),
            draft_data_step=learner.data_step if learner else None,
            probe=self._monitor.fleet.frozen_probe,
        )
        with checkpoints.writing(self._run.checkpoints, manifest) as folder:
            self.save_draft(folder / "draft")
            yield folder
        self._saved_step = step
        self._retention.prune()

    def save_at_stop(self, step: int) -> None:
        """Saves the trained weights and the draft, since the script may not get to its `save`.

        They go beside the checkpoints, because only the script can write what it resumes from.
        """
        if step == self._saved_step or not self.saves_at_stop:
            return
        folder = self._run.path / "stopped" / f"{step:06d}"
        try:
            with atomic_folder(folder) as partial:
                for problem in self._ranks.gather_rpc(self._trainer.save_weights, partial):
                    if problem:
                        raise OSError(problem)
            self.save_draft(self._run.draft)
        except OSError as error:  # it must not hide the alarm
            note(f"Warning: saving the run before it stops has failed: {error}.")
            return
        self._saved_step = step
        note(f"The policy's trained weights are saved in {folder}.")

    def close(self, step: int, last_row: Mapping[str, float]) -> None:
        """Rotates the checkpoints for the last time. `last_row` has any final evaluation."""
        if self._monitor.policy.has_diverged:
            note(self._retention.set_aside_unsound())
            return
        self._replay(last_row)
        if self._monitor.policy_is_sound:
            self._retention.prune(sound_step=step)
        if self._monitor.rewards.alarms or self._retention.held_out:
            for sentence in self._retention.advice():
                note(sentence)
