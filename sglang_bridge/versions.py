"""How versions of SGLang differ."""

from dataclasses import dataclass
from functools import cache
from importlib.metadata import version

from packaging.version import InvalidVersion, Version

from sglang_bridge.errors import EngineError

MINIMUM = "0.5.15"
TESTED = "0.5.15.post1, 0.5.23 or 1.0.1"


@dataclass(frozen=True)
class Traits:
    has_cpu_speculation: bool
    """Without it, the CPU engine needs `cpu.backport`."""
    flushes_while_paused: bool
    """Without it, a request that waits out a pause makes the cache flush kill the engine."""
    has_update_sessions: bool
    """Pushes go between a begin and an end, and have a `selector` for target or draft."""
    has_norm_before_fc: bool
    """Without it, an EAGLE3 draft's `input_norm` is silently skipped."""
    guidance_knows_all_stops: bool
    """Without it, llguidance ends a grammar only with the tokenizer's own stop token."""
    guidance_takes_a_parser: bool
    """Without it, llguidance compiles no grammar on an engine with a reasoning parser."""
    parser_bars_calls: bool
    """A reasoning parser masks the token that would start a tool call before reasoning ends."""
    needs_admin_key: bool
    """Control routes answer 403 on an engine that has none."""
    has_control_groups: bool
    """The ranks that handle a control request together need not be the whole TP group."""

    @property
    def loading_module(self) -> str:
        if self.has_update_sessions:
            return "model_executor.model_runner_components.weight_updater"
        return "model_executor.model_runner"


def _traits(release: tuple[int, ...]) -> Traits:
    return Traits(
        has_cpu_speculation=release >= (0, 5, 23),
        flushes_while_paused=release >= (0, 5, 23),
        has_update_sessions=release >= (0, 5, 23),
        has_norm_before_fc=release >= (0, 5, 23),
        guidance_knows_all_stops=release >= (0, 5, 23),
        guidance_takes_a_parser=release >= (1,),
        parser_bars_calls=release >= (1,),
        needs_admin_key=release >= (1,),
        has_control_groups=release >= (1,),
    )


@cache
def installed() -> Traits:
    return _traits(Version(version("sglang")).release)


def of_engine(url: str, reported: str) -> Traits:
    try:
        release = Version(reported).release
    except InvalidVersion:
        release = ()
    if release < Version(MINIMUM).release:
        raise EngineError(
            f"{url} runs SGLang {reported}, and the minimum is {MINIMUM}. Install {TESTED} there."
        )
    return _traits(release)
