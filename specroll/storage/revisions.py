"""Pins a run's hub models to commits, so that a resume gets the weights that the run began with."""

from pathlib import Path

from specroll.config.files import read_yaml
from specroll.config.settings import Config
from specroll.errors import ConfigError
from specroll.hub import pinned
from specroll_core.model_names import is_commit, split_revision


def _pinned(name: str, recorded: object) -> str:
    """Returns `name` at a commit: the given one, the one that the run recorded, or the latest."""
    repo, revision = split_revision(name)
    recorded_repo, commit = split_revision(str(recorded))
    if repo == recorded_repo and is_commit(commit) and not is_commit(revision):
        return str(recorded)
    return pinned(name)


def resolve_revisions(config: Config, resumed: str | Path | None) -> tuple[str, str | None]:
    """Returns the model and the draft of `config`, each hub name as `name@commit`.

    `resumed` is the folder of the run that is being resumed, if there is one.
    """
    file = Path(resumed or "", "config.yaml")
    saved = read_yaml(file) if resumed and file.is_file() else {}
    model = _pinned(config.model_name, saved.get("model"))
    repo, commit = split_revision(str(saved.get("model")))
    if repo == config.model and is_commit(commit) and model != saved["model"]:
        raise ConfigError(
            f"The run in {resumed} began with {saved['model']}, so it cannot go on with {model}. "
            "Remove the revision from `model`, or start a new run."
        )
    draft = config.draft.path
    return model, draft and _pinned(draft, (saved.get("draft") or {}).get("path"))
