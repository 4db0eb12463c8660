"""Tells from a function's code whether a fork could run it without losing what it changes."""

import dis
import inspect
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

_LIBRARIES = (sys.prefix, sys.base_prefix, __file__.removesuffix("state.py"))
_DATA = (NoneType, int, float, str, bytes, tuple, list, dict, set, frozenset, re.Pattern)
_WRITES = {"STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"}
_CHANGING_METHODS = {
    *("add", "append", "clear", "discard", "extend", "insert"),
    *("pop", "popitem", "remove", "setdefault", "update"),
}


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def is_stateless(value: Any, seen: set[FunctionType]) -> bool:
    """Whether it and the functions that it names only read plain data. In doubt, it is not."""
    if isinstance(value, partial):
        return is_stateless(value.func, seen)
    if not isinstance(value, FunctionType):  # such as a method, a model or a connection
        is_builtin = inspect.isbuiltin(value) and inspect.ismodule(value.__self__)
        return is_builtin or isinstance(value, (*_DATA, type, ModuleType, logging.Logger))
    if value in seen:
        return True
    code, reached = value.__code__, list(value.__defaults__ or ())
    is_library = bool(seen) and code.co_filename.startswith(_LIBRARIES)
    seen.add(value)
    for cell in value.__closure__ or ():
        with suppress(ValueError):  # it is empty
            reached.append(cell.cell_contents)
    if is_library:  # only what it wraps is the user's
        return all(is_stateless(one, seen) for one in reached if inspect.isfunction(one))
    named = None
    for step in _instructions(code):
        if step.opname in _WRITES:
            return False
        if step.opname == "STORE_DEREF" and step.argval in code.co_freevars:
            return False
        is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if is_attribute and step.argval in _CHANGING_METHODS:
            return False
        if step.opname == "LOAD_GLOBAL":
            reached.append(named := value.__globals__.get(step.argval))
        elif is_attribute and isinstance(named, type | ModuleType):
            named = getattr(named, step.argval, None)
            if isinstance(named, FunctionType | MethodType):
                reached.append(named)
    return all(is_stateless(one, seen) for one in reached)
