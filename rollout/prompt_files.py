"""Files of prompts, in slime's forms."""

import math
import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from rollout.errors import TaskError
from rollout.prompts import Prompt
from rollout.rows import decode_json, read_rows

_SLICE = re.compile(r"@\[\s*(-?\d+)?\s*:\s*(-?\d+)?\s*\]$")


def split_slice(path: str) -> tuple[str, slice]:
    """`file@[a:b]` as the file and the slice."""
    if not (found := _SLICE.search(path)):
        return path, slice(None)
    return path[: found.start()], slice(*(bound and int(bound) for bound in found.groups()))


def _label(value: Any) -> Any:
    """A number as its text: whether `7` has quotes depends only on what saved the file."""
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        return value
    if not isinstance(value, int) and not math.isfinite(value):
        raise TaskError(f"the label is {value}. Fill it in")
    return format(Decimal(str(value)).normalize(), "f") if isinstance(value, float) else str(value)


def _parse_if_text(value: Any) -> Any:
    """Tables often hold JSON as text, because its shape differs from row to row."""
    if isinstance(value, str):
        return decode_json(value.strip())[0] if value.strip() else None
    return value


@dataclass(frozen=True)
class _Keys:
    input: str | None
    label: str | None
    metadata: str
    tools: str

    def prompt(self, row: Any) -> Prompt:
        if not isinstance(row, dict):
            raise TaskError("not a JSON object. Write one JSON object per line")
        content = self.input or ("input" if "input" in row and "prompt" not in row else "prompt")
        for option, key in (("input_key", content), ("label_key", self.label)):
            if key is not None and key not in row:
                raise TaskError(f"no {key!r} among the keys {list(row)}. Add it, or set {option}")
        metadata, tools = (
            _parse_if_text(row.get(self.metadata)),
            _parse_if_text(row.get(self.tools)),
        )
        return Prompt(row[content], _label(row.get(self.label)), metadata or {}, tools)


def read_prompts(
    path: str | Path,
    input_key: str | None = None,
    label_key: str | None = "label",
    *,
    metadata_key: str = "metadata",
    tool_key: str = "tools",
    labels_optional: bool = False,
) -> list[Prompt]:
    """Reads JSONL, a JSON array or parquet. `file@[a:b]` takes a slice of the rows.

    By default the prompt is under `prompt` or `input`. With `labels_optional`, a file may have no
    labels at all, but it cannot have only some.
    """
    file, wanted = split_slice(str(path))
    prompts: list[Prompt] = []
    try:
        rows = list(read_rows(Path(file).expanduser()))
        if labels_optional and not any(isinstance(r, dict) and label_key in r for _, r in rows):
            label_key = None
        keys = _Keys(input_key, label_key, metadata_key, tool_key)
        for location, row in rows:
            try:
                prompts.append(keys.prompt(row))
            except TaskError as error:
                raise TaskError(f"{location}: {error}") from None
    except OSError as error:
        raise TaskError(f"Cannot read the prompts in {file}: {error.strerror or error}.") from None
    except TaskError as error:
        raise TaskError(f"{file}, {error}.") from None
    if not prompts:
        raise TaskError(f"{file} holds no prompts. Write one JSON object per line.")
    if not prompts[wanted]:
        raise TaskError(f"{path} selects none of the {len(prompts)} prompts. Widen the slice.")
    return prompts[wanted]
