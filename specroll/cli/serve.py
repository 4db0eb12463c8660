"""Runs `specroll serve`, which keeps one engine running."""

import os
import tempfile
import time
from argparse import ArgumentParser
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from draft import Draft
from sglang_bridge.launch import spec as specs
from sglang_bridge.launch.process import EngineProcess
from sglang_bridge.launch.reaper import ProcessReaper
from sglang_bridge.lossy_flags import lossy_flag, lossy_variable
from specroll.errors import ConfigError
from specroll.hub import DRAFT_FILES, local_folder
from specroll.model_support import require_kind


def _is_eagle3(flags: tuple[str, ...]) -> bool:
    parser = ArgumentParser(prog="SGLANG_FLAGS", add_help=False)
    parser.add_argument("--speculative-algorithm", default="EAGLE3")
    return str(parser.parse_known_args(flags)[0].speculative_algorithm).upper() == "EAGLE3"


def _repaired_copy(draft: Path, model: Path, running: ExitStack) -> Path:
    """Writes an EAGLE3 draft as SGLang needs it, into a folder that lasts as long as `running`."""
    require_kind("eagle3", model)
    folder = Path(tempfile.mkdtemp(prefix="specroll-draft-"))
    running.enter_context(closing(ProcessReaper(folders=[folder])))
    Draft.load(draft, model).save(folder)
    return folder


def serve_engine(model: str, draft: str | None, port: int, flags: tuple[str, ...]) -> None:
    """Starts an engine, prints its URL, and returns when interrupted."""
    if flag := specs.find_flag(flags, specs.LAUNCHER_FLAGS):
        raise ConfigError(f"{flag} is specroll's to set. Remove it from the SGLang flags.")
    if problem := lossy_flag(flags) or lossy_variable(os.environ):
        raise ConfigError(f"{problem}.")
    model_folder = local_folder(model)
    draft_folder = local_folder(draft, DRAFT_FILES) if draft else None
    # An interrupt is the normal way to stop a server, so it is not a failure.
    with suppress(KeyboardInterrupt), ExitStack() as running:
        if draft_folder and _is_eagle3(flags):
            draft_folder = _repaired_copy(draft_folder, model_folder, running)
        spec = specs.EngineSpec(
            model=model_folder,
            draft=draft_folder,
            device=specs.default_device(),
            tensor_parallel=specs.tensor_parallel_in(flags),
            extra_flags=flags,
        )
        engine = running.enter_context(closing(EngineProcess(spec, None, port)))
        print("ready", engine.wait_until_ready(), flush=True)
        while True:
            time.sleep(0.5)
            engine.check_alive()
