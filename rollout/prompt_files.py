"""Reads prompts from files in the formats that slime accepts."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from rollout.errors import TaskError
from rollout.prompts import Prompt
from rollout.rows import Rows, decode_json, read_rows

_ABSENT = object()
_SLICE = re.compile(r"@\[\s*(-?\d+)?\s*:\s*(-?\d+)?\s*\]$")


def split_slice(path: str) -> tuple[str, slice]:
    """Splits `file@[a:b]` into the file and the slice. Without a suffix, the slice takes all."""
    if not (found := _SLICE.search(path)):
        return path, slice(None)
    return path[: found.start()], slice(*(bound and int(bound) for bound in found.groups()))


def _label(value: Any) -> Any:
    """Converts a numeric label to text, and returns any other label unchanged.

    Whether `7` has quotes depends only on the program that saved the file.
    """
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        return value
    if not isinstance(value, int) and not math.isfinite(value):
        raise TaskError(f"the label is {value}. Fill it in")
    return format(Decimal(str(value)).normalize(), "f") if isinstance(value, float) else str(value)


def _parse_if_text(value: Any, key: str, example: str) -> Any:
    """Parses the value of `key` as JSON if it is a string, and returns None for a blank one.

    Tables often hold JSON as text, because its shape differs from row to row.
    """
    if not isinstance(value, str):
        return value
    try:
        return decode_json(value) if value.strip() else None
    except TaskError as error:
        raise TaskError(f"{key!r} is text, but {error}. Write it like {example}") from None


def _at(row: Any, key: str | None) -> Any:
    """Returns a row's value, or `_ABSENT`. A key such as `a.b` may lead into nested objects."""
    if key is None or not isinstance(row, dict):
        return _ABSENT
    if key in row:
        return row[key]
    outer, _, inner = key.partition(".")
    return _at(_parse_if_text(row.get(outer), outer, "an object"), inner) if inner else _ABSENT


def _keys_in(row: dict[str, Any]) -> list[str]:
    nested = (
        f"{k}.{inner}" for k, value in row.items() if isinstance(value, dict) for inner in value
    )
    return [*row, *islice(nested, 20)]


@dataclass(frozen=True)
class RowKeys:
    """The keys under which a row holds each field of a `Prompt`."""

    input: str | None
    label: str | None
    metadata: str
    tools: str
    labels_optional: bool

    def prompts(self, source: str, read: Callable[[str], Rows]) -> list[Prompt]:
        """Returns the prompts in the rows that `read` gives. `source` may end in a slice."""
        name, wanted = split_slice(source)
        prompts: list[Prompt] = []
        try:
            rows = list(read(name))
            has_labels = any(self._has_label(row) for _, row in rows)
            keys = replace(self, label=None) if self.labels_optional and not has_labels else self
            for location, row in rows:
                try:
                    prompts.append(keys._prompt(row))
                except TaskError as error:
                    raise TaskError(f"{location}: {error}") from None
                object.__setattr__(prompts[-1], "_origin", f"{name}, {location}")
        except OSError as error:
            reason = error.strerror or error
            raise TaskError(f"Cannot read the prompts in {name}: {reason}.") from None
        except TaskError as error:
            raise TaskError(f"{name}, {error}.") from None
        if not prompts:
            raise TaskError(f"{name} holds no prompts. Write one JSON object per line.")
        if not prompts[wanted]:
            raise TaskError(
                f"{source} selects none of the {len(prompts)} prompts. Widen the slice."
            )
        return prompts[wanted]

    def _has_label(self, row: Any) -> bool:
        try:
            return _at(row, self.label) is not _ABSENT
        except TaskError:  # which reading the row reports, with its place
            return True

    def _prompt(self, row: Any) -> Prompt:
        if not isinstance(row, dict):
            raise TaskError("not a JSON object. Write one JSON object per line")
        source = self.input or ("input" if "input" in row and "prompt" not in row else "prompt")
        for option, key in (("input_key", source), ("label_key", self.label)):
            if key is not None and _at(row, key) is _ABSENT:
                raise TaskError(
                    f"no {key!r} among the keys {_keys_in(row)}. Add it, or set {option}"
                )
        content, (label, metadata, tools) = (
            _at(row, source),
            (
                None if (value := _at(row, key)) is _ABSENT else value
                for key in (self.label, self.metadata, self.tools)
            ),
        )
        metadata = _parse_if_text(metadata, self.metadata, '{"stars": 0}')
        tools = _parse_if_text(tools, self.tools, '["calculator"]')
        if isinstance(content, list) and len(content) == 1 and isinstance(content[0], list):
            content = content[0]  # BFCL has a list of turns, each a list of messages
        tools = [tools] if isinstance(tools, dict) and tools else tools
        return Prompt(content, _label(label), {} if metadata in (None, []) else metadata, tools)


def read_prompts(
    path: str | Path,
    input_key: str | None = None,
    label_key: str | None = "label",
    *,
    metadata_key: str = "metadata",
    tool_key: str = "tools",
    labels_optional: bool = False,
) -> list[Prompt]:
    """Reads the prompts in a JSONL, JSON array or parquet file, which may be compressed.

    A key may name a nested value, as `reward_model.ground_truth` does.

    Args:
        path: The file. `file@[a:b]` takes a slice of its rows.
        input_key: The key of a row's text or messages. By default `prompt`, or else `input`.
        label_key: The key of a row's label, or None to read no labels. A number becomes its text.
        metadata_key: The key of a row's metadata: an object, or its JSON text.
        tool_key: The key of a row's tools: a list of names or definitions, or its JSON text.
        labels_optional: Whether the file may have no labels at all. It can never have only some.

    Returns:
        The selected prompts, in the file's order.

    Raises:
        TaskError: The file cannot be read, is too large or has a bad row, or no row is selected.
    """
    keys = RowKeys(input_key, label_key, metadata_key, tool_key, labels_optional)
    return keys.prompts(str(path), lambda file: read_rows(Path(file).expanduser()))
