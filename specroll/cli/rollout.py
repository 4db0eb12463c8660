"""Runs `specroll rollout`, which samples episodes without training."""

import json
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import IO

from rollout import Prompt, RolloutManager, Status, Trajectory
from rollout.errors import RewardError
from rollout.tools import make_tools
from sglang_bridge.client import distinct_urls, resolve_admin_key
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.exactness import require_reproducible_engines
from sglang_bridge.launch.ray_instance import ray_instance
from specroll.asyncio_utils import run_sync
from specroll.config.settings import Config
from specroll.console import note, progress
from specroll.errors import ConfigError
from specroll.hub import TOKENIZER_FILES, local_folder
from specroll.task import check_rollouts, load_tools, reward_in, tools_named
from specroll.user_code import optional_function
from specroll_core.atomic import lock


def _claim(path: Path) -> IO[str]:
    """Opens a new or empty file, which no other command can have until it is closed."""
    with ExitStack() as refused:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = refused.enter_context(path.open("a", encoding="utf-8"))
            if path.is_file():  # a device or a pipe may have many writers
                lock(file)
        except BlockingIOError:
            raise ConfigError(f"Another command is writing {path}. Choose a new file.") from None
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
        if path.is_file() and path.stat().st_size:
            raise ConfigError(f"{path} exists, and is never overwritten. Choose a new file.")
        refused.pop_all()
    return file


class _Output:
    """A JSONL file that gets groups in the order of their prompts, each as early as possible."""

    def __init__(self, path: Path) -> None:
        self._file = _claim(path)
        self._path = path
        self._waiting: dict[int, list[Trajectory]] = {}
        self._next = 0
        self._grammars: set[str] = set()
        self.statuses: Counter[Status] = Counter()
        self.first_error: Exception | None = None
        self._valid: Counter[bool] = Counter()
        self._counts = AcceptCounts()
        self._is_worth_keeping = False

    def _write(self, group: list[Trajectory]) -> None:
        for episode in group:
            self._file.write(f"{episode.to_json(self._grammars)}\n")
            self.statuses[episode.status] += 1
            self.first_error = self.first_error or episode.error
            # An episode that lacks only its reward can be scored later.
            self._is_worth_keeping |= isinstance(episode.error, RewardError | None)
            self._valid.update(call.valid for call in episode.tool_calls)
            self._counts = AcceptCounts.total(
                [self._counts, *(s.counts for s in episode.sequences)]
            )
        self._file.flush()

    def add(self, index: int, group: list[Trajectory]) -> None:
        self._waiting[index] = group
        while self._next in self._waiting:
            self._write(self._waiting.pop(self._next))
            self._next += 1

    def close(self) -> None:
        with self._file:
            for index in sorted(self._waiting):  # keep finished groups after an interrupt
                self._write(self._waiting[index])
            if self._path.is_file() and not self._is_worth_keeping:
                self._path.unlink()  # it has no usable episode, and would block the next attempt

    def summary(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in self.statuses.items())
        text = f"Wrote {self.statuses.total()} episodes to {self._path}: {counts}."
        if self._valid:
            text += f" Valid calls: {self._valid[True]} of {self._valid.total()}."
        if self._counts.accept_length:
            text += f" Accept length: {self._counts.accept_length:.2f}."
        return text


def _as_json(prompt: Prompt) -> str:
    fields = asdict(prompt)
    return json.dumps({"prompt": fields.pop("content"), **fields}, default=str)


def roll_out(
    config: Config,
    urls: Sequence[str],
    prompt_file: str,
    tool_file: Path | None,
    out: Path | None,
    dry_run: bool,
) -> bool:
    """Runs the episodes, writes them to `out`, and returns whether none failed."""
    tools = tools_named(config.task.tools)
    if tool_file:
        tools += load_tools(tool_file)
    make_tools(tools)
    reward = optional_function(config.task.reward)
    prompts = config.data.read(prompt_file, labels_optional=reward is None)
    if tool_file and not reward:
        reward = reward_in(tool_file)
    if dry_run:
        check_rollouts(config, prompts, tools, is_scored=reward is not None)
        print("\n".join(map(_as_json, prompts)))
        return True
    if not urls or out is None:
        raise ConfigError("Give the URL of an engine or a router, and --out. Or add --dry-run.")
    if config.engine.reproducible:
        run_sync(
            require_reproducible_engines(distinct_urls(urls, ConfigError), resolve_admin_key())
        )
    model = local_folder(config.model_name, TOKENIZER_FILES)
    manager = RolloutManager(
        model,
        config.rollout,
        reward=reward,
        tools=tools,
        environment=optional_function(config.task.environment),
        group_reward=optional_function(config.task.group_reward),
        agent=optional_function(config.task.agent),
        check_engines=config.monitor.on_alarm != "warn",
    )
    with ExitStack() as resources:
        output = resources.enter_context(closing(_Output(out)))
        if config.rollout.workers:
            logs = resources.enter_context(tempfile.TemporaryDirectory())
            resources.enter_context(ray_instance(Path(logs, "ray"), config.engine.ray_address))
        resources.callback(manager.close)
        advance = resources.enter_context(progress("Rolling out", len(prompts)))

        def keep(index: int, group: list[Trajectory]) -> None:
            output.add(index, group)
            advance()

        run_sync(manager.stream(urls, prompts, keep, seed=config.seed))
    if output.first_error and output.statuses.total() == output.statuses[Status.FAILED]:
        raise output.first_error
    print(output.summary())
    if output.first_error:
        note(f"The first episode that failed: {output.first_error}")
    return output.first_error is None
