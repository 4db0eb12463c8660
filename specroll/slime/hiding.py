"""Hides the secrets in a command's words, before they are shown or written."""

import json
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from sglang_bridge.secrets import HIDDEN, is_secret_name, secret_in, snake_case
from specroll.config.files import MCP_PREFIX

_VARIABLES_NAME = re.compile(r"(^|_)(env|env_vars|headers?)$")
# A variable of any name may hold a key, so only those that configure the libraries are shown.
_PLAIN_VARIABLE = re.compile(
    r"(PYTHON|(CUDA|CUBLAS|NCCL|NVSHMEM|NVTE|GLOO|UCX|OMP|TORCH|PYTORCH|MASTER|LD)_)\w+"
    r"|PATH|no_proxy|NO_PROXY"
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_PAIR = re.compile(r"(?<![\w-])([\w-]+)(?=[\"']?\s*[=:]\s*(\w*))")
# An address's query may be a signature, and miles' inline files may hold anything.
_OPAQUE = re.compile(r"://\S*\?|^base64:")


def _is_secret(name: str, value: Any) -> bool:
    name = snake_case(name)
    if name.endswith("tokens"):  # most of these are counts or switches
        return not re.fullmatch(r"-?\d{0,9}|true|false", str(value).lower())
    return is_secret_name(name)


def _variable(name: str, value: Any) -> Any:
    is_plain = _PLAIN_VARIABLE.fullmatch(name) or re.fullmatch(r"\d{0,3}|true|false", str(value))
    return _inside(value) if is_plain and not _is_secret(name, value) else HIDDEN


def _entry(name: str, value: Any) -> Any:
    if name.isupper():
        return _variable(name, value)
    if _is_secret(name, value):
        return HIDDEN
    return _inside(value, has_variables=bool(_VARIABLES_NAME.search(snake_case(name))))


def _inside(value: Any, *, has_variables: bool = False) -> Any:
    """Hides the secrets in a value. With `has_variables`, its entries may have any names."""
    entry = _variable if has_variables else _entry
    if isinstance(value, dict):
        return {name: entry(name, content) for name, content in value.items()}
    if isinstance(value, list):
        return [_inside(item, has_variables=has_variables) for item in value]
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            content = json.loads(value)
            safe = _inside(content, has_variables=has_variables)
            return value if safe == content else json.dumps(safe)
        if ":" in value:  # it is broken JSON, and not a pattern such as {rollout_id}.pt
            return HIDDEN
    if assignment := _ASSIGNMENT.fullmatch(value):
        return f"{assignment[1]}={entry(assignment[1], assignment[2])}"
    has_pair = any(has_variables or _is_secret(*pair) for pair in _PAIR.findall(value))
    return HIDDEN if has_pair or secret_in(value) or _OPAQUE.search(value) else value


def hidden(text: str, flag: str = "") -> str:
    """Returns a word without its secrets. It may be JSON, `NAME=value`, or a value of `flag`."""
    if flag.strip("-"):
        return str(_entry(flag, text))
    return str(_inside(text, has_variables=bool(_ASSIGNMENT.fullmatch(text))))  # as after `env`


def is_flag(word: str) -> bool:
    return word.startswith("--") and " " not in word.partition("=")[0]


def hidden_command(words: Iterable[str]) -> str:
    """Returns a command as a shell would take it, without its secrets."""
    shown, flag = [], ""
    for word in words:
        if is_flag(word):
            flag, equals, value = word.partition("=")
            shown.append(f"{flag}={hidden(value, flag)}" if equals else flag)
        else:
            shown.append(hidden(word, flag))
    return shlex.join(shown)


def hidden_tool(reference: str) -> str:
    """Returns an entry of the `tools` setting, without the secrets in an MCP server's command."""
    if not reference.startswith(MCP_PREFIX):
        return reference
    try:
        return MCP_PREFIX + hidden_command(shlex.split(reference.removeprefix(MCP_PREFIX)))
    except ValueError:
        return MCP_PREFIX + HIDDEN
