"""Runs `specroll train`, and chooses the settings for `--resume`."""

from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path

from specroll.config.settings import Config, load_config
from specroll.console import note, silence_transformers
from specroll.errors import ConfigError
from specroll.storage.run_dir import check_resumable, check_unused
from specroll.task import Task, unlabelled

# A checkpoint's weights and its position in the prompts are valid only if these stay the same.
_FIXED = ("model", "seed", "data.prompts")


def resumed_config(
    out: Path | None, given: Path | None, default: Path, overrides: Iterable[str]
) -> Config:
    """Returns the config to resume with: `given` if there is one, or else the run's saved config.

    If `out` holds no run yet, `default` takes the place of the saved config.
    """
    if out is None:
        raise ConfigError("--resume needs --out, the folder of the run.")
    check_resumable(out)
    saved = out / "config.yaml"
    if not saved.exists():
        note(f"There is no run in {out} yet, so one is started from {given or 'the quickstart'}.")
        return load_config(given or default, overrides)
    config, before = load_config(given or saved, overrides), load_config(saved)
    for key in _FIXED:
        now, then = map(attrgetter(key), (config, before))
        if now != then:
            raise ConfigError(
                f"The run in {out} has {key}: {then}, so it cannot go on with {now}. If that is "
                f"the same file in a new place, change {saved}."
            )
    return config


def run_training(config: Config, out: Path | None, *, resume: bool, dry_run: bool) -> None:
    """Trains, or in a dry run checks the task and prints the config."""
    config.require_exact_sampling()
    task = Task.load(config)
    if out and not resume:
        check_unused(out)
    if dry_run:
        task.check(config)
        print(config.to_yaml(), end="")
        return
    if problem := unlabelled(task.prompts):
        note(f"Warning: {problem}")

    from specroll import grpo  # which takes seconds that a dry run need not wait

    silence_transformers()
    grpo.train(config, task, out, resume=resume)
