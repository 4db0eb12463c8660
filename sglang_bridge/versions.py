"""Describes how the supported versions of SGLang differ.

Forks carry later features under earlier numbers, so each trait is looked for in the source.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from packaging.version import InvalidVersion, Version
from pydantic import BaseModel

from sglang_bridge.errors import EngineError

MINIMUM = "0.5.15"
TESTED = "0.5.15.post1 to 1.0.1"
INFO_KEY = "specroll_traits"
"""The field of `/server_info` in which the plugin lists its engine's traits."""

_UPDATER = "managers/scheduler_components/weight_updater.py"
_GUIDANCE = "constrained/llguidance_backend.py"
_TOP_P, _TOP_P_HELPER = "layers/utils/top_p.py", "def _top_p_keep_mask_sorted("
_CPU_ATTENTION = "layers/attention/intel_amx_backend.py"
_EAGLE = "speculative/eagle_utils.py"


@dataclass(frozen=True)
class Mark:
    """A `text` in a `file` under `sglang/srt`, which stock releases have `since` a version."""

    since: str | None
    file: str
    text: str

    def is_in(self, package: Path) -> bool:
        file = package / "srt" / self.file
        return file.is_file() and self.text.encode() in file.read_bytes()

    def is_due(self, release: Version) -> bool:
        return self.since is not None and release >= Version(self.since)


class Traits(BaseModel, frozen=True):
    """The features and quirks of one SGLang that specroll depends on."""

    has_cpu_speculation: Annotated[bool, Mark("0.5.16", "speculative/draft_utils.py", "intel_amx")]
    """Whether speculation runs on CPU. If not, the CPU engine needs `cpu.backport`."""
    has_runner_components: Annotated[
        bool, Mark("0.5.16", "model_executor/model_runner.py", "model_runner_components.")
    ]
    """Whether updated weights are loaded by a component of the model runner."""
    guidance_knows_all_stops: Annotated[bool, Mark("0.5.16", _GUIDANCE, "eos_token_ids")]
    """Whether llguidance ends a grammar with any stop token, and not only the tokenizer's."""
    has_norm_before_fc: Annotated[bool, Mark("0.5.17", "models/llama_eagle3.py", ".input_norm")]
    """Whether an EAGLE3 draft's `input_norm` is applied. If not, it is silently skipped."""
    has_config_bags: Annotated[bool, Mark("0.5.17", "runtime_context.py", "def get_spec(")]
    """Whether the resolved speculation flags are in the runtime context, not in `server_args`."""
    masks_on_cpu: Annotated[bool, Mark("0.5.18", "constrained/xgrammar_backend.py", '== "cpu"')]
    """Whether xgrammar's masks can be applied on a CPU."""
    has_spec_log_probs: Annotated[
        bool, Mark("0.5.18", "layers/logprob_processor.py", "def compute_spec_logprobs(")
    ]
    """Whether a verify step's log-probs come from a function of that name."""
    pads_cpu_batches: Annotated[
        bool, Mark("0.5.19", "model_executor/forward_batch_info.py", "get_cpu_graph_seq_len_fill")
    ]
    """Whether DP attention can pad a batch on a CPU."""
    records_weight_versions: Annotated[
        bool, Mark("0.5.19", _UPDATER, "def record_weight_version_after_update(")
    ]
    """Whether the scheduler must be told of a new weight version, to label tokens with it."""
    cpu_attention_sees_drafts: Annotated[
        bool, Mark("0.5.19", _CPU_ATTENTION, "self.forward_metadata\n        if seq_lens.dtype")
    ]
    """Whether the CPU's attention counts draft tokens. If not, speculation changes the output."""
    cpu_attention_takes_scales: Annotated[bool, Mark("0.5.20", _CPU_ATTENTION, "key_scale")]
    """Whether the CPU's attention ops are given the scales of a quantised cache."""
    flushes_while_paused: Annotated[
        bool, Mark("0.5.21", "managers/scheduler.py", "is_fully_idle(ignore_waiting=")
    ]
    """Whether the cache can be flushed with requests waiting. If not, that kills the engine."""
    has_update_sessions: Annotated[bool, Mark("0.5.21", _UPDATER, "def begin_weight_update(")]
    """Whether weight updates go between a begin and an end call, and select target or draft."""
    takes_proposals: Annotated[bool, Mark("0.5.21", _EAGLE, "def _verify_uses_greedy(")]
    """Whether the plugin can draft a chain's tokens, for lookup and for rejection sampling."""
    resolves_settings: Annotated[bool, Mark("0.5.22", "runtime_context.py", "num_dp_ranks")]
    """Whether `dp_size` is read from the runtime context, and leaves out DP attention's ranks."""
    verifies_blocks: Annotated[bool, Mark("0.5.22", _EAGLE, "use_block_verification")]
    """Whether a GPU's rejection sampling can judge a chain as a whole."""
    returns_sampling_masks: Annotated[
        bool,
        Mark("0.5.22", "speculative/spec_sampling_mask.py", "validate_spec_sampling_mask_request"),
    ]
    """Whether a reply can list the tokens that top-p and top-k left at each position."""
    guidance_takes_a_parser: Annotated[bool, Mark("1.0", _GUIDANCE, "def set_token_filter(")]
    """Whether llguidance can compile grammars on an engine with a reasoning parser."""
    parser_bars_calls: Annotated[
        bool, Mark("1.0", "constrained/reasoner_grammar_backend.py", "tool_start_ids")
    ]
    """Whether a reasoning parser masks the token that starts a tool call until reasoning ends."""
    needs_admin_key: Annotated[bool, Mark("1.0", "utils/auth.py", "ADMIN_API_KEY_MISSING")]
    """Whether control routes answer 403 on an engine that has no admin key."""
    has_control_groups: Annotated[
        bool, Mark("1.0", "distributed/communication_op.py", "control_request_all_gather_object")
    ]
    """Whether the ranks that handle a control request can be fewer than the whole TP group."""
    verifies_masked_logits: Annotated[bool, Mark("1.0", _EAGLE, "gather_vocab_shard")]
    """Whether verification is given logits that the grammar has masked, in place of the mask."""
    has_post_verify_graphs: Annotated[
        bool, Mark("1.0", "speculative/eagle_post_verify_graphs.py", "EaglePostVerifyGraphs")
    ]
    """Whether the choice of accepted tokens can be replayed from a CUDA graph."""
    has_megakernel: Annotated[
        bool, Mark("1.0", "speculative/eagle_megakernel.py", "megakernel_enabled")
    ]
    """Whether a flag can put one kernel in the place of a draft's passes."""
    honours_any_seed: Annotated[
        bool, Mark("1.0", "sampling/sampling_params_pool.py", "def _any_row_with_seed(")
    ]
    """Whether a request's seed counts without deterministic inference."""
    has_schedule_planner: Annotated[
        bool, Mark("1.0", "managers/schedule_policies/planner.py", "def calc_priority(")
    ]
    """Whether the waiting queue's order is returned by a planner, and not sorted in place."""
    has_pause_state: Annotated[bool, Mark("1.0", "managers/scheduler.py", "pause_state.paused")]
    """Whether a scheduler keeps its pause in an object, and not in a flag of its own."""
    has_platform_updates: Annotated[bool, Mark("1.0.1", _UPDATER, "def plugin_weight_update(")]
    """Whether a platform's own transport can update weights, through a route of its own."""
    flags_open_sessions: Annotated[bool, Mark(None, _UPDATER, "_weight_update_in_progress")]
    """Whether an open update session is a flag, as in miles' fork, and not an object."""
    has_post_process_route: Annotated[bool, Mark(None, _UPDATER, "def post_process_weights(")]
    """Whether a client asks for quantised weights to be repacked, as under slime's patch."""
    replays_top_p_in_logprob: Annotated[bool, Mark(None, "layers/utils/logprob.py", _TOP_P_HELPER)]
    """Whether slime's patch for 0.5.15 reports top-p's supports."""
    has_top_p_module: Annotated[bool, Mark(None, _TOP_P, _TOP_P_HELPER)]
    """Whether its later patch does, from a module of its own."""
    returns_top_p_log_probs: Annotated[bool, Mark(None, _TOP_P, "def attach_top_p_log_probs(")]
    """Whether that patch can report the log-probs of a whole support too."""

    @property
    def loading_module(self) -> str:
        """The module under `sglang.srt` that loads updated weights."""
        if self.has_runner_components:
            return "model_executor.model_runner_components.weight_updater"
        return "model_executor.model_runner"


def traits_where(holds: Callable[[Mark], bool]) -> Traits:
    """Returns the traits for whose marks `holds` is true."""
    return Traits(**{name: holds(field.metadata[0]) for name, field in Traits.model_fields.items()})


def installed_package() -> Path:
    """Returns the folder of the SGLang that would be imported, without importing it."""
    spec = find_spec("sglang")
    if spec is None or spec.origin is None:
        raise PackageNotFoundError("sglang")
    return Path(spec.origin).parent


@cache
def installed() -> Traits:
    """Returns the traits that the source of the installed SGLang shows.

    Those that its version implies count too, since a later release may move the code.

    Raises:
        importlib.metadata.PackageNotFoundError: SGLang is not installed.
    """
    package, release = installed_package(), Version(version("sglang"))
    return traits_where(lambda mark: mark.is_due(release) or mark.is_in(package))


def takes_proposals() -> bool:
    """Returns that trait of the installed SGLang. With none, engines are taken to be recent."""
    try:
        return installed().takes_proposals
    except PackageNotFoundError:
        return True


def require_supported(url: str, reported: str) -> Version:
    """Returns the version that an engine reports, or raises `EngineError` if it is too old."""
    try:
        release = Version(reported)
    except InvalidVersion:
        release = Version("0")
    if release.release < Version(MINIMUM).release:
        raise EngineError(
            f"{url} runs SGLang {reported}, and the minimum is {MINIMUM}. Install a version from "
            f"{TESTED} there."
        )
    return release
