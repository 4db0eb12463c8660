"""Digests the weights over many short requests, between which generation goes on."""

import time
from collections.abc import Collection
from itertools import chain
from typing import Any

from sglang_bridge.plugin import models, ranks
from sglang_bridge.protocol import Digests, Role, WeightDigests

_SLICE_S = 0.02
_MAX_SCANS = 8  # a client that dies leaves its scan behind


class _Scan:
    """One client's pass over this rank's weights."""

    def __init__(self, manager: Any, roles: Collection[Role]) -> None:
        self.is_torn = False
        self.found = {role: Digests(shards=[], opaque={}) for role in roles}
        steps = [models.one(manager, role).digest_gradually(self.found[role]) for role in roles]
        self._steps = chain(*steps)

    def advance(self) -> bool:
        """Works for one slice of time, and returns whether the scan is complete."""
        deadline = time.perf_counter() + _SLICE_S
        return not any(time.perf_counter() > deadline for _ in self._steps)


_scans: dict[str, _Scan] = {}


def on_write() -> None:
    """Records that the weights are changing, so that no scan reports a mix of two models."""
    for scan in _scans.values():
        scan.is_torn = True


def advance(manager: Any, name: str, roles: Collection[Role]) -> WeightDigests:
    """Starts or continues the scan `name`. The reply is partial until all ranks have finished."""
    models.require_awake(manager)
    scan = _scans.pop(name, None) or _Scan(manager, roles)
    if scan.is_torn:  # the engine is paused for that write, so a stall costs nothing
        return models.weight_digests(manager, roles)
    if all(ranks.gather(ranks.run_on_all_ranks(scan.advance))):
        return models.weight_digests(manager, roles, scan.found)
    if len(_scans) >= _MAX_SCANS:
        del _scans[next(iter(_scans))]
    _scans[name] = scan
    return WeightDigests(roles={}, unverified=[], in_mid_push=False, is_partial=True)
