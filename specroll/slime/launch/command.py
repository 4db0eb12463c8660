"""Reads and edits a slime command line, without importing slime."""

import json
from argparse import Namespace
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from specroll.errors import ConfigError
from specroll.slime.hiding import hidden_command, is_flag
from specroll.slime.settings import flag

EXAMPLE = "specroll slime-run CONFIG -- python3 train.py FLAGS..."
_ALIASES = {
    "sglang_data_parallel_size": "sglang_dp_size",
    "sglang_pipeline_parallel_size": "sglang_pp_size",
}
# slime lets SGLang's flags be abbreviated. These are the ones that specroll reads.
_SGLANG_NAMES = (
    *_ALIASES,
    *_ALIASES.values(),
    "sglang_attention_backend",
    "sglang_context_length",
    "sglang_dtype",
    "sglang_max_running_requests",
    "sglang_quantization",
    "sglang_reasoning_parser",
    "sglang_speculative_accept_threshold_acc",
    "sglang_speculative_accept_threshold_single",
    "sglang_speculative_algorithm",
    "sglang_speculative_draft_model_path",
    "sglang_speculative_eagle_topk",
    "sglang_speculative_num_draft_tokens",
    "sglang_speculative_num_steps",
    "sglang_speculative_use_rejection_sampling",
)
# Their values are text even where they look like numbers, as a folder named 2025 does.
_TEXT_ENDINGS = ("_path", "_dir", "_config", "_key", "checkpoint", "save", "load", "_data")
_PATH_NAMES = (
    "custom_config_path",
    "hf_checkpoint",
    "load",
    "prompt_data",
    "save",
    "sglang_config",
    "sglang_speculative_draft_model_path",
)


def _name_of(word: str) -> str:
    name = word.partition("=")[0].removeprefix("--").replace("-", "_")
    completions = [known for known in _SGLANG_NAMES if known.startswith(name)]
    if name.startswith("sglang_") and len(completions) == 1:
        name = completions[0]
    return _ALIASES.get(name, name)


def _typed(word: str) -> int | float | str:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(word)
    return word


@dataclass(frozen=True)
class _Flag:
    """One flag with its values, in the words that the user typed."""

    words: list[str]

    @property
    def name(self) -> str:
        return _name_of(self.words[0])

    @property
    def values(self) -> list[str]:
        return [*self.words[0].split("=", 1)[1:], *self.words[1:]]


def _program_length(words: Sequence[str]) -> int:
    """Returns how many words come before slime's flags, as `python3 -u train.py` does."""
    for index, word in enumerate(words):
        if word == "-m" or word.endswith(".py"):
            return index + 1 + (word == "-m")
        if word.endswith(".sh"):
            break
    length = next((index for index, word in enumerate(words) if is_flag(word)), len(words))
    if length == len(words) and any(w.endswith(".sh") or ".py --" in w for w in words):
        raise ConfigError(
            "specroll cannot see the flags inside a shell script. Put it into the script, just "
            f"before the call of train.py: {EXAMPLE}"
        )
    return length


@dataclass
class SlimeCommand:
    """A command that starts slime. Flags go by their names in slime's `args`."""

    submit: list[str]
    """The words of a `ray job submit ... --` around the command, or none."""
    program: list[str]
    _flags: list[_Flag]
    config: dict[str, Any] = field(default_factory=dict)
    """The content of slime's custom config, whose keys override flags."""

    @classmethod
    def parse(cls, words: Sequence[str]) -> "SlimeCommand":
        start = words.index("--") + 1 if "submit" in words[:4] and "--" in words else 0
        if not words[start:]:
            raise ConfigError(f"Give slime's command after --, as in: {EXAMPLE}")
        end = start + _program_length(words[start:])
        program, flags = list(words[start:end]), list[_Flag]()
        for word in words[end:]:
            if is_flag(word):
                flags.append(_Flag([word]))
            else:
                (flags[-1].words if flags else program).append(word)
        for given in flags:
            if given.name in _PATH_NAMES and len(given.values) != 1:
                raise ConfigError(
                    f"{flag(given.name)} needs one path, and has {len(given.values)}. Look for a "
                    "shell variable that is empty, or a path with a space and no quotes."
                )
        return cls(list(words[:start]), program, flags)

    @property
    def script(self) -> str | None:
        return next((word for word in self.program if word.endswith(".py")), None)

    def variables(self) -> dict[str, str]:
        """Returns the environment variables that `env` or a submitted job gives slime."""
        found = dict(word.partition("=")[::2] for word in self.program if "=" in word)
        for word, following in pairwise(self.submit):
            name, equals, value = word.partition("=")
            value = value if equals else following
            with suppress(OSError, ValueError, TypeError, KeyError, yaml.YAMLError):  # Ray's to say
                if name == "--runtime-env-json":
                    found = json.loads(value)["env_vars"] | found
                if name == "--runtime-env":
                    found = yaml.safe_load(Path(value).read_bytes())["env_vars"] | found
        return {name: str(value) for name, value in found.items()}

    def names(self) -> list[str]:
        return list(dict.fromkeys([*(given.name for given in self._flags), *self.config]))

    def values(self, name: str) -> list[str]:
        """Returns the words after the last `name` on the command line."""
        return next((given.values for given in self._flags[::-1] if given.name == name), [])

    def get(self, name: str, default: Any = None) -> Any:
        """Returns the value that slime will have: True for a switch, or a list for several."""
        if name in self.config:
            return self.config[name]
        if not any(given.name == name for given in self._flags):
            return default
        values = [v if name.endswith(_TEXT_ENDINGS) else _typed(v) for v in self.values(name)]
        return values[0] if len(values) == 1 else values or True

    def remove(self, *names: str) -> None:
        self._flags = [given for given in self._flags if given.name not in names]
        self.config = {key: value for key, value in self.config.items() if key not in names}

    def set(self, name: str, value: object = True) -> None:
        """Replaces a flag. True makes it a switch, and a list gives it several values."""
        values: Iterable[object] = value if isinstance(value, list) else [value]
        self.remove(name)
        self._flags.append(_Flag([flag(name), *(str(v) for v in values if v is not True)]))

    def namespace(self) -> Namespace:
        """Returns slime's `args` as far as the command gives them, with no defaults."""
        return Namespace(**{name: self.get(name) for name in self.names()})

    def words(self) -> list[str]:
        return [*self.submit, *self.program, *(w for given in self._flags for w in given.words)]

    def __str__(self) -> str:
        """The command as a shell would take it, with its secrets hidden."""
        return hidden_command(self.words())
