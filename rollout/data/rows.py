"""Reads the rows of a JSONL, JSON or parquet file, each with its line or row number.

A file is measured before any row is made, since a small one can expand to any size. It is then read
as a stream, so that rows which nobody keeps cost no memory.
"""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

from rollout.errors import TaskError

MAX_FILE_BYTES = 2**30
MAX_ROW_CHARS = 2**24
MAX_DEPTH = 64

Rows = Iterator[tuple[str, Any]]

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined with `cat` have a BOM in the middle
_UNDECODED = re.compile("[\udc80-\udcff]")
_READ_CHARS = 2**16
_TOO_DEEP = f"nested over {MAX_DEPTH} levels deep. Flatten it"
_TOO_LARGE = f"over {MAX_FILE_BYTES // 2**30} GiB of rows. Split the file"
_TOO_LONG = f"a row of over {MAX_ROW_CHARS:,} characters. Shorten it"
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xff\xff\xff\xff": "an Arrow stream",
    b"version https://git-lfs": "a Git LFS pointer, and not the data",
}


def _check_size(parts: Iterable[int]) -> None:
    if any(size > MAX_FILE_BYTES for size in accumulate(parts)):
        raise TaskError(_TOO_LARGE)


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


def _decode(text: str, start: int) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise TaskError(_TOO_DEEP) from None
    except (TaskError, json.JSONDecodeError):
        raise
    except ValueError as error:  # such as a number with thousands of digits
        raise TaskError(f"not readable ({error})") from None
    _check_depth(value)
    return value, end


def decode_json(text: str) -> Any:
    """Returns the JSON value that `text` is, or raises `TaskError` with the reason."""
    text = text.strip()
    try:
        value, end = _decode(text, 0)
    except json.JSONDecodeError as error:
        raise TaskError(f"not JSON ({error.msg})") from None
    if end < len(text):
        raise TaskError("not JSON (more text follows a value)")
    return value


class _JsonStream:
    """JSON values that follow one another or form one array. A value may span lines."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._text, self._at, self._size = "", 0, 0
        self.line = 1

    def _read_more(self) -> bool:
        """Doubles what is held of the present row, and returns whether there was more."""
        held = len(self._text) - self._at
        if held > MAX_ROW_CHARS:
            raise TaskError(_TOO_LONG)
        more = self._file.read(max(_READ_CHARS, min(held, MAX_ROW_CHARS + 1 - held)))
        self._size += len(more)
        if self._size > MAX_FILE_BYTES:
            raise TaskError(_TOO_LARGE)
        self._text, self._at = self._text[self._at :] + more, 0
        if undecoded := _UNDECODED.search(self._text, held):
            self._advance(undecoded.start())
            raise UnicodeError
        return bool(more)

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _peek(self) -> str:
        """Skips white space, and returns the next character, or none at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._advance(space.end() if space else self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _skip(self, mark: str) -> bool:
        if self._peek() != mark:
            return False
        self._at += 1
        return True

    def _malformed(self, error: json.JSONDecodeError, before: str) -> TaskError:
        """Describes an error in the present row, and moves to its line. `before` leads up to it."""
        rest = error.doc[error.pos :]
        if not rest.strip() or (error.msg.startswith("Unterminated") and "\n" not in rest):
            return TaskError("the file ends inside this row. Copy it again")
        # What is missing at the end of a line is noticed only at the start of the next.
        self.line += (before.rstrip() if "delimiter" in error.msg else before).count("\n")
        return TaskError(
            f"not JSON ({error.msg.removesuffix(' at')}). Write one JSON object per line"
        )

    def _value(self) -> Any:
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so an error on a whole line is not for lack of text.
                before = self._text[self._at : error.pos]
                if "\n" in self._text[error.pos :] or not self._read_more():
                    raise self._malformed(error, before) from None
            else:
                if end - self._at > MAX_ROW_CHARS:
                    raise TaskError(_TOO_LONG)
                self._advance(end)
                return value

    def rows(self) -> Rows:
        if not self._skip("["):
            while self._peek():
                yield f"line {self.line}", self._value()
            return
        while not self._skip("]"):
            if not self._peek():
                raise TaskError("the file ends before the `]` of its array. Copy it again")
            yield f"line {self.line}", self._value()
            self._skip(",")
        if self._peek():
            raise TaskError(
                "more follows a JSON array. Write one array, or one JSON object per line"
            )


def _json_rows(file: Any) -> Rows:
    encoding = json.detect_encoding(file.peek(4)[:4])
    stream = _JsonStream(io.TextIOWrapper(file, encoding, errors="surrogateescape"))
    try:
        yield from stream.rows()
    except UnicodeError:
        raise TaskError(f"line {stream.line}: not UTF-8 text. Save the file as UTF-8") from None
    except TaskError as error:
        raise TaskError(f"line {stream.line}: {error}") from None


def without_nulls(value: Any) -> Any:
    """Removes the keys whose value is null from every dict in `value`.

    A parquet struct has the keys of all its rows, with null where a row had none.
    """
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _safe_batch_size(metadata: Any) -> int:
    """Returns how many rows fit into memory, even if each repeats its column's largest value."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    columns = [group.column(at) for group in groups for at in range(group.num_columns)]
    sizes = [max(column.total_uncompressed_size, 8 * column.num_values) for column in columns]
    _check_size(sizes)
    return min(64, max(1, 8 * MAX_ROW_CHARS // max([1, *sizes])))


def _text_bytes(array: Any) -> int:
    """Returns what the text in a dictionary-encoded, perhaps nested array would take in full."""
    from pyarrow import compute, types

    if types.is_dictionary(array.type):
        lengths = compute.binary_length(array.dictionary).take(array.indices)
        return int(compute.sum(lengths, min_count=0).as_py())
    if types.is_struct(array.type):
        return sum(map(_text_bytes, array.flatten()))
    return _text_bytes(array.values) if types.is_nested(array.type) else int(array.nbytes)


def _expanded_sizes(source: Any, metadata: Any, batch_size: int) -> Iterator[int]:
    """Yields the sizes of the parts of a parquet file, without expanding its dictionaries."""
    from pyarrow.parquet import ParquetFile

    for at, column in enumerate(metadata.schema):
        plain = ParquetFile(source, metadata=metadata).reader
        coded = ParquetFile(source, metadata=metadata, read_dictionary=[at]).reader
        for group in range(metadata.num_row_groups):
            chunk = metadata.row_group(group).column(at)
            if column.physical_type != "BYTE_ARRAY":
                yield max(column.length, 8) * chunk.num_values
            elif any(encoding.startswith("DELTA") for encoding in chunk.encodings):
                yield from (batch.nbytes for batch in plain.iter_batches(batch_size, [group], [at]))
            else:
                size = sum(map(_text_bytes, coded.read_row_group(group, [at]).column(0).chunks))
                yield size
                if size > 4 * MAX_ROW_CHARS * metadata.row_group(group).num_rows:
                    raise TaskError(_TOO_LONG)


def _parquet_rows(source: Any) -> Rows:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    number = 1
    try:
        with ParquetFile(source) as file:
            batch_size = _safe_batch_size(file.metadata)
            _check_size(_expanded_sizes(source, file.metadata, batch_size))
            for batch in file.iter_batches(batch_size=batch_size):
                step = len(batch) if batch.nbytes <= MAX_ROW_CHARS else 1
                for part in (batch.slice(at, step) for at in range(0, len(batch), step)):
                    if part.nbytes > 4 * MAX_ROW_CHARS:  # a character takes up to four bytes
                        raise TaskError(_TOO_LONG)
                    for row in part.to_pylist(maps_as_pydicts="strict"):
                        _check_depth(row)
                        yield f"row {number}", {key: without_nulls(v) for key, v in row.items()}
                        number += 1
    except TaskError as error:
        raise TaskError(f"row {number}: {error}") from None
    except (pyarrow.ArrowException, KeyError) as error:
        raise TaskError(f"row {number}: not readable as parquet ({error})") from None


def read_rows(path: Path) -> Rows:
    """Yields pairs of a location, like "line 3" or "row 3", and a row.

    The format and any compression are detected from the file's content, not from its name.
    """
    with ExitStack() as files:
        file: Any = files.enter_context(path.open("rb"))
        _check_size([path.stat().st_size])
        try:
            for magic, decompressed in _DECOMPRESSORS.items():
                if file.peek(8).startswith(magic):
                    file = files.enter_context(decompressed(file))
                    if path.is_file():  # a pipe can be read only once
                        _check_size(map(len, iter(partial(file.read, 2**20), b"")))
                        file.seek(0)
            for magic, kind in _OTHER_FORMATS.items():
                if file.peek(32).startswith(magic):
                    raise TaskError(f"the file is {kind}. Give JSONL, JSON or parquet")
            yield from _parquet_rows(file) if file.peek(4).startswith(b"PAR1") else _json_rows(file)
        except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
            raise TaskError(f"the compressed data is damaged ({error}). Copy it again") from None
