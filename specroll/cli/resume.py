"""Chooses the settings for `specroll train --resume`."""

from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path

from specroll.config.settings import Config, load_config
from specroll.console import note
from specroll.errors import ConfigError
from specroll.storage.run_dir import check_resumable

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
    if not (saved := out / "config.yaml").exists():
        note(f"There is no run in {out} yet, so one is started from {given or 'the quickstart'}.")
        return load_config(given or default, overrides)
    config, before = load_config(given or saved, overrides), load_config(saved)
    for key in _FIXED:
        if (now := attrgetter(key)(config)) != (then := attrgetter(key)(before)):
            raise ConfigError(
                f"The run in {out} has {key}: {then}, so it cannot go on with {now}. If that is "
                f"the same file in a new place, change {saved}."
            )
    return config
