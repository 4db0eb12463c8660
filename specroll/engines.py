"""From a config to running engines."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sglang_bridge import versions
from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError
from sglang_bridge.fleet import launch_fleet
from sglang_bridge.local_ray import ray_instance
from sglang_bridge.protocol import ADMIN_KEY_VARIABLE
from sglang_bridge.spec import Device, EngineSpec, default_device
from specroll.blocking import wait_for
from specroll.config import Config
from specroll.console import note, progress
from specroll.errors import ConfigError
from specroll.run_folder import RunFolder
from weight_sync import WeightSync

# SGLang would take nearly all of a GPU that the trainer may share.
_SHARED_GPU_FLAGS = ("--mem-fraction-static", "0.4")


def engine_device(config: Config) -> Device:
    if config.engine.device == "cuda" and default_device() != "cuda":
        raise ConfigError("engine.device is cuda, but torch sees no GPU. Set it to auto or cpu.")
    return default_device() if config.engine.device == "auto" else config.engine.device


def admin_key(launching: bool) -> str | None:
    """The user's, or a new one for engines of our own that cannot do without."""
    if key := os.environ.get(ADMIN_KEY_VARIABLE):
        return key
    return secrets.token_hex() if launching and versions.installed().needs_admin_key else None


@contextmanager
def launch(config: Config, model: Path, run: RunFolder, key: str | None) -> Iterator[list[str]]:
    engine, device = config.engine, engine_device(config)
    spec = EngineSpec(
        model=model,
        draft=run.draft,
        device=device,
        draft_steps=engine.draft_steps,
        tensor_parallel=engine.tensor_parallel,
        seed=config.seed,
        admin_key=key,
        extra_flags=(_SHARED_GPU_FLAGS if device == "cuda" else ()) + config.engine_flags,
    )
    note(f"Starting Ray and SGLang. Their output goes to {run.logs}.")
    with ray_instance(run.logs / "ray"), ExitStack() as running:
        with progress("Starting engines"):
            urls = running.enter_context(launch_fleet(spec, engine.count, run.logs))
        yield urls


def weight_sync(config: Config, urls: Sequence[str], key: str | None) -> WeightSync:
    return WeightSync(
        urls,
        admin_key=key,
        transport=config.sync.transport,
        bucket_bytes=config.sync.bucket_mb * 2**20,
        deadline_s=config.sync.deadline_s,
    )


def common_draft_steps(urls: Sequence[str], key: str | None) -> int:
    steps = {url: wait_for(EngineClient(url, key).handshake()).draft_steps for url in urls}
    first = steps[urls[0]]
    if first is None or set(steps.values()) != {first}:
        raise EngineError(
            f"All engines need an EAGLE3 draft and the same step count, but they have {steps}. "
            "Start them with `specroll serve --draft DRAFT`."
        )
    return first
