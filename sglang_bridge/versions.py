"""How the SGLang that is installed here differs from others."""

from dataclasses import dataclass
from functools import cache
from importlib.metadata import version

from packaging.version import Version

TESTED = "0.5.15.post1, 0.5.23 or 1.0.1"


@dataclass(frozen=True)
class Traits:
    has_cpu_speculation: bool
    """Without it, the CPU engine needs `cpu.backport`."""
    flushes_while_paused: bool
    """Without it, a request that waits out a pause makes the cache flush kill the engine."""
    needs_admin_key: bool
    """Control routes answer 403 on an engine that has none."""


@cache
def installed() -> Traits:
    release = Version(version("sglang")).release
    return Traits(
        has_cpu_speculation=release >= (0, 5, 23),
        flushes_while_paused=release >= (0, 5, 23),
        needs_admin_key=release >= (1,),
    )
