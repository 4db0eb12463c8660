"""Puts specroll's functions into slime's hook flags, and the user's into `specroll.chain`."""

from specroll.errors import ConfigError
from specroll.slime.conflicts import obstacle_to_trainer_hooks
from specroll.slime.framework import PLAIN_ROLLOUT, keeps_old_cache
from specroll.slime.launch import miles
from specroll.slime.launch.command import SlimeCommand
from specroll.slime.settings import (
    FULLY_ASYNC_ROLLOUT,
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
    flag,
    uses,
)

_EVAL = "eval_function_path"
_CHAIN_KEYS = {
    ROLLOUT: "rollout_function",
    _EVAL: "eval_function",
    INIT: "init",
    LOG_PROB: "before_log_prob",
    TRAIN_STEP: "before_train_step",
    POST_PROCESS: "post_process_rewards",
}


def disagreement(setting: str, ours: object, name: str, theirs: object) -> ConfigError:
    return ConfigError(
        f"{KEY}.{setting} is {ours}, but the command has {flag(name)} {theirs}. Remove one of them."
    )


def _wanted(command: SlimeCommand, settings: SlimeSettings, *, is_miles: bool) -> dict[str, str]:
    """Returns specroll's function for each flag that it needs."""
    args = command.namespace()
    wanted = {hook: HOOKS[hook] for hook in (ROLLOUT, INIT, TRAIN_STEP)}
    if settings.shapes_turns:
        wanted[GENERATE] = HOOKS[GENERATE]
    if settings.agent:
        wanted[POST_PROCESS] = POST_PROCESS_HOOK
    if settings.shapes_turns or uses(args, GENERATE):
        wanted[LOG_PROB] = HOOKS[LOG_PROB]
    if obstacle_to_trainer_hooks(args):
        del wanted[INIT], wanted[TRAIN_STEP]
    if is_miles:
        return wanted if miles.may_evaluate_snapshots(command) else wanted | {_EVAL: HOOKS[ROLLOUT]}
    function = command.get(ROLLOUT) or settings.chain.rollout_function or ""
    if keeps_old_cache(args) or "fully_async" in function:
        wanted[ROLLOUT] = FULLY_ASYNC_ROLLOUT
    if command.get(_EVAL) or keeps_old_cache(args):
        wanted[_EVAL] = HOOKS[ROLLOUT]
    return wanted


def _users_function(command: SlimeCommand, name: str) -> str | None:
    """Returns the function in a flag, unless it is specroll's or the hooks will choose it."""
    theirs: str | None = command.get(name)
    if name == ROLLOUT and not theirs and command.get("multi_lora_n_adapters"):
        return miles.MULTI_LORA_ROLLOUT
    is_replaced_by_slime = name == ROLLOUT and keeps_old_cache(command.namespace())
    if is_replaced_by_slime and theirs == f"slime.{PLAIN_ROLLOUT}":
        return None
    return None if theirs in (*HOOKS.values(), FULLY_ASYNC_ROLLOUT, POST_PROCESS_HOOK) else theirs


def _has_other_generators(command: SlimeCommand) -> bool:
    """Returns whether some samples may be generated without the generate flag's function."""
    chain = command.config[KEY].get("chain", {})
    functions = filter(None, map(chain.get, ("rollout_function", "eval_function")))
    is_own = any(not function.startswith(("slime.", "miles.")) for function in functions)
    return is_own or bool(command.get("eval_config"))  # whose sets can name a function each


def chain_hooks(command: SlimeCommand, settings: SlimeSettings, *, is_miles: bool) -> list[str]:
    """Edits the command, and returns a sentence on each flag of the user's that it concerns."""
    notes = []
    for name, ours in _wanted(command, settings, is_miles=is_miles).items():
        theirs = _users_function(command, name)
        if theirs and name == GENERATE:
            notes.append(f"{theirs} runs each sample, and gets tools by awaiting {ours}.")
            continue
        if theirs:
            key, chain = _CHAIN_KEYS[name], command.config[KEY].setdefault("chain", {})
            if (chained := chain.setdefault(key, theirs)) != theirs:
                raise disagreement(f"chain.{key}", chained, name, theirs)
            notes.append(f"{ours} calls your {flag(name)}, {theirs}.")
        if is_miles and name in (ROLLOUT, _EVAL):
            # miles reads its config last. Before that, --fully-async refuses this flag, and the
            # user's rollout class may add flags of its own.
            command.config[name] = ours
        else:
            command.set(name, ours)
    if is_miles and miles.may_evaluate_snapshots(command):
        notes.append("Evaluations are left to miles, with no checks, since they may use snapshots.")
    # Under any other generate function, a sample that uses no tool needs slime's templating.
    is_all_ours = uses(command.namespace(), GENERATE) and not _has_other_generators(command)
    has_tools = settings.tools or settings.environment or settings.agent
    if has_tools and is_all_ours and command.get("apply_chat_template"):
        notes.append("--apply-chat-template is removed: specroll applies it, with the tools.")
        command.remove("apply_chat_template")
    return notes
