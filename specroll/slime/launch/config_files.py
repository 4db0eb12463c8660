"""Merges specroll's config with the one that the command names, and writes the result."""

import base64
import os
from pathlib import Path
from typing import Any

import xxhash
import yaml

from sglang_bridge.secrets import HIDDEN
from specroll.config import yaml_text
from specroll.config.files import absolute_paths, read_yaml
from specroll.errors import ConfigError
from specroll.slime.hiding import hidden_tool
from specroll.slime.launch.command import SlimeCommand
from specroll.slime.settings import KEY, ROLLOUT, SlimeSettings, parse_settings
from specroll_core.atomic import atomic_file

CUSTOM_CONFIG = "custom_config_path"
INLINE = "base64:"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "specroll")


def fingerprint(text: str) -> str:
    return xxhash.xxh32_hexdigest(os.fsencode(text))


def inline_content(value: str) -> bytes | None:
    """Returns the content of a file that miles is given in a flag. Raises `ValueError`."""
    if not value.startswith(INLINE):
        return None
    return base64.b64decode(value.removeprefix(INLINE), validate=True) or b"{}"


def _name_of(source: Path | str) -> str:
    return f"the {INLINE} config" if str(source).startswith(INLINE) else str(source)


def read_as_slime_does(source: Path | str) -> dict[str, Any]:
    """Reads a YAML mapping with PyYAML's own rules, so that its values keep their types."""
    name = _name_of(source)
    try:
        content = yaml_text.load(inline_content(str(source)) or Path(source).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ConfigError(f"Cannot read {name}, which the command names: {reason}") from None
    if content and not isinstance(content, dict):
        raise ConfigError(f"{name}, which the command names, must hold `key: value` settings.")
    if not all(isinstance(key, str) for key in content or ()):
        raise ConfigError(f"A key in {name} is not text. Quote a key such as `on` or `1`.")
    return content or {}


def _located(value: Any, config: Path) -> Any:
    """Makes paths absolute: relative to the config, or else to the working directory."""
    return absolute_paths(absolute_paths(value, config.parent.resolve()), Path())


def read_settings(config: Path) -> dict[str, Any]:
    """Returns the validated `specroll` key of a config, with paths that work from any folder."""
    document = read_yaml(config, {KEY: SlimeSettings}, may_be_empty=True)
    if document and KEY not in document:
        raise ConfigError(f"{config} has no key `{KEY}`. Put specroll's settings under it.")
    raw = parse_settings(document.get(KEY)).model_dump(mode="json", exclude_unset=True)
    for key in raw.keys() & {"model", "tools", "converter", "environment", "agent"}:
        raw[key] = _located(raw[key], config)
    if "path" in raw.get("draft", {}):
        raw["draft"]["path"] = _located(raw["draft"]["path"], config)
    if raw.get("out"):
        raw["out"] = str(Path(raw["out"]).expanduser().resolve())
    return raw


def _has_secret_tools(settings: Any) -> bool:
    return any(HIDDEN in hidden_tool(tool) for tool in parse_settings(settings).tools)


def merge_configs(command: SlimeCommand, config: Path) -> bool:
    """Fills `command.config` from specroll's `config` and from the command's own custom config.

    Returns whether the result may go inline, where every user of the host can read it.
    """
    settings, ours = read_settings(config), read_as_slime_does(config)
    own_file = command.get(CUSTOM_CONFIG)
    theirs = read_as_slime_does(str(own_file)) if own_file else {}
    if clashing := [key for key in ours if theirs.get(key, ours[key]) != ours[key]]:
        raise ConfigError(
            f"{config} and {_name_of(own_file)} both set `{clashing[0]}`, differently. Remove it "
            "from one."
        )
    command.remove(CUSTOM_CONFIG)
    command.config = theirs | ours | {KEY: settings or theirs.get(KEY) or {}}
    adds_secrets = ours.keys() - {KEY, *theirs} or _has_secret_tools(settings)
    return str(own_file).startswith(INLINE) and not adds_secrets


def _text_of(command: SlimeCommand) -> str:
    return yaml.safe_dump(command.config, sort_keys=False)  # in ASCII, whatever slime's locale


def inline_config(command: SlimeCommand) -> None:
    """Puts the merged config into the flag itself, as miles allows."""
    command.set(CUSTOM_CONFIG, INLINE + base64.b64encode(_text_of(command).encode()).decode())


def write_config(command: SlimeCommand, folder: Path) -> Path:
    """Writes the merged config under a name that its content decides, and names it in a flag."""
    text = _text_of(command)
    file = folder / f"slime-config-{fingerprint(text)}" / "config.yaml"
    file.parent.mkdir(parents=True, exist_ok=True)
    others = command.config.keys() - {KEY, ROLLOUT, "eval_function_path"}  # which may hold anything
    is_private = others or _has_secret_tools(command.config.get(KEY))
    if is_private:
        file.parent.chmod(0o700)
    if not file.exists():
        with atomic_file(file) as partial:
            partial.write_text(text)
    if is_private:
        file.chmod(0o600)
    command.set(CUSTOM_CONFIG, file)
    return file
