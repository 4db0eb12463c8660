"""The functions that slime's flags name. Each process keeps its own side of the run here."""

from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from specroll.slime.generation import EpisodeGenerator
from specroll.slime.logit_masks import mask_logits
from specroll.slime.rollout_hooks import RolloutHooks
from specroll.slime.settings import settings_in
from specroll.slime.train_hooks import TrainHooks, publish_starting_draft

__all__ = ["before_log_prob", "before_train_step", "generate", "generate_rollout", "init"]

_rollout_hooks: RolloutHooks | None = None
_generator: EpisodeGenerator | None = None
_train_hooks: TrainHooks | None = None


def _call(path: str | None, *args: Any, **kwargs: Any) -> Any:
    if path is None:
        return None
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)(*args, **kwargs)


def _is_actor(model: Sequence[Any]) -> bool:
    return bool(getattr(model[0], "role", "actor") == "actor")


def generate_rollout(
    args: Namespace, rollout_id: int, data_source: Any, evaluation: bool = False
) -> Any:
    """`--rollout-function-path`: reconciles and probes the draft, rolls out, and logs."""
    global _rollout_hooks
    _rollout_hooks = side = _rollout_hooks or RolloutHooks(args)
    side.prepare(rollout_id, evaluation=evaluation)
    chain = side.settings.chain
    function = (evaluation and chain.eval_function) or chain.rollout_function
    output = _call(function, args, rollout_id, data_source, evaluation=evaluation)
    return side.finish_evaluation(output) if evaluation else side.finish(rollout_id, output)


async def generate(args: Namespace, sample: Any, sampling_params: dict[str, Any]) -> Any:
    """`--custom-generate-function-path`: one episode with constrained tool calls."""
    global _generator
    _generator = _generator or EpisodeGenerator(args, _rollout_hooks)
    return await _generator.generate(sample, sampling_params)


def init(args: Namespace) -> None:
    """`--custom-megatron-init-path`: checks the flags, and finds the draft to start from."""
    settings = settings_in(args)
    publish_starting_draft(args, settings)
    _call(settings.chain.init, args)


def before_log_prob(args: Namespace, model: Sequence[Any], store_prefix: str) -> None:
    """`--custom-megatron-before-log-prob-hook-path`: puts the grammar's masks on the logits."""
    if _is_actor(model):
        mask_logits(args, model)
    _call(settings_in(args).chain.before_log_prob, args, model, store_prefix)


def before_train_step(
    args: Namespace,
    rollout_id: int,
    step_id: int,
    model: Sequence[Any],
    optimizer: Any,
    opt_param_scheduler: Any,
) -> None:
    """`--custom-megatron-before-train-step-hook-path`: trains, publishes and saves the draft."""
    global _train_hooks
    settings = settings_in(args)
    if _is_actor(model) and step_id == 0:
        mask_logits(args, model)
        _train_hooks = _train_hooks or TrainHooks(args, settings, model)
        _train_hooks.begin_iteration(rollout_id)
    arguments = (args, rollout_id, step_id, model, optimizer, opt_param_scheduler)
    _call(settings.chain.before_train_step, *arguments)
