"""Finds in a failed launch's log which error ended it, and where that was raised."""

import re

from sglang_bridge.secrets import masked

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_FROM_AN_ACTOR = r"^\((?:raylet|[\w.]* ?pid=[^)]*)\) "
_PREFIX = re.compile(rf"{_FROM_AN_ACTOR}(?:\[rank\d+\]: )?", re.M)
_IN_A_CLEAN_UP = re.compile(r"^Exception ignored.*\nTraceback.*\n(?:  .*\n)*.*", re.M)
_ENGINE_CRASH = "Scheduler hit an exception"
_ERROR = re.compile(
    r"^(?:[\w.]*(?:Error|Exception)\b|\S+\.py: error:).*(?:\n  (?!File )\S.*)*", re.M
)
_TRACEBACK_START = re.compile(r"Traceback \(most recent call last\)|ray::")
_FRAME = re.compile(r'^  File "(.+)", line (\d+), in (\S+)(?:\n    (\S.*))?', re.M)
_LIBRARY = re.compile(r"^<|-packages/|/lib/python3|/megatron/|/specroll/rehearsal/|\.pyx$")
_LONGEST = 1000


def _place(frame: re.Match[str]) -> str:
    file, line, function, source = frame.groups()
    return f"{file}:{line}, in {function}{f': {source}' if source else ''}"


def _places(before_error: str) -> list[str]:
    """Returns the last frame of an error's traceback, and the last one outside any library."""
    traceback = _TRACEBACK_START.split(_ERROR.split(before_error)[-1])[-1]
    if not (frames := list(_FRAME.finditer(traceback))):
        return []
    lines = [f"Raised at {_place(frames[-1])}"]
    own = [frame for frame in frames if not _LIBRARY.search(frame[1])]
    if own and own[-1] is not frames[-1]:
        lines.append(f"Called from {_place(own[-1])}")
    return lines


def _errors(text: str) -> list[re.Match[str]]:
    return list(_ERROR.finditer(_IN_A_CLEAN_UP.sub("", text)))


def cause_in(log: str) -> list[str]:
    """Returns lines about an engine's own error, or else the driver's last, or else any last one.

    The actors go on printing while they are torn down, so their last error is rarely the cause.
    """
    log = _COLOUR.sub("", log)
    everyone, driver = _PREFIX.sub("", log), re.sub(rf"(?m){_FROM_AN_ACTOR}.*\n", "", log)
    if errors := _errors(everyone.partition(_ENGINE_CRASH)[2]):
        label, error = "An engine's error", errors[0]
    elif errors := _errors(driver) or _errors(everyone):
        label, error = "Its last error", errors[-1]
    else:
        return []
    return [f"{label}: {masked(error[0], _LONGEST)}", *_places(error.string[: error.start()])]
