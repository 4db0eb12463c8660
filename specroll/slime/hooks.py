"""The hook functions that slime's flags name.

slime calls them in its rollout manager and in its train actors. Each process keeps its state in
this module's globals. Their arguments are slime's, and `args` holds its parsed flags.
"""

import asyncio
import threading
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from rollout.sigalrm.signals import allow_in_threads
from specroll.console import note
from specroll.slime import branches, framework, store_actor
from specroll.slime.conflicts import settings_in
from specroll.slime.generation import EpisodeGenerator
from specroll.slime.logit_masks import mask_logits
from specroll.slime.rollout_hooks import RolloutHooks
from specroll.slime.settings import Chain, SlimeSettings, has_engines
from specroll.slime.train_hooks import TrainHooks, publish_starting_draft

_rollout_hooks: RolloutHooks | None = None
_bare_rollouts: framework.Rollouts | None = None
_generator: EpisodeGenerator | None = None
_train_hooks: TrainHooks | None = None
_starting = threading.RLock()


def _call(path: str | None, *args: Any) -> None:
    """Calls the user's function at the dotted `path`, if there is one."""
    if path is not None:
        framework.load(path)(*args)


def _is_actor(model: Sequence[Any]) -> bool:
    return bool(getattr(model[0], "role", "actor") == "actor")


def _without_engines(args: Namespace, chain: Chain) -> framework.Rollouts:
    global _bare_rollouts
    if _bare_rollouts is None or _bare_rollouts.args is not args:
        _bare_rollouts = framework.Rollouts(args, chain)
    return _bare_rollouts


def _prepared_hooks(args: Namespace, rollout_id: int, *, evaluation: bool) -> RolloutHooks:
    """Prepares a rollout. A resubmitted job gives the same rollout manager new `args`."""
    global _generator, _rollout_hooks
    hooks = _rollout_hooks
    if hooks is None or hooks.args is not args:
        hooks = RolloutHooks(args, hooks)
    hooks.prepare(rollout_id, evaluation=evaluation)
    if hooks is not _rollout_hooks:  # only now, since asynchronous episodes go on meanwhile
        with _starting:
            _generator, _rollout_hooks = None, hooks
    return hooks


def _trainer_settings(args: Namespace) -> SlimeSettings:
    store_actor.join(args)
    return settings_in(args)


def _start_generator(args: Namespace) -> EpisodeGenerator:
    global _generator
    with _starting:
        # The user's own --eval-function-path runs before any rollout.
        hooks = _rollout_hooks or _prepared_hooks(args, 0, evaluation=True)
        _generator = _generator or EpisodeGenerator(hooks.args, hooks)
        return _generator


def generate_rollout(
    args: Namespace, rollout_id: int, data_source: Any, evaluation: bool = False
) -> Any:
    """Syncs and probes the engines' draft, runs the rollout, and logs its metrics.

    Give this to slime as `--rollout-function-path`. The rollout itself is run by the function in
    `specroll.chain`, which is slime's own by default. A run without engines calls only that.

    Returns:
        The rollout function's output. Outside an evaluation, specroll's metrics are added to it.

    Raises:
        ConfigError: The settings, slime's flags or the engines cannot work together.
        EngineError: No engine can serve.
        HealthError: Engines hold different targets with no majority, or an alarm stops the run. If
            the trainer has steps to save first, `before_train_step` raises it instead.
    """
    allow_in_threads()  # slime awaits its own reward functions off the main thread
    chain = settings_in(args).chain
    if not has_engines(args):
        return _without_engines(args, chain).run(rollout_id, data_source, evaluation=evaluation)
    hooks = _prepared_hooks(args, rollout_id, evaluation=evaluation)
    output = hooks.run(rollout_id, data_source, evaluation=evaluation)
    return hooks.finish_evaluation(output) if evaluation else hooks.finish(rollout_id, output)


generate_rollout_fully_async = generate_rollout
"""Under this name, the default rollout function is the fully asynchronous one."""


async def generate(args: Namespace, sample: Any, sampling_params: dict[str, Any]) -> Any:
    """Starts or continues one of slime's samples, as an episode with constrained tool calls.

    Give this to slime as `--custom-generate-function-path`, or await it in your own function.

    Returns:
        The same sample, with the episode's tokens, log-probs and status. A failed episode is left
            out of the loss, unless a whole batch fails in a row, which raises the last error.

    Raises:
        ConfigError: `generate_rollout` is not the rollout function, or slime has applied the chat
            template without the tools, to messages that cannot be recovered from the text.
    """
    generator = _generator or await asyncio.to_thread(_start_generator, args)
    return await generator.generate(sample, sampling_params)


def post_process_rewards(args: Namespace, samples: list[Any]) -> tuple[list[Any], list[Any]]:
    """Counts an agent's episode once in its group, however many samples it has become.

    Give this to slime as `--custom-reward-post-process-path`. A function in `specroll.chain` takes
    the place of slime's normalisation, and gets one sample for each episode.

    Returns:
        For each sample, its episode's reward, and that reward normalised.
    """
    own = settings_in(args).chain.post_process_rewards
    return branches.episode_rewards(args, samples, framework.load(own) if own else None)


def init(args: Namespace) -> None:
    """Checks slime's flags, and publishes the draft that training starts from.

    Give this to slime as `--custom-megatron-init-path`.

    Raises:
        ConfigError: The settings cannot work with slime's flags.
        DraftError: The draft cannot be loaded or trained.
    """
    settings = _trainer_settings(args)
    if has_engines(args):
        publish_starting_draft(args, settings)
    elif settings.shapes_turns:
        note("This run has no engines, so tool calls are scored without their grammar's masks.")
    _call(settings.chain.init, args)


def before_log_prob(args: Namespace, model: Sequence[Any], store_prefix: str) -> None:
    """Makes the actor apply the grammar's masks to its logits, as the engines did.

    Give this to slime as `--custom-megatron-before-log-prob-hook-path`.

    Raises:
        ConfigError: The settings cannot work with slime's flags.
    """
    settings = _trainer_settings(args)
    if has_engines(args) and _is_actor(model):
        mask_logits(args, settings, model, trains=False)
    _call(settings.chain.before_log_prob, args, model, store_prefix)


def before_train_step(
    args: Namespace,
    rollout_id: int,
    step_id: int,
    model: Sequence[Any],
    optimizer: Any,
    opt_param_scheduler: Any,
) -> None:
    """Trains, publishes and saves the draft, before the first step of each iteration.

    Give this to slime as `--custom-megatron-before-train-step-hook-path`.

    Raises:
        ConfigError: The settings cannot work with slime's flags.
        HealthError: An alarm stops the run, which has been saved.
    """
    global _train_hooks
    settings = _trainer_settings(args)
    if has_engines(args) and _is_actor(model) and step_id == 0:
        mask_logits(args, settings, model, trains=True)
        _train_hooks = _train_hooks or TrainHooks(
            args, settings, model, optimizer, opt_param_scheduler
        )
        _train_hooks.begin_iteration(rollout_id)
    elif _train_hooks and step_id > 0:
        _train_hooks.end_first_step()
    arguments = (args, rollout_id, step_id, model, optimizer, opt_param_scheduler)
    _call(settings.chain.before_train_step, *arguments)
