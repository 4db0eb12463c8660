"""The run-time differences between slime 0.3.1, slime 0.4.0 and miles, which is a fork of slime.

Everything else in this package says "slime" for all three.
"""

import inspect
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy
import torch

from specroll.slime.settings import FULLY_ASYNC_ROLLOUT, ROLLOUT, Chain

PLAIN_ROLLOUT = "rollout.sglang_rollout.generate_rollout"
_FULLY_ASYNC = "slime.rollout.fully_async_rollout.generate_rollout_fully_async"
_MILES_PLAIN = "miles.rollout.inference_rollout.inference_rollout_common.InferenceRolloutFn"
_MILES_FULLY_ASYNC = "miles.rollout.fully_async_rollout.FullyAsyncRolloutFn"
_MEGATRON = "backends.megatron_utils"


def is_miles(args: Namespace) -> bool:
    """Returns whether miles runs this process. Several of its flags bear its name."""
    return "miles" in sys.modules and any("miles" in name for name in vars(args))


def package(args: Namespace) -> str:
    return "miles" if is_miles(args) else "slime"


def module(args: Namespace, name: str) -> ModuleType:
    """Imports one of the framework's modules, by its name inside the package."""
    return import_module(f"{package(args)}.{name}")


def load(path: str) -> Any:
    """Imports the function or class at a dotted path."""
    source, _, name = path.rpartition(".")
    return getattr(import_module(source), name)


def keeps_old_cache(args: Namespace) -> bool:
    """Returns whether slime keeps the engines' prefix cache over some pushes, on purpose."""
    return bool(getattr(args, "flush_cache_interval", 1) != 1)


def pushes_per_flush(args: Namespace) -> int | None:
    """Returns how many of the framework's pushes share one prefix cache, or None if all do."""
    if is_miles(args):
        is_in_place = getattr(args, "pause_generation_mode", None) == "in_place"
        return None if is_in_place and not getattr(args, "colocate", False) else 1
    interval: int = getattr(args, "flush_cache_interval", 1)
    return interval if interval > 0 else None


def outlives_trainer(args: Namespace) -> bool:
    """Returns whether the rollout manager and engines wait for a failed job to be resubmitted."""
    return hasattr(args, "rollout_session_id") and not getattr(args, "rollout_external", False)


def stores_samples(args: Namespace) -> bool:
    """Returns whether samples go through files, which take only plain data."""
    return getattr(args, "rollout_data_transport", None) == "straw"


def replayed_rollouts(args: Namespace) -> int:
    """Returns the most rollouts that a restarted trainer may get again, without a new call."""
    keeps_batches = stores_samples(args) or getattr(args, "save_debug_rollout_data", None)
    if not (outlives_trainer(args) and keeps_batches):
        return 0
    if args.save and args.save_interval:
        return int(2 * args.save_interval)  # an asynchronous save ends only at the next one
    return sys.maxsize // 2


def _asks_for_fully_async(args: Namespace) -> bool:
    is_named = getattr(args, ROLLOUT, None) == FULLY_ASYNC_ROLLOUT
    return is_named or keeps_old_cache(args) or bool(getattr(args, "fully_async", False))


def never_rests(args: Namespace, chain: Chain) -> bool:
    """Returns whether the engines go on generating between the calls of the rollout function."""
    function = chain.rollout_function or ""
    return _asks_for_fully_async(args) or any(
        name in function for name in ("fully_async", "multi_lora.async_rollout")
    )


def rollout_function(args: Namespace, chain: Chain, *, evaluation: bool) -> str:
    """Returns the path of the user's rollout function, or of the one the framework would choose."""
    if evaluation and chain.eval_function:
        return chain.eval_function
    if not is_miles(args):
        if evaluation and keeps_old_cache(args):  # slime then passes over the user's function
            return f"slime.{PLAIN_ROLLOUT}"
        is_async = _asks_for_fully_async(args) and not evaluation
        return chain.rollout_function or (_FULLY_ASYNC if is_async else f"slime.{PLAIN_ROLLOUT}")
    if chain.rollout_function:
        return chain.rollout_function
    if _asks_for_fully_async(args):  # which evaluates too, and pauses its own producer for that
        return _MILES_FULLY_ASYNC
    is_legacy = module(args, "utils.environ").use_legacy_rollout_v1()
    return f"miles.{PLAIN_ROLLOUT}" if is_legacy else _MILES_PLAIN


class Rollouts:
    """Calls rollout functions, and miles' rollout classes, of which it keeps one object each."""

    def __init__(self, args: Namespace, chain: Chain) -> None:
        self.args, self._chain = args, chain
        self._objects: dict[type, Any] = {}

    def run(
        self,
        rollout_id: int,
        data_source: Any,
        *,
        evaluation: bool,
        weight_version: int | None = None,
    ) -> Any:
        """Returns the output of a rollout. `weight_version` is that of the engines' target."""
        args = self.args
        function = load(rollout_function(args, self._chain, evaluation=evaluation))
        is_class: bool = inspect.isclass(function)
        if not (is_class and is_miles(args)):
            return function(args, rollout_id, data_source, evaluation=evaluation)
        types = module(args, "rollout.base_types")
        if function not in self._objects:
            self._objects[function] = function(types.RolloutFnConstructorInput(args, data_source))
        if evaluation:
            request = types.RolloutFnEvalInput(rollout_id)
        else:
            request = types.RolloutFnTrainInput(rollout_id, weight_version=weight_version)
        caller = module(args, "rollout.inference_rollout.compatibility")
        return caller.call_rollout_function(self._objects[function], request)

    def abort_signal(self) -> Callable[[], bool]:
        """Returns a function that says whether the framework has aborted the current rollout."""
        states = [one.state for one in self._objects.values() if hasattr(one, "state")]
        states = states or [module(self.args, "rollout.sglang_rollout").GenerateState(self.args)]
        return lambda: any(getattr(state, "aborted", False) for state in states)


def train_output(args: Namespace, output: Any) -> Any:
    """Returns a rollout's output as an object. Older rollout functions return only the samples."""
    if hasattr(output, "metrics"):
        return output
    return module(args, "rollout.base_types").RolloutFnTrainOutput(samples=output)


def groups_in(args: Namespace, output: Any) -> list[Any]:
    """Returns the groups of samples in a rollout's output. Those that are in files are copies."""
    groups = getattr(output, "samples", output)
    if stores_samples(args):
        groups = module(args, "data.transport").load_rollout_samples(groups)
    return list(groups)


def amended(args: Namespace, output: Any, groups: list[Any] | None, metrics: Any) -> Any:
    """Returns a rollout's output with other metrics, and with `groups` if those have changed."""
    if not hasattr(output, "samples"):  # slime's queue has accepted it, and it is frozen
        return replace(output, metrics=metrics)
    if groups is not None:
        output.samples = groups
        if stores_samples(args):
            output.sample_refs = None
    output.metrics = metrics
    return output


def append_tokens(
    args: Namespace,
    sample: Any,
    tokens: Sequence[int],
    log_probs: Sequence[float] | None = None,
    meta: dict[str, Any] | None = None,
) -> None:
    """Adds tokens to a sample's response. Sampled ones come with log-probs and a `meta_info`."""
    if not is_miles(args):
        sample.append_response_tokens(
            args, tokens=tokens, log_probs=log_probs, trainable=meta is not None, meta_info=meta
        )
        return
    sample.tokens += tokens
    sample.response_length += len(tokens)
    sample.loss_mask += [int(meta is not None)] * len(tokens)
    sample.rollout_log_probs += log_probs or [0.0] * len(tokens)
    if meta is not None:  # a later miles places weight versions by the number of log-probs
        sample.update_from_meta_info(args, meta | {"output_token_logprobs": log_probs})


def add_versions(sample: Any, versions: Sequence[str]) -> None:
    """Records the weight versions of a turn, unless the sample has taken them from `meta_info`."""
    if not hasattr(sample, "all_weight_version_spans"):
        sample.weight_versions += versions


def versions_of(sample: Any) -> list[str]:
    """Returns the weight versions that sampled a sample, which a later miles keeps as spans."""
    if hasattr(sample, "all_weight_version_spans"):
        return [str(span.version) for span in sample.all_weight_version_spans]
    return list(map(str, sample.weight_versions))


def has_renamed_counts(spec_info: Any) -> bool:
    """Returns whether a sample's speculation counts go by SGLang's names, as in a later miles."""
    return hasattr(spec_info, "spec_num_correct_drafts")


def routed_experts(args: Namespace, experts: numpy.ndarray) -> Any:
    """Returns a sample's routed experts as the type that the framework's trainer takes."""
    return experts if is_miles(args) else torch.from_numpy(experts)


def _imported(args: Namespace, name: str) -> Any:
    return sys.modules.get(f"{package(args)}.{_MEGATRON}.{name}")


def converter(args: Namespace) -> Callable[..., Any] | None:
    """Returns the framework's converter and quantiser, which its train actors have imported."""
    converters = _imported(args, "megatron_to_hf")
    return converters.convert_to_hf if converters else None


def checkpoint_writer(args: Namespace) -> Callable[..., Any] | None:
    """Returns Megatron's `save_checkpoint` as the framework's train actors have imported it."""
    checkpoint = _imported(args, "checkpoint")
    return checkpoint.save_checkpoint if checkpoint else None


def named_weights(args: Namespace, model: Sequence[Any]) -> Iterable[tuple[str, Any]] | None:
    """Returns the weights as the framework names them, which covers its own models too."""
    for name in ("named_weights", "update_weight.common"):  # a later miles has the first
        if function := getattr(_imported(args, name), "named_params_and_buffers", None):
            return list(function(args, model))
    return None
