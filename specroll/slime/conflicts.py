"""Checks specroll's settings against slime's flags."""

from argparse import Namespace
from collections.abc import Iterable, Iterator

from draft.kinds import trained_kind
from sglang_bridge.engine_status import algorithm_for
from sglang_bridge.lossy_flags import lossy_flag
from specroll.errors import ConfigError
from specroll.slime.deployment import is_disaggregated, policy_model
from specroll.slime.framework import never_rests, stores_samples
from specroll.slime.settings import (
    GENERATE,
    HOOKS,
    INIT,
    KEY,
    LOG_PROB,
    POST_PROCESS,
    POST_PROCESS_HOOK,
    ROLLOUT,
    TRAIN_STEP,
    SlimeSettings,
    constrains,
    flag,
    has_engines,
    parse_settings,
    trained_kind_in,
    trains_draft,
    uses,
)

_OTHER_LAYOUTS = ("allgather_cp", "overlap_moe_expert_parallel_comm")
_UNSUPPORTED_WITH_TRAINING = ("release_train", *_OTHER_LAYOUTS)
_UNSUPPORTED_WITH_TOOLS = (
    *_OTHER_LAYOUTS,
    "multimodal_keys",
    "use_score_centering",
    # The others are miles'.
    "chat_template_path",
    "eval_num_gpus",
    "recompute_logprobs_via_prefill",
    "use_rollout_indexer_replay",
)
_DISAGGREGATION = "separate engines for prefill and decode"


def _given(args: Namespace, names: Iterable[str]) -> list[str]:
    return [flag(name) for name in names if getattr(args, name, None)]


def obstacles_to_training(args: Namespace) -> list[str]:
    """Returns slime's flags that keep a draft from being trained."""
    return _given(args, _UNSUPPORTED_WITH_TRAINING)


def has_other_layout(args: Namespace) -> bool:
    """Returns whether a forward hook could not tell which logits are a sample's."""
    return bool(_given(args, _OTHER_LAYOUTS))


def trains_adapters(args: Namespace) -> bool:
    return bool(_given(args, ("lora_rank", "lora_adapter_path")))


def obstacle_to_trainer_hooks(args: Namespace) -> str | None:
    """Returns why specroll can only watch the engines of a run of miles, if that is so."""
    given = vars(args)
    has_cells = given.get("indep_dp") or "train" in (given.get("ft_components") or ())
    reasons = {
        "--train-backend fsdp calls no Megatron hook": given.get("train_backend") == "fsdp",
        "--skip-actor-forward-only allows no train-step hook": given.get("skip_actor_forward_only"),
        "--lora-rank trains adapters, which specroll does not read": trains_adapters(args),
        "--indep-dp and --ft-components train split the trainer into separate groups": has_cells,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _speculation_conflicts(args: Namespace) -> Iterator[str]:
    draft = getattr(args, "sglang_speculative_draft_model_path", None)
    wanted = algorithm_for(draft) if draft else None
    if wanted and trained_kind(wanted) != trained_kind_in(args):
        yield f"This draft needs --sglang-speculative-algorithm {wanted}"
    if trained_kind_in(args) and not draft:
        yield "Add --sglang-speculative-draft-model-path, with external engines too"


def _hook_conflicts(args: Namespace, settings: SlimeSettings) -> Iterator[str]:
    def needs(reason: str, *hooks: str) -> Iterator[str]:
        for hook in (hook for hook in hooks if not uses(args, hook)):
            yield f"{reason} needs {flag(hook)} {HOOKS[hook]}. Your own goes under {KEY}.chain"

    if uses(args, TRAIN_STEP):
        yield from needs("The train-step hook", ROLLOUT)
    if settings.agent:
        yield from _agent_conflicts(args)
    if trains_draft(args, settings):
        yield from needs("Training the draft", INIT)
        reason = f"Training the draft (unless {KEY}.draft.time_share is 0)"
        for given in obstacles_to_training(args):
            yield f"{reason} cannot work with {given}. Remove it"
    if constrains(args, settings) and (obstacle := obstacle_to_trainer_hooks(args)):
        yield f"Tool calls need specroll's trainer hooks, but {obstacle}. Remove that, or the tools"
    elif constrains(args, settings):
        yield from needs("Scoring constrained tokens", ROLLOUT, LOG_PROB, TRAIN_STEP)
        for given in _given(args, _UNSUPPORTED_WITH_TOOLS):
            yield f"{HOOKS[GENERATE]} cannot work with {given}. Remove it"
        if stores_samples(args) and never_rests(args, settings.chain):
            yield (
                "With --rollout-data-transport straw, a fully asynchronous rollout generates in "
                "processes that specroll's tools cannot run in. Remove that flag"
            )
    elif settings.shapes_turns:
        yield f"{KEY}.tools and {KEY}.rollout need {flag(GENERATE)} {HOOKS[GENERATE]}"


def _agent_conflicts(args: Namespace) -> Iterator[str]:
    reason = f"An episode of {KEY}.agent may be several samples, so"
    if getattr(args, POST_PROCESS, None) != POST_PROCESS_HOOK:
        needed = f"{flag(POST_PROCESS)} {POST_PROCESS_HOOK}"
        yield f"{reason} it needs {needed}. Your own goes under {KEY}.chain"
    for given in _given(args, ["log_passrate"]):
        yield f"{reason} slime would fail in {given}. Remove it"


def unreachable_ranks(args: Namespace) -> str | None:
    """Returns the flag by which only some of an engine's ranks answer specroll, with the fix."""
    for group in policy_model(args).engine_groups:
        has_dp = (group.setting(args, "dp_size") or 1) > 1
        if has_dp and not group.setting(args, "enable_dp_attention"):
            return "--sglang-dp-size alone. Add --sglang-enable-dp-attention, or run more engines"
        if group.setting(args, "enable_dp_attention_local_control_broadcast"):
            return "--sglang-enable-dp-attention-local-control-broadcast. Remove it"
    return None


def _lossy_setting(args: Namespace) -> str | None:
    for group in policy_model(args).engine_groups:
        for name in ("speculative_accept_threshold_single", "speculative_accept_threshold_acc"):
            given = f"{flag(f'sglang_{name}')}={group.setting(args, name)}"
            if problem := lossy_flag([given], "--sglang-"):
                return f"{problem}, also from --sglang-config" if group.overrides else problem
    return None


def _deployment_conflicts(args: Namespace, settings: SlimeSettings) -> Iterator[str]:
    if problem := _lossy_setting(args):
        yield problem
    if any((g.setting(args, "pp_size") or 1) > 1 for g in policy_model(args).engine_groups):
        yield "No engine with --sglang-pp-size can be verified. Remove it, and run more engines"
    if not is_disaggregated(args):
        if trained_kind_in(args) and (obstacle := unreachable_ranks(args)):
            yield f"A draft cannot be synced with {obstacle}"
        return
    if constrains(args, settings):
        yield (
            f"Tool calls cannot work with {_DISAGGREGATION}, because their router drops the "
            "grammar. Remove --prefill-num-servers, or those worker types from --sglang-config"
        )
    if trains_draft(args, settings):
        yield f"No draft is pushed to {_DISAGGREGATION}. Set {KEY}.draft.time_share to 0"


def _raise_for(conflicts: Iterable[str]) -> None:
    if lines := [f"{conflict}." for conflict in conflicts]:
        raise ConfigError("\n  ".join(["specroll cannot run with these flags:", *lines]))


def settings_in(args: Namespace) -> SlimeSettings:
    """Returns the settings in slime's `args`, or raises `ConfigError` if its flags conflict."""
    settings = parse_settings(getattr(args, KEY, None))
    if not has_engines(args):
        return settings
    if not getattr(args, "sglang_speculative_algorithm", None) and settings.draft.kind != "none":
        advice = f"which external engines need too. Or set {KEY}.draft.kind to none"
        _raise_for([f"Add --sglang-speculative-algorithm, {advice}"])
    _raise_for([*_speculation_conflicts(args), *_hook_conflicts(args, settings)])
    if not getattr(args, "sglang_config", None):  # a trainer's host may not have that file
        check_deployment(args, settings)
    return settings


def check_deployment(args: Namespace, settings: SlimeSettings) -> None:
    """Raises `ConfigError` if specroll cannot serve the engines that slime would start."""
    _raise_for(_deployment_conflicts(args, settings))
