"""Gives each episode its own copy of a prompt, since a user's code may change it."""

import copy
from collections import OrderedDict, defaultdict, deque
from types import MappingProxyType
from typing import Any

import numpy

from rollout.data.prompts import Prompt

_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None), object})
_CONTAINERS = (dict, list, OrderedDict, defaultdict, deque)
_LARGE_ARRAY_BYTES = 2**20


def _copied_object(value: Any) -> Any:
    if isinstance(value, numpy.ndarray) and value.nbytes > _LARGE_ARRAY_BYTES:
        view = value.view()
        view.flags.writeable = False
        return view
    # A callable may be a whole model, and the `__del__` of a copy would free what both use.
    if callable(value) or hasattr(type(value), "__del__"):
        return value
    try:
        return copy.deepcopy(value)
    except Exception:  # it is the user's object, and may hold a lock or a socket
        if isinstance(value, MappingProxyType):
            return _copied(dict(value), {})
        return value


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    """A deep copy that is quick on plain data, and shares only the parts that cannot be copied."""
    if type(value) in _IMMUTABLE:
        return value
    if id(value) in copies:
        return copies[id(value)]
    if type(value) is tuple:
        return tuple([_copied(item, copies) for item in value])
    if type(value) not in _CONTAINERS:
        copies[id(value)] = _copied_object(value)
        return copies[id(value)]
    own = copies[id(value)] = value.copy()
    is_dict = isinstance(value, dict)
    if not _IMMUTABLE.issuperset(map(type, value.values() if is_dict else value)):
        for key, item in value.items() if is_dict else enumerate(value):
            own[key] = _copied(item, copies)
    return own


def own_copy(prompt: Prompt) -> Prompt:
    """Returns a prompt that can be changed without changing `prompt`."""
    own = copy.copy(prompt)
    vars(own).update(_copied(vars(prompt), {}))
    return own
