"""Finds the SGLang flags and variables under which an engine does not sample from its model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import yaml

_THRESHOLDS = ("speculative-accept-threshold-single", "speculative-accept-threshold-acc")
_FAKE_ACCEPTANCE = "SGLANG_SIMULATE_ACC_LEN"
_FAKE_ROUTING = ("SGLANG_SIMULATE_UNIFORM_EXPERTS", "SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS")


def _number(value: object, default: float) -> float:
    try:
        return float(str(value))
    except ValueError:  # SGLang refuses such a flag, and ignores such a variable
        return default


def _options(flags: Sequence[str], prefix: str) -> Iterator[tuple[str, object]]:
    """Yields each flag's name, without `prefix`, and the value that follows it."""
    for word, following in zip(flags, [*flags[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if name.startswith(prefix) and name != prefix:
            yield name.removeprefix(prefix), value if equals else following


def _options_in(file: object) -> list[tuple[str, object]]:
    with suppress(OSError, ValueError, AttributeError, yaml.YAMLError):  # which SGLang reports
        document = yaml.safe_load(Path(str(file)).read_bytes())
        return [(str(name).replace("_", "-"), value) for name, value in document.items()]
    return []


def lossy_flag(flags: Sequence[str], prefix: str = "--") -> str | None:
    """Returns the problem and its fix, if `flags` change what speculation samples.

    As in SGLang, a flag may be abbreviated or in a `--config` file, and its last value counts.
    """
    options = list(_options(flags, prefix))
    if file := dict(options).get("config"):
        options = _options_in(file) + options
    for threshold in _THRESHOLDS:
        values = [value for name, value in options if threshold.startswith(name)]
        if values and _number(values[-1], 1) != 1:
            return f"{prefix}{threshold} {values[-1]} changes what is sampled. Remove it"
    return None


def lossy_variable(environment: Mapping[str, str]) -> str | None:
    """Returns the problem and its fix, if `environment` makes an engine fake its output."""
    names = [
        n for n in _FAKE_ROUTING if environment.get(n, "").lower() in ("true", "1", "yes", "y")
    ]
    if _number(environment.get(_FAKE_ACCEPTANCE), 0) > 0:
        names.append(_FAKE_ACCEPTANCE)
    return f"{names[0]} changes what is sampled. Unset it" if names else None
