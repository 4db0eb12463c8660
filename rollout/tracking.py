"""Logs metrics to wandb, on slime's step axis."""

import logging
import netrc
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlparse

import wandb
from pydantic import BaseModel

STEP_KEY = "rollout/step"

logger = logging.getLogger(__name__)


class WandbSettings(BaseModel, extra="forbid", frozen=True):
    project: str = "specroll"
    name: str | None = None
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"


def default_mode() -> str:
    """Online only for a user who is logged in, so that a run never waits at a login prompt."""
    if mode := os.environ.get("WANDB_MODE"):
        return mode
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        stored = host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        stored = False
    return "online" if stored or os.environ.get("WANDB_API_KEY") else "offline"


class Tracker:
    """Joins the caller's wandb run, or else starts one in `folder`."""

    def __init__(self, settings: WandbSettings, folder: Path, config: dict[str, Any]) -> None:
        self._owns_run = wandb.run is None
        self._run = wandb.run or self._start(settings, folder, config)
        self._defined: set[str] = set()

    @staticmethod
    def _start(settings: WandbSettings, folder: Path, config: dict[str, Any]) -> Any:
        def init(mode: Any) -> Any:
            if mode != "online":
                os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            return wandb.init(
                project=settings.project,
                name=settings.name or folder.name,
                mode=mode,
                dir=folder,
                config=config,
                settings=wandb.Settings(silent=True, console="off"),
            )

        try:
            return init(default_mode() if settings.mode == "auto" else settings.mode)
        except wandb.Error as error:
            logger.warning("wandb did not start (%s), so this run is logged offline.", error)
            return init("offline")

    def log(self, metrics: Mapping[str, float]) -> None:
        # Key by key: a wildcard would also move the metrics of a run that we have joined.
        for key in sorted(metrics.keys() - self._defined):
            self._run.define_metric(key, step_metric=None if key == STEP_KEY else STEP_KEY)
            self._defined.add(key)
        self._run.log(dict(metrics))

    def close(self, failed: bool) -> None:
        if self._owns_run:
            self._run.finish(exit_code=int(failed))
