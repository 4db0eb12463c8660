"""Hides the secrets in a command's words, before they are shown or written."""

import json
import re
from contextlib import suppress
from typing import Any

from sglang_bridge.secrets import secret_in

HIDDEN = "HIDDEN"
_SECRET_NAME = re.compile(r"(^|[\W_])(key|token|pass|pat|auth|cookie|dsn|webhook)(_id)?$", re.I)
_COLUMN_NAME = re.compile(
    r"(^|_)(input|label|metadata|tool|prompt|answer|reward|teacher|checker)_key$"
)
# A variable of any name may hold a key, so only those that configure the libraries are shown.
_PLAIN_VARIABLE = re.compile(
    r"(PYTHON|(CUDA|CUBLAS|NCCL|NVSHMEM|NVTE|GLOO|UCX|OMP|TORCH|PYTORCH|MASTER|LD)_)\w+"
    r"|PATH|no_proxy|NO_PROXY"
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
# An address's query may be a signature, and miles' inline files may hold anything.
_OPAQUE = re.compile(r"://\S*\?|^base64:")


def is_secret_name(name: str) -> bool:
    name = name.lstrip("-").replace("-", "_")
    return bool(
        secret_in(f"--{name}") or (_SECRET_NAME.search(name) and not _COLUMN_NAME.search(name))
    )


def _variable(name: str, value: Any) -> Any:
    is_plain = _PLAIN_VARIABLE.fullmatch(name) or re.fullmatch(r"\d{0,3}|true|false", str(value))
    return _inside(value) if is_plain and not is_secret_name(name) else HIDDEN


def _entry(name: str, value: Any) -> Any:
    if name == "env_vars" and isinstance(value, dict):
        return {own: _variable(own, content) for own, content in value.items()}
    if name.isupper():
        return _variable(name, value)
    return HIDDEN if is_secret_name(name) else _inside(value)


def _inside(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _entry(name, content) for name, content in value.items()}
    if isinstance(value, list):
        return list(map(_inside, value))
    return hidden(value) if isinstance(value, str) else value


def hidden(text: str) -> str:
    """Returns a value without its secrets. It may be JSON, or `NAME=value`."""
    if text.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            content = json.loads(text)
            return text if (safe := _inside(content)) == content else json.dumps(safe)
        if ":" in text:  # it is broken JSON, and not a pattern such as {rollout_id}.pt
            return HIDDEN
    if assignment := _ASSIGNMENT.fullmatch(text):
        return f"{assignment[1]}={_entry(assignment[1], assignment[2])}"
    return HIDDEN if secret_in(text) or _OPAQUE.search(text) else text
