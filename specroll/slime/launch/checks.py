"""Checks what can be checked of a slime run before anything loads."""

import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from draft.kinds import DEFAULT
from rollout.agent_loop import AgentLoop, AgentLoopConfig
from rollout.task_checks import check_functions
from sglang_bridge.lossy_flags import lossy_variable
from specroll.draft_tools.check import check_pair
from specroll.errors import ConfigError
from specroll.hub import TOKENIZER_FILES, local_folder
from specroll.slime.deployment import policy_model, served_models
from specroll.slime.framework import PLAIN_ROLLOUT, keeps_old_cache
from specroll.slime.hiding import hidden
from specroll.slime.launch.plan import ALGORITHM, DRAFT, Plan
from specroll.slime.launch.sglang_limits import obstacle_to_splitting, reproducibility_flag
from specroll.slime.settings import KEY, flag, has_engines, has_mtp, trained_kind_in
from specroll.task import tools_named
from specroll.user_code import optional_function

_FUNCTION_FLAG_ENDINGS = ("function_path", "filter_path", "rm_path", "process_path", "hook_path")
_SIZE_FLAGS = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
}


def import_folders(plan: Plan) -> list[str]:
    """Returns the folders that slime's processes import from, and this process does not."""
    return [str(Path(plan.command.script or "-").resolve().parent), os.getcwd()]


def _check_tools(plan: Plan) -> None:
    """Imports the tools, and compiles their grammar for the model's tokenizer."""
    settings = plan.settings
    sys.path += import_folders(plan)
    tools, environment = tools_named(settings.tools), optional_function(settings.environment)
    check_functions(None, environment, None, optional_function(settings.agent))
    model = local_folder(plan.command.get("hf_checkpoint"), TOKENIZER_FILES)
    AgentLoop(AgentLoopConfig(model, settings.rollout, tools, environment=environment))


def _check_other_models(plan: Plan) -> None:
    """Refuses a model in `--sglang-config` that would be started with the policy's draft."""
    args = plan.command.namespace()
    for model in served_models(args):
        is_other = model != policy_model(args) and not model.is_policy_checkpoint(args)
        if is_other and any(g.setting(args, "speculative_algorithm") for g in model.engine_groups):
            raise ConfigError(
                f"slime would start the model `{model.name}` with the policy's draft. In "
                f"{args.sglang_config}, add `speculative_algorithm: null` and "
                "`speculative_draft_model_path: null` to the `overrides` of its server groups."
            )


def _check_given_draft(plan: Plan) -> bool:
    args, folder = plan.command.namespace(), plan.command.get(DRAFT)
    algorithm, context = plan.command.get(ALGORITHM), plan.command.get("sglang_context_length")
    # `specroll check` knows only this kind's published layouts. Others are checked as they load.
    if plan.kind is DEFAULT and not check_pair(args.hf_checkpoint, folder, algorithm, context):
        return False
    config = plan.kind.draft.shape_in(Path(folder))
    if config and (obstacle := obstacle_to_splitting(args, config)):
        raise ConfigError(
            f"No engine can start, because {obstacle}. Change --rollout-num-gpus-per-engine, or "
            "the draft."
        )
    return True


def check(plan: Plan) -> bool:
    """Returns whether the draft fits the model, and prints any findings to standard error.

    It raises `ConfigError` or `TaskError` for anything else that would stop the run later.
    """
    command, args = plan.command, plan.command.namespace()
    if not has_engines(args):
        return True
    if problem := lossy_variable(os.environ | command.variables()):
        raise ConfigError(f"{problem}.")
    chain = plan.settings.chain
    is_fully_async = (chain.rollout_function or "").startswith("slime.rollout.fully_async")
    can_evaluate = chain.eval_function or keeps_old_cache(args)
    if command.get("eval_interval") and is_fully_async and not can_evaluate:
        raise ConfigError(
            "slime's fully asynchronous rollout cannot evaluate. Remove --eval-interval, or give "
            "--eval-function-path a function of your own."
        )
    if command.get("fully_async") and chain.rollout_function:
        raise ConfigError(
            "--fully-async chooses miles' rollout. Remove it, or your own rollout function."
        )
    plugins = os.environ.get("SGLANG_PLUGINS")
    has_own_draft = command.get(DRAFT) and not has_mtp(args)
    if has_own_draft and plugins and KEY not in map(str.strip, plugins.split(",")):
        raise ConfigError(f"Add {KEY} to SGLANG_PLUGINS, or slime's first push kills the engines.")
    with redirect_stdout(sys.stderr):
        if plan.settings.shapes_turns:
            _check_tools(plan)
        if not trained_kind_in(args):
            return True
        _check_other_models(plan)
        return bool(plan.new_draft) or _check_given_draft(plan)


def refuse_pushes_of_zeros(plan: Plan) -> None:
    """Refuses flags under which slime writes its weights to disk after it has offloaded them."""
    command = plan.command
    has_critic = command.get("advantage_estimator") == "ppo"
    if command.get("colocate"):
        cause, is_asleep = "--colocate", has_critic or not command.get("no_offload_train")
        fix = "Add --release-train, or remove --update-weight-transport"
    else:  # where slime wakes the trainer for a push only if there is a critic
        cause = "--offload" if command.get("offload") else "--offload-train"
        is_asleep = (command.get("offload") or command.get("offload_train")) and not has_critic
        fix = f"Remove {cause}"
    has_pushes = has_engines(command.namespace()) and not command.get("debug_rollout_only")
    is_written = has_pushes and command.get("update_weight_transport") == "disk"
    if is_written and is_asleep and not (command.get("colocate") and command.get("release_train")):
        raise ConfigError(
            f"With {cause} and --update-weight-transport disk, slime pushes weights that it has "
            f"offloaded, so the engines would get zeros. {fix}."
        )


def _can_find(function: str, folders: list[str]) -> bool:
    """Returns whether the module of a dotted path exists, without importing it."""
    package, *modules = function.split(".")[:-1] or [""]
    if not package.isidentifier():
        return False
    spec = PathFinder.find_spec(package, folders) or find_spec(package)
    for module in modules:
        spec = spec and PathFinder.find_spec(module, list(spec.submodule_search_locations or ()))
    return spec is not None


def warnings(plan: Plan) -> Iterator[str]:
    """Yields what looks wrong from this host, although slime's own hosts may see it otherwise."""
    command, target = plan.command, plan.target()
    for name, key in _SIZE_FLAGS.items():
        size = target.config.get(key)
        if command.get(name) not in (None, size):
            yield f"{flag(name)} is {command.get(name)}, but the model's config.json has {size}."
    if plan.new_draft and Path(command.get("hf_checkpoint")).is_dir() and not target.has_weights:
        yield "The model's folder has no weights, from which the untrained draft copies its head."
    given = reproducibility_flag(command.namespace())
    if given and command.get(ALGORITHM) and not plan.settings.engine.reproducible:
        yield f"What a seed samples under {given} depends on the draft, by rejection sampling."
    chain = plan.settings.chain
    if (
        "fully_async" in (chain.rollout_function or "")
        and chain.eval_function == f"slime.{PLAIN_ROLLOUT}"
        and not keeps_old_cache(command.namespace())  # which only a later slime has
    ):
        yield (
            "slime 0.3.1's own evaluation fails beside its fully asynchronous rollout, since they "
            "share a semaphore across event loops. Give --eval-function-path a function of yours."
        )
    if command.submit:  # it runs elsewhere, with another import path
        return
    functions = [command.get(n) for n in command.names() if n.endswith(_FUNCTION_FLAG_ENDINGS)]
    for function in filter(None, [*functions, *chain.model_dump().values()]):
        is_known = str(function).startswith(("miles." if plan.is_miles else "slime.", "specroll."))
        if not (is_known or _can_find(str(function), import_folders(plan))):
            shown = hidden(str(function))
            yield f"The module of {shown} is not found. Check its name, and PYTHONPATH."
    data = [command.get("prompt_data"), *command.values("eval_prompt_data")[1::2]]
    for file in filter(None, data):
        if not Path(file.partition("@[")[0]).exists():
            yield f"The prompt file {hidden(file)} is not found."
