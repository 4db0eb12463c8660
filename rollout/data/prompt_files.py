"""Reads prompts from rows: those of files in slime's formats, and those that a script holds."""

import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from rollout.data.columns import default_input_key, rows_in
from rollout.data.prompts import Prompt
from rollout.data.rows import Rows, decode_json, read_rows, without_nulls
from rollout.errors import TaskError
from rollout.tools import checked_tool

Prompts = Iterable[Prompt | str | Mapping[str, Any]] | Mapping[str, Any]
"""Prompts, texts or rows, or else a dict of columns."""

_ABSENT = object()
_SLICE = re.compile(r"@\[\s*(-?\d+)?\s*:\s*(-?\d+)?\s*\]$")


def split_slice(path: str) -> tuple[str, slice]:
    """Splits `file@[a:b]` into the file and the slice. Without a suffix, the slice takes all."""
    if not (found := _SLICE.search(path)):
        return path, slice(None)
    return path[: found.start()], slice(*(bound and int(bound) for bound in found.groups()))


def _selected(rows: Rows, wanted: slice) -> Iterable[tuple[str, Any]]:
    """Applies a slice to a stream, which it holds only as far as a negative bound needs."""
    start, stop = wanted.start or 0, wanted.stop
    if start < 0:
        last = deque(enumerate(rows), maxlen=-start)
        end = wanted.indices(last[-1][0] + 1)[1] if last else 0
        return [row for index, row in last if index < end]
    if stop is not None and stop < 0:
        return list(islice(rows, start, None))[:stop]
    return islice(rows, start, stop)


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


def _at(row: Any, key: str | None, default: Any = _ABSENT) -> Any:
    """Returns a row's value, or `default`. A key such as `a.b` may lead into nested objects."""
    if key is None or not isinstance(row, dict):
        return default
    if key in row or "." not in key:
        return row.get(key, default)
    outer, _, inner = key.partition(".")
    return _at(_parse_if_text(row.get(outer), outer, "an object"), inner, default)


def _missing(row: dict[str, Any], key: str, option: str) -> str:
    nested = (
        f"{k}.{inner}" for k, value in row.items() if isinstance(value, dict) for inner in value
    )
    return f"no {key!r} among the keys {[*row, *islice(nested, 20)]}. Add it, or set {option}"


def _unpadded(tool: Any) -> Any:
    """A dataset pads a tool with a null for each key of the others, which spoils its schema."""
    bare = without_nulls(tool)
    if not isinstance(tool, dict) or bare == tool:
        return tool
    try:
        return checked_tool(tool)
    except TaskError:
        return bare


@dataclass(frozen=True)
class RowKeys:
    """The keys under which a row holds each field of a `Prompt`."""

    input: str | None = None
    label: str | None = "label"
    metadata: str = "metadata"
    tools: str = "tools"
    labels_optional: bool = True

    def prompts(self, source: str, read: Callable[[str], Rows]) -> list[Prompt]:
        """Returns the prompts in the rows that `read` gives. `source` may end in a slice."""
        name, wanted = split_slice(source)
        try:
            prompts = self._prompts(_selected(read(name), wanted), name)
            count = len(prompts) or sum(1 for _ in read(name))
        except OSError as error:
            reason = error.strerror or error
            raise TaskError(f"Cannot read the prompts in {name}: {reason}.") from None
        except TaskError as error:
            raise TaskError(f"{name}, {error}.") from None
        if not count:
            raise TaskError(f"{name} holds no prompts. Write one JSON object per line.")
        if not prompts:
            raise TaskError(f"{source} selects none of the {count} prompts. Widen the slice.")
        return prompts

    def given(self, prompts: Prompts) -> list[Prompt]:
        """Returns what a script gave as prompts, each as a `Prompt`."""
        try:
            items = list(rows_in(prompts, self.input))
            rows = [(f"row {n}", row) for n, row in enumerate(items, 1) if isinstance(row, dict)]
            read = iter(self._prompts(rows, "The prompts"))
            items = [next(read) if isinstance(item, dict) else item for item in items]
            return [item if isinstance(item, Prompt) else Prompt(item) for item in items]
        except TaskError as error:
            raise TaskError(f"Cannot use these prompts: {error}.") from None

    def _prompts(self, rows: Iterable[tuple[str, Any]], name: str) -> list[Prompt]:
        prompts: list[Prompt] = []
        needs_labels, first_without = not self.labels_optional, None
        for location, row in rows:
            try:
                prompts.append(self._prompt(row))
            except TaskError as error:
                raise TaskError(f"{location}: {error}") from None
            object.__setattr__(prompts[-1], "_origin", f"{name}, {location}")
            if self.label is None or _at(row, self.label) is not _ABSENT:
                needs_labels = True
            elif not first_without:
                first_without = f"{location}: {_missing(row, self.label, 'label_key')}"
            if needs_labels and first_without:
                raise TaskError(first_without)
        return prompts

    def _prompt(self, row: Any) -> Prompt:
        if not isinstance(row, dict):
            raise TaskError("not a JSON object. Write one JSON object per line")
        source = self.input or default_input_key(row)
        content = _at(row, source)
        if content is _ABSENT:
            raise TaskError(_missing(row, source, "input_key"))
        if isinstance(content, list) and len(content) == 1 and isinstance(content[0], list):
            content = content[0]  # BFCL has a list of turns, each a list of messages
        metadata = _parse_if_text(_at(row, self.metadata, None), self.metadata, '{"stars": 0}')
        if metadata in (None, []):
            metadata = {}
        if isinstance(metadata, dict):
            keys = (source, self.label, self.metadata, self.tools)
            metadata = {key: value for key, value in row.items() if key not in keys} | metadata
        tools = _parse_if_text(_at(row, self.tools, None), self.tools, '["calculator"]')
        if isinstance(tools, dict) and tools:
            tools = [tools]
        if isinstance(tools, list):
            tools = list(map(_unpadded, tools))
        return Prompt(content, _label(_at(row, self.label, None)), metadata, tools)


def read_prompts(
    path: str | Path,
    input_key: str | None = None,
    label_key: str | None = "label",
    *,
    metadata_key: str = "metadata",
    tool_key: str = "tools",
    labels_optional: bool = False,
) -> list[Prompt]:
    """Reads in order the prompts in a JSONL, JSON array or parquet file, compressed or not.

    A key may name a nested value, as `reward_model.ground_truth` does. A row's other columns join
    its metadata.

    Args:
        path: The file. `file@[a:b]` takes a slice of its rows.
        input_key: The key of a row's text or messages. By default `prompt`, or else `input`.
        label_key: The key of a row's label, or None to read no labels. A number becomes its text.
        metadata_key: The key of a row's metadata: an object, or its JSON text.
        tool_key: The key of a row's tools: a list of names or definitions, or its JSON text.
        labels_optional: Whether the file may have no labels at all. It can never have only some.

    Raises:
        TaskError: The file cannot be read, is too large or has a bad row, or no row is selected.
    """
    keys = RowKeys(input_key, label_key, metadata_key, tool_key, labels_optional)
    return keys.prompts(str(path), lambda file: read_rows(Path(file).expanduser()))
