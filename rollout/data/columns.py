"""Turns the batches of data loaders and tables into rows of plain Python values.

A dict of columns comes in two layouts. In a slice of a dataset, a column has one item for each row.
torch's `default_collate` also turns nested values inside out, so that rows run along the leaves.
"""

from collections.abc import Iterable, Mapping, Set
from typing import Any

from rollout.errors import TaskError

_FIX = "Pass a list of rows, as a DataLoader does with collate_fn=list"


def _plain(value: Any) -> Any:
    """Replaces the tensors, arrays and tuples in `value` with lists and numbers."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if type(value) in (list, tuple) else value


def is_column(value: Any) -> bool:
    """Returns whether `value` is a list of any library, which holds its items in order."""
    if isinstance(value, str | bytes | bytearray | Mapping | Set):
        return False
    return hasattr(value, "__len__") and getattr(value, "ndim", None) != 0


def _first_in(value: Any) -> Any:
    while isinstance(value, list) and value:
        value = value[0]
    return value


def _collated_roles(column: Any) -> Any:
    """Returns each row's first role if `column` holds collated messages, or else None."""
    message = _first_in(column)
    roles = message.get("role") if isinstance(message, Mapping) else None
    return roles if is_column(roles) else None


def _size(column: Any, key: str) -> int:
    """Returns the number of prompts in a column. `key` is their place in a nested one."""
    if isinstance(column, Mapping):
        outer, _, inner = (key, "", "") if key in column else key.partition(".")
        if outer not in column:
            raise TaskError(f"no {key!r} among the keys {list(column)}. Add it, or set input_key")
        return _size(column[outer], inner)
    if roles := _collated_roles(column):
        return len(roles)
    is_chat = not key and isinstance(column, list) and any(isinstance(m, Mapping) for m in column)
    if is_chat or not is_column(column):
        raise TaskError("one row, and not columns. Put it in a list")
    return len(column)


def _as_listed(column: Any, size: int) -> list[Any] | None:
    return list(map(_plain, column)) if is_column(column) and len(column) == size else None


def _as_collated(value: Any, size: int) -> list[Any] | None:
    """Returns the `size` values of which `default_collate` makes `value`, if there are any."""
    if not isinstance(value, Mapping | list | tuple):
        return _as_listed(value, size) if hasattr(value, "tolist") else None
    items = list(value.values() if isinstance(value, Mapping) else value)
    if is_column(value) and items and isinstance(items[0], str | bytes):
        return _as_listed(value, size)
    parts: list[Any] = [_as_collated(item, size) for item in items]
    if None in parts:
        return None
    rows = [[part[index] for part in parts] for index in range(size)]
    if isinstance(value, Mapping):
        return [dict(zip(value, row, strict=True)) for row in rows]
    return rows


def _rows(columns: Mapping[str, Any], size: int) -> list[dict[str, Any]]:
    listed = {key: _as_listed(column, size) for key, column in columns.items()}
    collated = {key: _as_collated(column, size) for key, column in columns.items()}
    is_collated = None in listed.values() or any(map(_collated_roles, columns.values()))
    rows: list[dict[str, Any]] = [{} for _ in range(size)]
    for key, column in columns.items():
        values = listed[key] or collated[key]
        if values is None and isinstance(column, Mapping):
            values = _rows(column, size)
        if values is None:
            raise TaskError(f"the column {key!r} has no value for each of {size} rows. {_FIX}")
        # Lists that are as long as the batch fit both layouts, so other signs must decide.
        if collated[key] not in (None, values):
            first = _first_in(column)
            if is_collated or isinstance(first, tuple) or hasattr(first, "tolist"):
                values = collated[key] or values
            elif isinstance(first, Mapping) and None not in collated.values():
                raise TaskError(f"the column {key!r} can be read in two ways. {_FIX}")
        for row, value in zip(rows, values, strict=True):
            row[key] = value
    return rows


def default_input_key(row: Mapping[str, Any]) -> str:
    return "input" if "input" in row and "prompt" not in row else "prompt"


def rows_in(given: Any, input_key: str | None) -> Iterable[Any]:
    """Returns the items of a list or a dataset, or the rows of a table or a dict of columns."""
    if isinstance(given, Mapping):
        size = _size(given, input_key or default_input_key(given))
        return _rows(given, size) if size else []
    if hasattr(given, "to_pylist"):  # pyarrow's
        given = given.to_pylist()
    elif hasattr(given, "itertuples"):  # pandas', which would yield its column names
        given = given.to_dict("records")
    if isinstance(given, str | bytes) or not (isinstance(given, Iterable) or is_column(given)):
        raise TaskError("not a list of prompts. Put this one in a list")
    return map(_plain, given)
