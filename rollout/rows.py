"""Reads the rows of a JSONL, JSON or parquet file, each with its line or row number."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollout.errors import TaskError

MAX_FILE_BYTES = 2**30
MAX_ROW_CHARS = 2**24
MAX_DEPTH = 64

Rows = Iterator[tuple[str, Any]]

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined with `cat` have a BOM in the middle
_TOO_DEEP = f"nested over {MAX_DEPTH} levels deep. Flatten it"
_TOO_LARGE = f"over {MAX_FILE_BYTES // 2**30} GiB of rows. Split the file"


def _check_depth(value: Any, levels_left: int = MAX_DEPTH) -> None:
    if isinstance(value, dict | list):
        if not levels_left:
            raise TaskError(_TOO_DEEP)
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, levels_left - 1)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for key, value in pairs:
        if key in row and row[key] != value:
            raise TaskError(f"the key {key!r} has two values. Remove one")
        row[key] = value
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def decode_json(text: str, start: int = 0) -> tuple[Any, int]:
    """Returns the JSON value at `start` in `text`, and the index at which it ends.

    Raises `TaskError` if the value is malformed, too long or too deep, or gives a key two values.
    """
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise TaskError(_TOO_DEEP) from None
    except TaskError:
        raise
    except ValueError as error:
        reason = error.msg if isinstance(error, json.JSONDecodeError) else error
        raise TaskError(f"not JSON ({reason}). Write one JSON object per line") from None
    if end - start > MAX_ROW_CHARS:
        raise TaskError(f"a row of over {MAX_ROW_CHARS:,} characters. Shorten it")
    _check_depth(value)
    return value, end


def _skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def _json_rows(text: str) -> Rows:
    """Yields JSON values that follow one another or form one array. A value may span lines."""
    at, line, counted = _skip_space(text, 0), 1, 0
    stop = len(text.rstrip())
    if in_array := text.startswith("[", at) and text.endswith("]", 0, stop):
        at, stop = _skip_space(text, at + 1), stop - 1
    while at < stop:
        line += text.count("\n", counted, at)
        counted = at
        try:
            value, at = decode_json(text, at)
        except TaskError as error:
            raise TaskError(f"line {line}: {error}") from None
        yield f"line {line}", value
        at = _skip_space(text, at)
        if in_array and text.startswith(",", at):
            at = _skip_space(text, at + 1)


def _without_nulls(value: Any) -> Any:
    """Removes the keys whose value is null from every dict in `value`.

    A parquet struct has the keys of all its rows, with null where a row had none.
    """
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _parquet_rows(path: Path) -> Rows:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    number = size = 0
    try:
        with ParquetFile(path) as file:
            for batch in file.iter_batches(batch_size=64):
                if (size := size + batch.nbytes) > MAX_FILE_BYTES:
                    raise TaskError(f"row {number + 1}: {_TOO_LARGE}")
                for row in batch.to_pylist(maps_as_pydicts="strict"):
                    number += 1
                    try:
                        _check_depth(row)
                    except TaskError as error:
                        raise TaskError(f"row {number}: {error}") from None
                    yield f"row {number}", {key: _without_nulls(item) for key, item in row.items()}
    except (pyarrow.ArrowException, KeyError) as error:
        raise TaskError(f"row {number + 1}: not readable as parquet ({error})") from None


def read_rows(path: Path) -> Rows:
    """Returns an iterator of `(location, row)`, where a location is like "line 3" or "row 3".

    The format is detected from the file's content, not from its name.
    """
    with path.open("rb") as file:
        if file.peek(4).startswith(b"PAR1"):
            return _parquet_rows(path)
        # A pipe has no size, so it is read up to the limit.
        size = path.stat().st_size
        if size > MAX_FILE_BYTES:
            raise TaskError(_TOO_LARGE)
        data = file.read(size or MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise TaskError(_TOO_LARGE)
    try:
        return _json_rows(
            data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
        )
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise TaskError(f"line {line}: not UTF-8 text. Save the file as UTF-8") from None
