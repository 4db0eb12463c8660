"""Reads settings from YAML files and `--set` overrides, and words what is wrong with them."""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rollout.data.prompt_files import split_slice
from sglang_bridge.secrets import masked
from specroll.config import yaml_text
from specroll.errors import ConfigError

_PATH_KEYS = re.compile(r"model|draft\.path|data\.prompts|sync\.converter|(task|eval\.prompts)\b.*")

MCP_PREFIX = "mcp+stdio:"
"""What a `tools` setting puts before the command of an MCP server."""


def _parse_yaml(text: bytes | str, origin: object, kind: Any, key: str = "") -> Any:
    try:
        return yaml_text.load(text, kind, key)
    except (RecursionError, ValueError) as error:
        raise ConfigError(f"{origin} is not valid YAML: {error}") from None


def _absolute_command(reference: str, folder: Path) -> str:
    try:
        words = shlex.split(reference.removeprefix(MCP_PREFIX))
    except ValueError:
        return reference  # starting the server reports a bad command
    for index, word in enumerate(words):
        if os.path.isfile(folder / word):
            words[index] = os.path.abspath(folder / word)
    return MCP_PREFIX + shlex.join(words)


def absolute_paths(value: Any, folder: Path) -> Any:
    """Makes paths absolute, relative to `folder`.

    A value that names no file, such as a hub model or a Python module, stays as it is.
    """
    if isinstance(value, list):
        return [absolute_paths(item, folder) for item in value]
    if isinstance(value, dict):
        return {name: absolute_paths(item, folder) for name, item in value.items()}
    if not isinstance(value, str) or not value:
        return value
    if value.startswith(MCP_PREFIX):
        return _absolute_command(value, folder)
    path = folder / os.path.expanduser(value)
    name = split_slice(str(path))[0]
    if os.path.exists(name) or os.path.isfile(name.rpartition(":")[0]):
        return os.path.abspath(path)
    return value


def _assign(raw: dict[str, Any], key: str, value: Any, folder: Path) -> None:
    *sections, leaf = key.split(".")
    for section in sections:
        raw = raw.setdefault(section, {})
        if not isinstance(raw, dict):
            raise ConfigError(f"Cannot set {key}, because {section} is not a section.")
    raw[leaf] = absolute_paths(value, folder) if _PATH_KEYS.fullmatch(key) else value


def read_yaml(path: Path, kind: Any = None, *, may_be_empty: bool = False) -> dict[Any, Any]:
    """Returns the mapping in a YAML file, typed for the model `kind`, or raises `ConfigError`."""
    try:
        with path.open("rb") as file:
            document = _parse_yaml(file.read(yaml_text.MAX_SIZE + 1), path, kind)
    except OSError as error:
        raise ConfigError(f"Cannot read the config {path}: {error.strerror}.") from None
    if document is None and may_be_empty:
        return {}
    if not isinstance(document, dict):
        raise ConfigError(f"{path} must hold `key: value` settings, such as `model: ...`.")
    return document


def read_with_bases(path: Path, kind: Any, derived: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Reads a config on top of its `base` files. `derived` holds the files that led to it."""
    if path.resolve() in derived:
        raise ConfigError(f"{path} is its own `base`. Remove that key from one of the files.")
    document = read_yaml(path, kind)
    base = document.pop("base", None)
    raw = read_with_bases(path.parent / str(base), kind, (*derived, path.resolve())) if base else {}
    for name, value in document.items():
        if isinstance(value, dict):
            for leaf, setting in value.items():
                _assign(raw, f"{name}.{leaf}", setting, path.parent)
        elif value is not None:
            _assign(raw, str(name), value, path.parent)
    return raw


def with_assignments(raw: dict[str, Any], kind: Any, overrides: Iterable[str]) -> dict[str, Any]:
    """Applies overrides of the form `a.b=value` to `raw`, and returns it."""
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise ConfigError(f"Write --set {masked(override)} as KEY=VALUE, such as steps=3.")
        key = key.strip()
        _assign(raw, key, _parse_yaml(text, f"The value of {key}", kind, key), Path())
    return raw


def describe_problem(problem: Any, section: Any) -> str:
    """Words one of pydantic's errors for the model `section`, with the key as it is written."""
    where = ".".join(map(str, problem["loc"]))
    if problem["type"] != "extra_forbidden":
        return f"{where}: {problem['msg'].removeprefix('Value error, ')}".removeprefix(": ")
    for name in problem["loc"][:-1]:
        section = section.model_fields[name].annotation
    return f"{where}: no such setting. Choose from {', '.join(section.model_fields)}"
