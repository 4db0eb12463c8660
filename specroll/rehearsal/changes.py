"""Lists what a rehearsal changes, by comparing the command before and after each edit."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from specroll.slime.launch.command import SlimeCommand
from specroll.slime.settings import KEY, flag


def _settings(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, Mapping):
            yield from _settings(value, f"{prefix}.{key}")
        elif value is not None:
            yield f"{prefix}.{key}", value


def _values(command: SlimeCommand) -> dict[str, Any]:
    flags = {flag(name): command.get(name) for name in command.names() if name != KEY}
    return flags | dict(_settings(command.config[KEY], KEY))


def _spelt(name: str, value: Any) -> str:
    if value is True:
        return name
    values = value if isinstance(value, list) else [value]
    return shlex.join([name, *map(str, values)])


class Changes:
    """Lines for the user. They hold only new values, since the old ones may be secret."""

    def __init__(self, command: SlimeCommand) -> None:
        self._command = command
        self.lines: list[str] = []

    @contextmanager
    def because(self, reason: str) -> Iterator[None]:
        """Lists the flags and settings that the block changes under `reason`, if there are any."""
        before = _values(self._command)
        yield
        after = _values(self._command)
        edits = {
            "Set": [_spelt(n, v) for n, v in after.items() if n not in before or before[n] != v],
            "Removed": [name for name in before if name not in after],
        }
        if lines := [f"  {verb}: {', '.join(names)}" for verb, names in edits.items() if names]:
            self.lines += [reason, *lines]
