"""Parses the name of a model or draft: a folder, or a hub name with an optional `@revision`."""

import os
import re

_WITH_REVISION = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)@(\S+)")


def split_revision(name: str) -> tuple[str, str | None]:
    """Splits `org/model@revision` in two. A folder has no revision, even with `@` in its name."""
    found = None if os.path.isdir(name) else _WITH_REVISION.fullmatch(name)
    return (found[1], found[2]) if found else (name, None)


def is_commit(revision: str | None) -> bool:
    """Returns whether `revision` is a commit's full hash, which unlike a branch cannot move."""
    return bool(revision and re.fullmatch("[0-9a-f]{40}", revision))
