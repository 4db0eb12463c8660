"""Decides what a slime run gets from specroll, and merges the flags for that into its command."""

import json
import os
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from draft import DraftError
from draft.base import DraftKind, DraftShape, TrainedKind
from draft.kinds import DEFAULT, KINDS, MTP, NONE, kind_to_train
from sglang_bridge.adaptive_steps import adaptive_config, graph_batch_sizes
from specroll.config.settings import DraftSettings
from specroll.errors import ConfigError
from specroll.hub import CONFIG_ONLY, DRAFT_FILES, local_folder
from specroll.model_support import obstacle_to_loading, refuse_own_code, require_kind, served_dtype
from specroll.slime.conflicts import (
    check_deployment,
    obstacle_to_trainer_hooks,
    obstacles_to_training,
    settings_in,
    trains_adapters,
)
from specroll.slime.deployment import is_disaggregated
from specroll.slime.draft_store import resume_folder
from specroll.slime.launch import sglang_limits
from specroll.slime.launch.command import SlimeCommand
from specroll.slime.launch.config_files import cache_folder, fingerprint, merge_configs
from specroll.slime.launch.hook_flags import chain_hooks, disagreement
from specroll.slime.launch.miles import is_miles
from specroll.slime.settings import (
    KEY,
    SlimeSettings,
    flag,
    has_engines,
    has_mtp,
    parse_settings,
    trained_kind_in,
)
from specroll.trainer.distill import untrained_for
from specroll_core.atomic import atomic_folder
from specroll_core.target_folder import TargetFolder

ALGORITHM, DRAFT = "sglang_speculative_algorithm", "sglang_speculative_draft_model_path"
STEPS, ADAPTIVE_CONFIG = "sglang_speculative_num_steps", "sglang_speculative_adaptive_config"
ADAPTIVE, _TOPK = "sglang_speculative_adaptive", "sglang_speculative_eagle_topk"
_OWN_GRAPH_SIZES = ("sglang_cuda_graph_bs", "sglang_cuda_graph_config")
_GRAPH_LIMITS = (
    "sglang_cuda_graph_max_bs_decode",
    "sglang_cuda_graph_max_bs",
    "sglang_max_running_requests",
)
_DRAFT_BACKEND = "sglang_speculative_draft_attention_backend"
_DTYPE, _PARSER = "sglang_dtype", "sglang_reasoning_parser"


@dataclass
class Plan:
    """A slime command with specroll merged into it. Making one writes no file."""

    command: SlimeCommand
    is_miles: bool = False
    kind: TrainedKind = DEFAULT
    """The kind of the draft with weights of its own, if the run has one."""
    notes: list[str] = field(default_factory=list)
    """What became of the user's own flags, each as a sentence."""
    frozen_because: str | None = None
    """Why such a draft is not trained, if it is not."""
    without_draft_because: str = f"{KEY}.draft.kind is none"
    """Why the engines do not speculate, if they do not."""
    new_draft: Path | None = None
    """The folder for the untrained draft that the run starts from, if it does."""
    steps_file: Path | None = None
    """The file for the engines' choice of draft steps, if specroll is to write it."""
    fixed_steps_because: str | None = None
    """Why engines with such a draft always draft the same number of tokens, if they do."""
    default_out: Path | None = None
    """The folder that specroll chose for metrics and events, if the run names none."""
    has_inline_config: bool = False
    """Whether miles gets the merged config in the flag itself, as the user gave it theirs."""

    @property
    def settings(self) -> SlimeSettings:
        return parse_settings(self.command.config[KEY])

    def section(self, name: str) -> dict[str, Any]:
        """Returns a section of the settings that the hooks will read, for editing."""
        section: dict[str, Any] = self.command.config[KEY].setdefault(name, {})
        return section

    @property
    def shared_folder(self) -> Path | None:
        """The folder for files that every node must see, or None if the run names none."""
        if save := self.command.get("save"):
            return Path(save, "specroll").resolve()
        if self.settings.out and not self.default_out:
            return Path(self.settings.out)
        return None

    def target(self) -> TargetFolder:
        return TargetFolder(local_folder(self.command.get("hf_checkpoint"), CONFIG_ONLY))

    def resumed_draft(self) -> Path | None:
        """Returns the folder of the draft that the trainer will resume, if it will."""
        return resume_folder(Namespace(**{"load": None} | vars(self.command.namespace())))

    def untrained_config(self) -> DraftShape:
        """Returns the config of the untrained draft. A resumed draft must fit in its place."""
        saved = self.resumed_draft()
        if saved and (config := self.kind.draft.shape_in(saved)):
            return config
        return self.kind.shape.for_target(self.target().config, self.settings.draft.vocab_size)

    def write_engine_files(self) -> None:
        """Writes the files that the engines start from. A resumed run finds its draft there."""
        if self.new_draft and not self.new_draft.exists():
            target = TargetFolder(local_folder(self.command.get("hf_checkpoint")))
            with atomic_folder(self.new_draft) as partial:
                untrained_for(self.kind, [], self.untrained_config(), target.head, 0).save(partial)
        if self.steps_file:
            self.steps_file.parent.mkdir(parents=True, exist_ok=True)
            self.steps_file.write_text(json.dumps(adaptive_config(self.command.get(STEPS))))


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


def _files_folder(plan: Plan) -> Path:
    if plan.shared_folder is None:
        plan.notes.append(
            f"The engines read files from {cache_folder()}. With several nodes, give --save or "
            f"{KEY}.out a folder that all of them see."
        )
    return plan.shared_folder or cache_folder()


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
        return f"a draft would change what a seed samples under {given}"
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
    plan.new_draft = _files_folder(plan) / f"untrained-draft-{name}"
    plan.section("draft")["untrained"] = True
    return plan.new_draft


def _add_engine_flags(plan: Plan, kind: DraftKind, draft: Path | None) -> None:
    """Adds SGLang's flags for a kind of draft, where the command lacks them."""
    command, engine = plan.command, plan.settings.engine
    from_command = {
        "draft_steps": STEPS,
        "draft_topk": _TOPK,
        "rejection_sampling": "sglang_speculative_use_rejection_sampling",
        "max_running_requests": "sglang_max_running_requests",
    }
    if command.get(_TOPK, engine.draft_topk) > 1:  # SGLang corrects a chain's count
        from_command["draft_tokens"] = "sglang_speculative_num_draft_tokens"
    for setting, name in from_command.items():
        ours, theirs = getattr(engine, setting), command.get(name)
        if setting in engine.model_fields_set and theirs not in (None, ours):
            raise disagreement(f"engine.{setting}", ours, name, theirs)
        plan.section("engine")[setting] = theirs or ours
    engine = plan.settings.engine
    args = kind.server_args(engine.drafting, draft)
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


def _why_steps_are_fixed(plan: Plan) -> str | None:
    args, wanted = plan.command.namespace(), plan.settings.engine.adaptive_steps
    obstacle = sglang_limits.obstacle_to_adaptive_steps(args)
    reproducible = sglang_limits.reproducibility_flag(args)
    reasons = {
        f"SGLang cannot adapt their number under {obstacle}": obstacle,
        "SGLang cannot adapt a tree": plan.command.get(_TOPK, 1) > 1,
        f"SGLang cannot adapt a {plan.kind.title}": not plan.kind.adapts_steps,
        "SGLang cannot adapt their number with LoRA": trains_adapters(args),
    }
    if not plan.command.get(ADAPTIVE):
        reasons |= {
            f"{KEY}.engine.adaptive_steps is false": wanted is False,
            "slime does not start the engines": plan.command.get("rollout_external_engine_addrs"),
            "prefill and decode run on separate engines": is_disaggregated(args) and not wanted,
            f"timings would decide what is sampled under {reproducible}": reproducible
            and not wanted,
        }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _thin_out_graphs(command: SlimeCommand) -> None:
    """Captures CUDA graphs at fewer batch sizes, since each count of steps has its own."""
    if not any(name.startswith(_OWN_GRAPH_SIZES) for name in command.names()):
        most = next(filter(None, map(command.get, _GRAPH_LIMITS)))
        command.set("sglang_cuda_graph_bs_decode", graph_batch_sizes(most))


def _plan_adaptive_steps(plan: Plan) -> None:
    command = plan.command
    plan.fixed_steps_because = _why_steps_are_fixed(plan)
    if plan.fixed_steps_because:
        return
    if not (command.get(ADAPTIVE) or command.get(ADAPTIVE_CONFIG)):
        folder = plan.new_draft.parent if plan.new_draft else _files_folder(plan)
        plan.steps_file = folder / f"adaptive-steps-{command.get(STEPS)}.json"
        command.set(ADAPTIVE_CONFIG, plan.steps_file)
    command.set(ADAPTIVE)
    _thin_out_graphs(command)


def _plan_without_own_draft(plan: Plan, kind: DraftKind) -> None:
    command, algorithm = plan.command, plan.command.get(ALGORITHM)
    if algorithm and not (kind is MTP and has_mtp(command.namespace())):
        raise disagreement("draft.kind", kind.name, ALGORITHM, algorithm)
    plan.section("draft")["kind"] = kind.name
    if kind.algorithms and not algorithm:
        require_kind(kind.name, local_folder(command.get("hf_checkpoint"), CONFIG_ONLY))
        _add_engine_flags(plan, kind, None)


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
    _add_engine_flags(plan, plan.kind, draft or _plan_untrained_draft(plan))
    _plan_adaptive_steps(plan)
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
        _plan_speculation(plan)
        if plan.settings.rollout.boundary == "parser":
            command.set(_PARSER, command.get(_PARSER, "qwen3"))
        _choose_metrics_folder(plan)
        args = plan.command.namespace()
        check_deployment(args, settings_in(args))
    return plan
