"""Reads a model that has PEFT adapters, such as LoRA, as the plain model that it computes."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


def is_adapted(module: nn.Module) -> bool:
    """Returns whether PEFT has put this module in the place of a plain one."""
    if "peft" not in sys.modules:  # which specroll does not depend on
        return False
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


def adapted_modules(model: nn.Module, prefix: str = "") -> dict[str, nn.Module]:
    """Returns the outermost adapted modules of `model`, by name."""
    found: dict[str, nn.Module] = {}
    for name, child in model.named_children():
        is_one = is_adapted(child)
        found |= {prefix + name: child} if is_one else adapted_modules(child, f"{prefix}{name}.")
    return found


def is_switched_off(module: Any) -> bool:
    """Returns whether an adapted module now computes what its base does."""
    return bool(module.disable_adapters)


def merged(module: nn.Module, whole: Callable[[Tensor], Tensor] = lambda t: t) -> nn.Module:
    """Returns a plain copy of an adapted module, and leaves the module itself as it is.

    Merging in place and back again would add a rounding error to the base in every sync. `whole`
    gathers a parameter that is sharded.
    """
    copies = {id(p): nn.Parameter(whole(p.detach()).clone(), False) for p in module.parameters()}
    # A tied adapter keeps the views that it was made from, which deepcopy refuses.
    kept = tree_leaves([vars(part) for part in module.modules()])
    views = {id(one): one for one in kept if isinstance(one, Tensor) and not one.is_leaf}
    plain: Any = copy.deepcopy(module, {**copies, **views})
    with torch.no_grad():
        while is_adapted(plain):
            if hasattr(plain, "unload_and_optionally_merge_module"):
                plain = plain.unload_and_optionally_merge_module(True, False, None)
            else:
                if not plain.merged:
                    plain.merge()
                plain = plain.get_base_layer()
    result: nn.Module = plain
    return result
