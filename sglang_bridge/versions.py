"""Describes how the supported versions of SGLang differ."""

from dataclasses import dataclass
from functools import cache
from importlib.metadata import version

from packaging.version import InvalidVersion, Version

from sglang_bridge.errors import EngineError

MINIMUM = "0.5.15"
TESTED = "0.5.15.post1, 0.5.23 or 1.0.1"


@dataclass(frozen=True)
class Traits:
    """The features and quirks of one SGLang version that specroll depends on."""

    has_cpu_speculation: bool
    """Whether speculation runs on CPU. If not, the CPU engine needs `cpu.backport`."""
    flushes_while_paused: bool
    """Whether the cache can be flushed with requests waiting. If not, that kills the engine."""
    has_update_sessions: bool
    """Whether weight updates go between a begin and an end call, and select target or draft."""
    has_norm_before_fc: bool
    """Whether an EAGLE3 draft's `input_norm` is applied. If not, it is silently skipped."""
    guidance_knows_all_stops: bool
    """Whether llguidance ends a grammar with any stop token, and not only the tokenizer's."""
    guidance_takes_a_parser: bool
    """Whether llguidance can compile grammars on an engine with a reasoning parser."""
    parser_bars_calls: bool
    """Whether a reasoning parser masks the token that starts a tool call until reasoning ends."""
    needs_admin_key: bool
    """Whether control routes answer 403 on an engine that has no admin key."""
    has_control_groups: bool
    """Whether the ranks that handle a control request can be fewer than the whole TP group."""
    resolves_settings: bool = True
    """Whether settings are read from the runtime context, and `server_args` holds raw flags."""
    samples_reduced_drafts: bool = False
    """Whether rejection sampling works with a draft that has a reduced vocabulary."""
    returns_sampling_masks: bool = False
    """Whether a reply can list the tokens that top-p and top-k left at each position."""
    verifies_masked_logits: bool = False
    """Whether verification is given logits that the grammar has masked, in place of the mask."""
    has_post_verify_graphs: bool = False
    """Whether the choice of accepted tokens can be replayed from a CUDA graph."""

    @property
    def loading_module(self) -> str:
        """The module under `sglang.srt` that loads updated weights."""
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
        resolves_settings=release >= (0, 5, 23),
        samples_reduced_drafts=release >= (1, 0, 1),
        returns_sampling_masks=release >= (0, 5, 23),
        verifies_masked_logits=release >= (1,),
        has_post_verify_graphs=release >= (1,),
    )


@cache
def installed() -> Traits:
    """Looks up the traits of the SGLang that is installed in this environment.

    Returns:
        That version's traits.

    Raises:
        importlib.metadata.PackageNotFoundError: SGLang is not installed.
    """
    return _traits(Version(version("sglang")).release)


def of_engine(url: str, reported: str) -> Traits:
    """Looks up the traits of the SGLang version that an engine reports.

    Args:
        url: The engine's URL, for the error message.
        reported: The engine's version string.

    Returns:
        That version's traits.

    Raises:
        EngineError: The version is older than `MINIMUM`, or cannot be parsed.
    """
    try:
        release = Version(reported).release
    except InvalidVersion:
        release = ()
    if release < Version(MINIMUM).release:
        raise EngineError(
            f"{url} runs SGLang {reported}, and the minimum is {MINIMUM}. Install {TESTED} there."
        )
    return _traits(release)
