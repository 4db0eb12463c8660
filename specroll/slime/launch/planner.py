"""Decides what a slime run gets from specroll, and merges the flags for that into its command."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from draft import DraftError
from draft.accept import REJECTION
from draft.base import DraftKind, TrainedKind
from draft.drafting import Drafting
from draft.kinds import KINDS, MTP, NONE, kind_to_train
from specroll.config.settings import DraftSettings
from specroll.errors import ConfigError
from specroll.hub import CONFIG_ONLY, DRAFT_FILES, local_folder
from specroll.model_support import obstacle_to_loading, refuse_own_code, require_kind, served_dtype
from specroll.slime.conflicts import (
    check_deployment,
    obstacle_to_trainer_hooks,
    obstacles_to_training,
    settings_in,
)
from specroll.slime.deployment import is_disaggregated
from specroll.slime.launch import sglang_limits
from specroll.slime.launch.command import SlimeCommand
from specroll.slime.launch.config_files import cache_folder, fingerprint, merge_configs
from specroll.slime.launch.depth import deepen_if_adaptive, plan_adaptive_steps
from specroll.slime.launch.hook_flags import chain_hooks, disagreement
from specroll.slime.launch.miles import is_miles
from specroll.slime.launch.plan import ALGORITHM, DRAFT, STEPS, TOKENS, TOPK, Plan
from specroll.slime.settings import KEY, flag, has_engines, has_mtp, trained_kind_in
from specroll_core.target_folder import TargetFolder

_REJECTION = "sglang_speculative_use_rejection_sampling"
_DETERMINISTIC = "sglang_enable_deterministic_inference"
_DRAFT_BACKEND = "sglang_speculative_draft_attention_backend"
_DTYPE, _PARSER = "sglang_dtype", "sglang_reasoning_parser"


def _choose_model(plan: Plan) -> None:
    command, model = plan.command, plan.settings.model
    for name in ("hf_checkpoint", DRAFT):
        if "://" in str(command.get(name)):  # which may hold a key, so it is not repeated
            raise ConfigError(f"{flag(name)} takes a folder or a hub name. Download the address.")
    given = command.get("hf_checkpoint") or model
    if not given:
        raise ConfigError(f"Give slime --hf-checkpoint, or set {KEY}.model.")
    if model and os.path.realpath(model) != os.path.realpath(given):
        plan.notes.append(f"The model is that of --hf-checkpoint, and {KEY}.model is not used.")
    is_pinned = "@" in given and not Path(given).is_dir()  # slime knows no NAME@REVISION
    if is_pinned or not command.get("hf_checkpoint"):
        command.set("hf_checkpoint", local_folder(given))


def _given_draft(plan: Plan) -> Path | None:
    """Returns the folder of the draft that the config or the command names."""
    ours, theirs = plan.settings.draft.path, plan.command.get(DRAFT)
    folders = {local_folder(name, DRAFT_FILES) for name in (ours, theirs) if name}
    if len(folders) > 1:
        raise disagreement("draft.path", ours, DRAFT, theirs)
    if ours and not theirs:
        refuse_own_code(*folders)
    return next(iter(folders), None)


def _freeze_if_necessary(plan: Plan) -> None:
    args = plan.command.namespace()
    if plan.settings.draft.time_share == 0:
        plan.frozen_because = f"{KEY}.draft.time_share is 0"
    elif obstacle := obstacle_to_trainer_hooks(args):
        plan.frozen_because = obstacle
    elif is_disaggregated(args):
        plan.frozen_because = "prefill and decode run on separate engines"
    elif obstacles := obstacles_to_training(args):
        plan.frozen_because = f"training it cannot work with {obstacles[0]}"
    if plan.frozen_because:
        plan.section("draft")["time_share"] = 0


def _obstacle_to_reading_head(target: TargetFolder) -> str | None:
    """Returns why an untrained draft cannot copy the target's head, as far as this host sees."""
    if target.has_only_pickles:
        return "the model's weights are not in safetensors files"
    try:
        dtype = target.head.dtype if target.has_weights else torch.float32
    except DraftError as error:
        return f"the model's head is not found ({str(error).rstrip('.')})"
    is_plain = dtype.is_floating_point and dtype.itemsize > 1
    return None if is_plain else "the model's head is quantised"


def _why_no_draft_can_be_learnt(plan: Plan) -> str | None:
    if reason := plan.kind.obstacle(plan.target()) or plan.frozen_because:
        return reason
    try:
        config = plan.untrained_config()
    except DraftError:
        return "specroll cannot shape one like this model's layers"
    if obstacle := obstacle_to_loading(config.to_json()):
        return f"an engine could not load its config ({obstacle})"
    obstacle = sglang_limits.obstacle_to_splitting(plan.command.namespace(), config)
    return obstacle or _obstacle_to_reading_head(plan.target())


def _harm_of_an_untrained_draft(plan: Plan) -> str | None:
    """Returns why a user who has not asked for a draft should not get an untrained one."""
    args = plan.command.namespace()
    if given := sglang_limits.reproducibility_flag(args):
        return f"under {given}, a draft's rounding could still change what a seed samples"
    if given := sglang_limits.obstacle_to_drafting(args):
        return f"SGLang may refuse to start with a draft and {given}"
    obstacle = sglang_limits.obstacle_to_adaptive_steps(args)
    if obstacle and plan.settings.engine.adaptive_steps is not False:
        return (
            f"under {obstacle} they cannot pause drafting, so an untrained draft would slow every "
            "step until it has learnt"
        )
    return None


def _plan_untrained_draft(plan: Plan) -> Path:
    config = plan.untrained_config()
    name = fingerprint(f"{plan.command.get('hf_checkpoint')} {config}")
    plan.new_draft = plan.files_folder() / f"untrained-draft-{name}"
    plan.section("draft")["untrained"] = True
    return plan.new_draft


def _settle_drafting(plan: Plan, kind: DraftKind) -> Drafting:
    """Takes the command's own flags into the `engine` settings, and returns how engines draft."""
    command, engine = plan.command, plan.settings.engine
    from_command = {
        "draft_steps": STEPS,
        "draft_topk": TOPK,
        "rejection_sampling": _REJECTION,
        "max_running_requests": "sglang_max_running_requests",
    }
    if command.get(TOPK, engine.draft_topk) > 1:  # SGLang corrects a chain's count
        from_command["draft_tokens"] = TOKENS
    for setting, name in from_command.items():
        ours, theirs = getattr(engine, setting), command.get(name)
        if setting in engine.model_fields_set and ours is not None and theirs not in (None, ours):
            raise disagreement(f"engine.{setting}", ours, name, theirs)
        plan.section("engine")[setting] = theirs or ours
    settings, may_sample = plan.settings, sglang_limits.allow_rejection(command.namespace())
    drafting = settings.engine.drafting(kind, lookup=settings.draft.lookup, may_sample=may_sample)
    plan.section("engine")["rejection_sampling"] = drafting.rule == REJECTION
    return drafting


def _add_proposal_flags(plan: Plan) -> None:
    """Gives rule, lookup and adaptive steps to a command with its own flags for an MTP chain."""
    if has_mtp(plan.command.namespace()) and plan.command.get(TOPK) == 1:
        for name, value in MTP.proposal_args(_settle_drafting(plan, MTP)).items():
            plan.command.set(f"sglang_{name}", value)
        plan_adaptive_steps(plan, MTP)


def _add_engine_flags(plan: Plan, kind: DraftKind, draft: Path | None) -> None:
    """Adds SGLang's flags for a kind of draft, where the command lacks them."""
    args = kind.server_args(_settle_drafting(plan, kind), draft)
    command, engine = plan.command, plan.settings.engine
    args["max_running_requests"] = engine.max_running_requests
    if not any(name.startswith("sglang_cuda_graph") for name in command.names()):
        # A larger batch than this would run without a CUDA graph.
        args["cuda_graph_max_bs_decode"] = engine.max_running_requests
    for name, value in args.items():
        ours = f"sglang_{name}"
        if ours == DRAFT or ours not in command.names():  # their draft may be a hub name
            command.set(ours, value)
    if not draft:
        return
    engine.require_sglang_support()
    if command.get(_DTYPE, "auto") == "auto":
        # Left to SGLang, target and draft each get a dtype of their own, and the engine dies.
        command.set(_DTYPE, served_dtype(plan.target()))
    if sglang_limits.needs_own_attention_backend(command.namespace(), plan.target()):
        command.set(_DRAFT_BACKEND, command.get(_DRAFT_BACKEND, "triton"))  # which all GPUs run


def _plan_without_own_draft(plan: Plan, kind: DraftKind) -> None:
    command, algorithm = plan.command, plan.command.get(ALGORITHM)
    if algorithm and not (kind is MTP and has_mtp(command.namespace())):
        raise disagreement("draft.kind", kind.name, ALGORITHM, algorithm)
    plan.section("draft")["kind"] = kind.name
    if kind.algorithms and not algorithm:
        require_kind(kind.name, local_folder(command.get("hf_checkpoint"), CONFIG_ONLY))
        _add_engine_flags(plan, kind, None)
        plan_adaptive_steps(plan, kind)
    else:
        _add_proposal_flags(plan)


def _plan_seeds(plan: Plan) -> None:
    """Ties `engine.reproducible` to deterministic inference, without which slime sends no seeds."""
    command, engine = plan.command, plan.settings.engine
    if engine.reproducible:
        if command.get(_REJECTION):
            raise disagreement("engine.reproducible", True, _REJECTION, True)
        command.set(_DETERMINISTIC)
    elif sglang_limits.reproducibility_flag(command.namespace()):
        is_coupled = not (engine.rejection_sampling or command.get(_REJECTION))
        plan.section("engine")["reproducible"] = is_coupled


def _plan_speculation(plan: Plan) -> None:
    command, kind = plan.command, plan.settings.draft.kind
    if kind and not isinstance(KINDS[kind], TrainedKind):
        _plan_without_own_draft(plan, KINDS[kind])
        return
    algorithm, theirs = command.get(ALGORITHM), trained_kind_in(command.namespace())
    plan.kind = theirs if theirs and not kind else kind_to_train(kind)
    if algorithm and theirs is not plan.kind:
        if path := plan.settings.draft.path:
            raise disagreement("draft.path", f"the {plan.kind.title} {path}", ALGORITHM, algorithm)
        if kind:
            raise disagreement("draft.kind", kind, ALGORITHM, algorithm)
        _add_proposal_flags(plan)
        return
    _freeze_if_necessary(plan)
    draft = _given_draft(plan)
    if draft is None and command.get("rollout_external_engine_addrs"):
        raise ConfigError(
            f"Set {KEY}.draft.path to the draft that the external engines hold, or "
            f"{KEY}.draft.kind to none."
        )
    if draft is None and (reason := _why_no_draft_can_be_learnt(plan)):
        if kind or algorithm:
            raise ConfigError(
                f"The run has no draft, and cannot learn one, because {reason}. Set "
                f"{KEY}.draft.path to one, or {KEY}.draft.kind to none."
            )
        plan.without_draft_because = f"it has none and cannot learn one: {reason}"
        _plan_without_own_draft(plan, NONE)
        return
    is_wanted = draft or kind or algorithm or plan.resumed_draft()
    if not is_wanted and (harm := _harm_of_an_untrained_draft(plan)):
        plan.without_draft_because = (
            f"{harm}. Set {KEY}.draft.path to a trained draft, or {KEY}.draft.kind to "
            f"{plan.kind.name} to learn one anyway"
        )
        _plan_without_own_draft(plan, NONE)
        return
    deepen_if_adaptive(plan)
    _add_engine_flags(plan, plan.kind, draft or _plan_untrained_draft(plan))
    plan_adaptive_steps(plan, plan.kind)
    if plan.settings.draft.untrained:  # the default rate is for a draft that is good already
        plan.section("draft").setdefault("learning_rate", DraftSettings().distill_learning_rate)


def _choose_metrics_folder(plan: Plan) -> None:
    if not (plan.command.get("save") or plan.settings.out):
        # Each start has a folder inside it, and a report joins them, so runs must not share it.
        plan.default_out = cache_folder() / "runs" / time.strftime("%Y%m%d-%H%M%S")
        plan.command.config[KEY]["out"] = str(plan.default_out)


def make_plan(config: Path, words: Sequence[str]) -> Plan:
    """Merges a config into a slime command, or raises `ConfigError` if they conflict."""
    command = SlimeCommand.parse(words)
    plan = Plan(command, is_miles(command))
    plan.has_inline_config = merge_configs(command, config)
    _choose_model(plan)
    if has_engines(plan.command.namespace()):
        plan.notes += chain_hooks(command, plan.settings, is_miles=plan.is_miles)
        _plan_seeds(plan)
        _plan_speculation(plan)
        if plan.settings.rollout.boundary == "parser":
            command.set(_PARSER, command.get(_PARSER, "qwen3"))
        _choose_metrics_folder(plan)
        args = plan.command.namespace()
        check_deployment(args, settings_in(args))
    return plan
