"""Parses the `specroll` key of slime's custom config, and checks it against slime's flags."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from draft import OnlineSettings
from rollout import RolloutSettings
from sglang_bridge.engine_status import is_eagle3
from specroll.config import MonitorSettings, Section, validated
from specroll.errors import ConfigError

KEY = "specroll"
HOOKS = {
    "rollout_function_path": "specroll.slime.generate_rollout",
    "custom_generate_function_path": "specroll.slime.generate",
    "custom_megatron_init_path": "specroll.slime.init",
    "custom_megatron_before_log_prob_hook_path": "specroll.slime.before_log_prob",
    "custom_megatron_before_train_step_hook_path": "specroll.slime.before_train_step",
}
ROLLOUT, GENERATE, INIT, LOG_PROB, TRAIN_STEP = HOOKS
_SET_BY_SLIME = {
    "samples_per_prompt": "--n-samples-per-prompt",
    "temperature": "--rollout-temperature",
    "max_response_tokens": "--rollout-max-response-len",
    "max_context_tokens": "--rollout-max-context-len",
    "chat_template_kwargs": "--apply-chat-template-kwargs",
    "episodes_per_engine": "--sglang-server-concurrency",
    "workers": "slime's own rollout manager",
}
_UNSUPPORTED_WITH_TOOLS = (
    "allgather_cp",
    "multimodal_keys",
    "overlap_moe_expert_parallel_comm",
    "rollout_stop",
    "rollout_stop_token_ids",
    "use_rollout_routing_replay",
)


class SlimeDraftSettings(OnlineSettings, frozen=True):
    """The `specroll.draft` section: the starting draft and its online training."""

    path: str | None = None


class SlimeEngineSettings(Section, frozen=True):
    """The `specroll.engine` section, which `specroll slime-args` turns into SGLang flags."""

    draft_steps: PositiveInt = 3
    max_running_requests: PositiveInt = 256


class Chain(Section, frozen=True):
    """The user's functions for the hook flags that specroll occupies, as dotted paths."""

    rollout_function: str = "slime.rollout.sglang_rollout.generate_rollout"
    eval_function: str | None = None
    init: str | None = None
    before_log_prob: str | None = None
    before_train_step: str | None = None


class SlimeSettings(Section, frozen=True):
    """All settings under the `specroll` key. docs/slime.md describes each one."""

    model: str | None = None
    engine: SlimeEngineSettings = SlimeEngineSettings()
    draft: SlimeDraftSettings = SlimeDraftSettings()
    tools: tuple[str, ...] = ()
    rollout: RolloutSettings = RolloutSettings()
    monitor: MonitorSettings = MonitorSettings()
    verify_target_every: NonNegativeInt = 10
    out: str | None = None
    chain: Chain = Chain()

    @property
    def shapes_turns(self) -> bool:
        """Whether tools or rollout settings are given, which need specroll's generate function."""
        return bool(self.tools or self.rollout.model_fields_set)


def parse_settings(raw: Any) -> SlimeSettings:
    """Validates the value of the `specroll` key, and rejects settings that belong to slime."""
    settings = validated(SlimeSettings, {} if raw is None else raw, f" under `{KEY}`")
    if taken := sorted(settings.rollout.model_fields_set & _SET_BY_SLIME.keys()):
        raise ConfigError(f"Remove {KEY}.rollout.{taken[0]}: {_SET_BY_SLIME[taken[0]]} sets that.")
    if recursive := [
        path for path in settings.chain.model_dump().values() if path in HOOKS.values()
    ]:
        raise ConfigError(f"Remove {recursive[0]} from {KEY}.chain, or it would call itself.")
    return settings


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def uses(args: Namespace, hook: str) -> bool:
    """Returns whether slime's flag `hook` names specroll's function."""
    return bool(getattr(args, hook, None) == HOOKS[hook])


def has_eagle3(args: Namespace) -> bool:
    return str(args.sglang_speculative_algorithm).upper() == "EAGLE3"


def trains_draft(args: Namespace, settings: SlimeSettings) -> bool:
    return has_eagle3(args) and uses(args, TRAIN_STEP) and settings.draft.time_share > 0


def _conflicts(args: Namespace, settings: SlimeSettings) -> Iterator[str]:
    """Yields a message, with its fix, for each conflict between the settings and slime's flags."""

    def is_set(name: str) -> bool:
        return bool(getattr(args, name, None))

    def needs(reason: str, *hooks: str) -> Iterator[str]:
        for hook in (hook for hook in hooks if not uses(args, hook)):
            yield f"{reason} needs {flag(hook)} {HOOKS[hook]}. Your own goes under {KEY}.chain"

    def rules_out(reason: str, *names: str) -> Iterator[str]:
        yield from (f"{reason} cannot work with {flag(n)}. Remove it" for n in names if is_set(n))

    draft = getattr(args, "sglang_speculative_draft_model_path", None)
    if not is_set("sglang_speculative_algorithm"):
        yield "Add --sglang-speculative-algorithm, which slime needs with external engines too"
        return
    if not has_eagle3(args) and draft and is_eagle3(draft):
        yield "This draft needs --sglang-speculative-algorithm EAGLE3"
    if has_eagle3(args) and not draft:
        yield "Add --sglang-speculative-draft-model-path, with external engines too"
    for name in (
        "sglang_speculative_accept_threshold_single",
        "sglang_speculative_accept_threshold_acc",
    ):
        if (threshold := getattr(args, name, None)) is not None and threshold < 1:
            yield f"{flag(name)} below 1 changes what is sampled. Remove it"
    if "fully_async" in settings.chain.rollout_function:
        yield f"A fully asynchronous rollout has no moment between rollouts. Change {KEY}.chain"
    if uses(args, ROLLOUT) and getattr(args, "eval_function_path", None) not in (
        None,
        HOOKS[ROLLOUT],
    ):
        yield f"--eval-function-path would bypass the checks. Move it to {KEY}.chain.eval_function"
    if uses(args, TRAIN_STEP):
        yield from needs("The train-step hook", ROLLOUT)
    if trains_draft(args, settings):
        yield from needs("Training the draft", INIT)
        reason = f"Training the draft (unless {KEY}.draft.time_share is 0)"
        yield from rules_out(
            reason, "release_train", "allgather_cp", "overlap_moe_expert_parallel_comm"
        )
        if (getattr(args, "sglang_speculative_eagle_topk", None) or 1) != 1:
            yield "The draft is trained for a chain. Set --sglang-speculative-eagle-topk 1"
    if uses(args, GENERATE):
        yield from needs("Scoring constrained tokens", ROLLOUT, LOG_PROB, TRAIN_STEP)
        yield from rules_out(HOOKS[GENERATE], *_UNSUPPORTED_WITH_TOOLS)
    elif settings.shapes_turns:
        yield f"{KEY}.tools and {KEY}.rollout need {flag(GENERATE)} {HOOKS[GENERATE]}"


def settings_in(args: Namespace) -> SlimeSettings:
    """Returns the settings in slime's `args`, or raises `ConfigError` if its flags conflict."""
    settings = parse_settings(getattr(args, KEY, None))
    if conflicts := list(_conflicts(args, settings)):
        raise ConfigError(
            "\n  ".join(["specroll cannot run with these flags:", *(f"{c}." for c in conflicts)])
        )
    return settings
