"""Runs `specroll serve`, which keeps one engine running."""

import os
import tempfile
import time
from argparse import ArgumentParser
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from draft.base import DraftKind, TrainedKind
from draft.drafting import Drafting
from draft.kinds import DEFAULT, MTP, trained_kind
from sglang_bridge.launch import spec as specs
from sglang_bridge.launch.process import EngineProcess
from sglang_bridge.launch.reaper import ProcessReaper
from sglang_bridge.lossy_flags import flags_allow_rejection, lossy_flag, lossy_variable
from specroll.config.settings import Config, DraftingSettings, config_for
from specroll.errors import ConfigError
from specroll.hub import DRAFT_FILES, local_folder
from specroll.model_support import require_kind

_SETTINGS = ("draft.lookup", *(f"engine.{name}" for name in DraftingSettings.model_fields))


def _algorithm_in(flags: tuple[str, ...]) -> str:
    parser = ArgumentParser(prog="SGLANG_FLAGS", add_help=False)
    parser.add_argument("--speculative-algorithm", default=DEFAULT.algorithms[0])
    return str(parser.parse_known_args(flags)[0].speculative_algorithm)


def _repaired_copy(kind: TrainedKind, draft: Path, model: Path, running: ExitStack) -> Path:
    """Writes a draft as SGLang needs it, into a folder that lasts as long as `running`."""
    require_kind(kind.name, model)
    folder = Path(tempfile.mkdtemp(prefix="specroll-draft-"))
    running.enter_context(closing(ProcessReaper(folders=[folder])))
    kind.draft.load(draft, model).save(folder)
    return folder


def _config(overrides: list[str]) -> Config:
    if others := [given for given in overrides if given.partition("=")[0] not in _SETTINGS]:
        name = others[0].partition("=")[0]
        raise ConfigError(f"`serve` has no setting {name}. It takes {', '.join(_SETTINGS)}.")
    return config_for("model", ["engine.adaptive_steps=false", *overrides])


def _drafting(kind: DraftKind | None, config: Config, flags: tuple[str, ...]) -> Drafting:
    """Returns how the engine drafts. The rule of an unknown kind is left to SGLang's flags."""
    if kind is DEFAULT:
        config.engine.require_sglang_support()
    may_sample = kind is not None and flags_allow_rejection(flags)
    return config.engine.drafting(
        kind or DEFAULT, lookup=config.draft.lookup, may_sample=may_sample
    )


def serve_engine(
    model: str, draft: str | None, port: int, overrides: list[str], flags: tuple[str, ...]
) -> None:
    """Starts an engine, prints its URL, and returns when interrupted."""
    if flag := specs.find_flag(flags, specs.LAUNCHER_FLAGS):
        raise ConfigError(f"{flag} is specroll's to set. Remove it from the SGLang flags.")
    if problem := lossy_flag(flags) or lossy_variable(os.environ):
        raise ConfigError(f"{problem}.")
    model_folder = local_folder(model)
    draft_folder = local_folder(draft, DRAFT_FILES) if draft else None
    algorithm = _algorithm_in(flags)
    trained = trained_kind(algorithm)
    kind = MTP if algorithm.upper() in MTP.algorithms and not draft else trained
    config = _config(overrides)
    drafting = _drafting(kind, config, flags)
    # An interrupt is the normal way to stop a server, so it is not a failure.
    with suppress(KeyboardInterrupt), ExitStack() as running:
        if draft_folder and trained:
            draft_folder = _repaired_copy(trained, draft_folder, model_folder, running)
        spec = specs.EngineSpec(
            model=model_folder,
            draft=draft_folder,
            kind=kind or DEFAULT,
            drafting=drafting,
            reproducible=config.engine.reproducible,
            device=specs.default_device(),
            tensor_parallel=specs.tensor_parallel_in(flags),
            extra_flags=flags,
        )
        engine = running.enter_context(closing(EngineProcess(spec, None, port)))
        print("ready", engine.wait_until_ready(), flush=True)
        while True:
            time.sleep(0.5)
            engine.check_alive()
