"""Finds the SGLang flags and variables that change what an engine samples, or by which rule."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import yaml

_THRESHOLDS = ("speculative-accept-threshold-single", "speculative-accept-threshold-acc")
_ONE_UNDER_REJECTION = (*_THRESHOLDS, "speculative-eagle-topk", "pp-size", "pipeline-parallel-size")
_SAMPLING_ALGORITHMS = ("EAGLE", "EAGLE3", "NEXTN")
_OFF_UNDER_REJECTION = (
    "enable-deterministic-inference",
    "enable-multi-layer-eagle",
    "enable-nvidia-megakernel",
    "enable-watermark",
    "rl-on-policy-target",
)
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


def _value_in(flags: Sequence[str], name: str, prefix: str) -> object:
    """Returns the word that follows a flag, or None if the flag is not given.

    As in SGLang, a flag may be abbreviated or in a `--config` file, and its last value counts.
    """
    options = list(_options(flags, prefix))
    if file := dict(options).get("config"):
        options = _options_in(file) + options
    return next((value for given, value in reversed(options) if name.startswith(given)), None)


def lossy_flag(flags: Sequence[str], prefix: str = "--") -> str | None:
    """Returns the problem and its fix, if `flags` change what speculation samples."""
    for threshold in _THRESHOLDS:
        value = _value_in(flags, threshold, prefix)
        if _number(value, 1) != 1:
            return f"{prefix}{threshold} {value} changes what is sampled. Remove it"
    return None


def settings_allow_rejection(value_of: Callable[[str], object]) -> bool:
    """Returns whether every SGLang, on every device, samples by rejection under some settings.

    `value_of` is given a flag's name without its leading dashes.
    """
    if str(value_of("speculative-algorithm") or "EAGLE").upper() not in _SAMPLING_ALGORITHMS:
        return False
    numbers, switches = map(value_of, _ONE_UNDER_REJECTION), map(value_of, _OFF_UNDER_REJECTION)
    return all(_number(n, 1) == 1 for n in numbers) and all(s in (None, False) for s in switches)


def flags_allow_rejection(flags: Sequence[str]) -> bool:
    return settings_allow_rejection(lambda name: _value_in(flags, name, "--"))


def lossy_variable(environment: Mapping[str, str]) -> str | None:
    """Returns the problem and its fix, if `environment` makes an engine fake its output."""
    names = [
        n for n in _FAKE_ROUTING if environment.get(n, "").lower() in ("true", "1", "yes", "y")
    ]
    if _number(environment.get(_FAKE_ACCEPTANCE), 0) > 0:
        names.append(_FAKE_ACCEPTANCE)
    return f"{names[0]} changes what is sampled. Unset it" if names else None
