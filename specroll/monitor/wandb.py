"""Logs metrics, tables and alarms to wandb, on slime's step axis."""

import logging
import math
import netrc
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import wandb

from rollout.metrics import STEP_KEY
from specroll.config.settings import WandbSettings
from specroll.console import note
from specroll.monitor.alarms import ADVICE, Alarm

_FINISH_DEADLINE_S = 120.0
_FORMER_HOSTS = {"api.forge.coreweave.com": "api.wandb.ai"}
"""wandb also reads a key that was stored under its server's earlier name."""
_VERSION_KEY = "sync/target_version"

Table = Sequence[Mapping[str, Any]]

logger = logging.getLogger(__name__)


def _is_logged_in(settings: Any) -> bool:
    """Returns whether wandb would find credentials for the server that its `settings` name."""
    if settings.api_key or settings.identity_token_file:
        return True
    host = urlparse(settings.base_url).netloc
    try:
        file = os.environ.get("NETRC")
        stored = netrc.netrc(file and os.path.expanduser(file))
    except (OSError, netrc.NetrcParseError):
        return False
    return bool({host, _FORMER_HOSTS.get(host)} & stored.hosts.keys())


def default_mode() -> str:
    """Returns the mode of `WANDB_MODE` or `wandb offline`, or else "online" if logged in.

    A run must never wait at a login prompt.
    """
    if mode := os.environ.get("WANDB_MODE"):
        return mode
    settings = wandb.setup().settings
    return "offline" if settings.mode == "online" and not _is_logged_in(settings) else settings.mode


class WandbLogger:
    """Logs to the caller's wandb run, or else to one that it starts in `folder`.

    A failure in wandb gives one warning, and is never raised.
    """

    def __init__(
        self,
        settings: WandbSettings,
        folder: Path | None,
        config: dict[str, Any],
        run_id: str | None = None,
    ) -> None:
        self._run_id = os.environ.get("WANDB_RUN_ID", run_id)
        self._last_known_step = -1.0
        self._settings = settings
        self._owns_run = wandb.run is None
        self._run: Any = wandb.run
        self._defined: set[str] = set()
        self._logged = 0
        self._has_failed = False
        if folder and self._owns_run:
            # Its service starts before the mode is known, and an offline run must send nothing.
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            mode: str = settings.mode
            if mode == "auto":
                mode = "offline"
                with self._ignoring_errors("cannot read its settings"):
                    mode = default_mode()
            for attempt in dict.fromkeys([mode, "offline"]):
                with self._ignoring_errors(f"did not start {attempt}"):
                    self._run = self._run or self._start(attempt, folder, config)
            with self._ignoring_errors("cannot describe its run"):
                self._say_where(folder)

    def _say_where(self, folder: Path) -> None:
        if self._run is None or self._run.disabled:
            return
        if self._run.offline:
            note(
                f"wandb is offline, and logs to {folder / 'wandb'}. Upload that with `wandb sync`. "
                "For live charts, run `wandb login`, and set wandb.mode to online."
            )
        else:
            note(f"wandb logs to {self._run.url}")

    def _start(self, mode: Any, folder: Path, config: dict[str, Any]) -> Any:
        options: dict[str, Any] = {"silent": True, "console": "off"}
        if "finish_timeout" in wandb.Settings.model_fields:  # older versions wait out an outage
            options["finish_timeout"] = _FINISH_DEADLINE_S
        return wandb.init(
            project=self._settings.project,
            name=self._settings.name or folder.name,
            id=self._run_id,
            resume="allow" if self._run_id and mode == "online" else None,
            mode=mode,
            dir=folder,
            config=config,
            settings=wandb.Settings(**options),
        )

    @contextmanager
    def _ignoring_errors(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # its service process and network calls raise many types
            if not self._has_failed:
                logger.warning("wandb %s (%s). The run goes on.", what, error)
            self._has_failed = True

    def catch_up(self, rows: Sequence[Mapping[str, float | None]]) -> None:
        """Logs the rows of a resumed run that wandb lacks, so that it has each step once."""
        if self._run is None:
            return
        with self._ignoring_errors("cannot resume"):
            if self._run.resumed:
                # Only iterations log a version. A final evaluation has the next one's step.
                self._last_known_step = float(self._run.summary.get(_VERSION_KEY, 0)) - 1
        if self._last_known_step >= len(rows):
            logger.warning(
                "wandb cannot take rows back, so steps %d to %d there stay those of the last "
                "attempt. metrics.jsonl gets the new ones.",
                len(rows),
                self._last_known_step,
            )
        if self._owns_run:
            for row in rows:
                self.log({key: math.nan if v is None else v for key, v in row.items()}, {})
        self._logged = 0

    def log(
        self, metrics: Mapping[str, float], tables: Mapping[str, Table], *, axes_only: bool = False
    ) -> None:
        """Logs a row of metrics, and the tables at the interval `tables_every`.

        With `axes_only`, the metrics get their step axis, but their values are left to the caller.
        """
        if self._run is None or metrics[STEP_KEY] <= self._last_known_step:
            return
        with self._ignoring_errors("cannot log"):
            # Define each key, since a wildcard would also change the axis of the caller's metrics.
            for key in sorted(metrics.keys() - self._defined):
                self._run.define_metric(key, step_metric=None if key == STEP_KEY else STEP_KEY)
                self._defined.add(key)
            if not axes_only:
                self._run.log(dict(metrics))
            every, self._logged = self._settings.tables_every, self._logged + 1
            if tables and every and (self._logged - 1) % every == 0:  # each table is an artifact
                shown = {
                    name: wandb.Table(list(rows[0]), [list(row.values()) for row in rows])
                    for name, rows in tables.items()
                    if rows
                }
                self._run.log({STEP_KEY: metrics[STEP_KEY], **shown})

    def alert(self, alarm: Alarm) -> None:
        if self._run is not None:
            with self._ignoring_errors("cannot alert"):
                level = "WARN" if alarm.repaired or alarm.name in ADVICE else "ERROR"
                # wandb drops an alert whose title it has sent in the last minute.
                title = f"{alarm.name}: {alarm.engine}"[:63]
                self._run.alert(title, str(alarm)[:4000], level, wait_duration=1)

    def close(self, failed: bool) -> None:
        """Finishes the wandb run, if this logger started it."""
        if self._owns_run and self._run is not None:
            with self._ignoring_errors("did not finish"):
                self._run.finish(exit_code=int(failed))
            if wandb.run is self._run:  # its service has died, and the next run needs a new one
                wandb.run = None
                with self._ignoring_errors("did not shut down"):
                    wandb.teardown()
