"""The run-time differences between slime 0.3.1, slime 0.4.0 and miles, which is a fork of slime.

Everything else in this package says "slime" for all three.
"""

import inspect
import sys
from argparse import Namespace
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from specroll.slime.settings import FULLY_ASYNC_ROLLOUT, ROLLOUT, Chain

PLAIN_ROLLOUT = "rollout.sglang_rollout.generate_rollout"
_FULLY_ASYNC = "slime.rollout.fully_async_rollout.generate_rollout_fully_async"
_MILES_PLAIN = "miles.rollout.inference_rollout.inference_rollout_common.InferenceRolloutFn"
_MILES_FULLY_ASYNC = "miles.rollout.fully_async_rollout.FullyAsyncRolloutFn"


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


def _asks_for_fully_async(args: Namespace) -> bool:
    is_named = getattr(args, ROLLOUT, None) == FULLY_ASYNC_ROLLOUT
    return is_named or keeps_old_cache(args) or bool(getattr(args, "fully_async", False))


def never_rests(args: Namespace, chain: Chain) -> bool:
    """Returns whether the engines go on generating between the calls of the rollout function."""
    return _asks_for_fully_async(args) or "fully_async" in (chain.rollout_function or "")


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
        weight_version: Callable[[], int | None] = lambda: None,
    ) -> Any:
        """Returns the output of a rollout. `weight_version` gives that of the engines' target."""
        args = self.args
        function = load(rollout_function(args, self._chain, evaluation=evaluation))
        if not (inspect.isclass(function) and is_miles(args)):
            return function(args, rollout_id, data_source, evaluation=evaluation)
        types = module(args, "rollout.base_types")
        if function not in self._objects:
            self._objects[function] = function(types.RolloutFnConstructorInput(args, data_source))
        request = (
            types.RolloutFnEvalInput(rollout_id)
            if evaluation
            else types.RolloutFnTrainInput(rollout_id, weight_version=weight_version())
        )
        caller = module(args, "rollout.inference_rollout.compatibility")
        return caller.call_rollout_function(self._objects[function], request)

    def abort_signal(self) -> Callable[[], bool]:
        """Returns a function that says whether the framework has aborted the current rollout."""
        states = [one.state for one in self._objects.values() if hasattr(one, "state")]
        states = states or [module(self.args, "rollout.sglang_rollout").GenerateState(self.args)]
        return lambda: any(getattr(state, "aborted", False) for state in states)


def train_output(args: Namespace, output: Any) -> Any:
    """Returns a rollout's output as an object. Older rollout functions return only the samples."""
    if hasattr(output, "samples"):
        return output
    return module(args, "rollout.base_types").RolloutFnTrainOutput(samples=output)
