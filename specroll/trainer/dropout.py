"""Turns off a policy's dropout, which the engines never apply."""

from collections.abc import Iterable

import torch.distributed as dist
from torch import nn

from specroll.console import note

_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
# Attention, Megatron's layers and MoE routers keep a plain number, under names such as these.
_RATES = ("dropout", "dropout_p", "dropout_prob", "dropout_rate", "jitter_noise")


def turn_off_dropout(chunks: Iterable[nn.Module]) -> None:
    """Sets every dropout rate in the modules to 0, and says so. Their configs stay as they are.

    Unlike `eval`, this lasts through a later `train`, and leaves gradient checkpointing on.
    """
    found = []
    for chunk in chunks:
        for path, module in chunk.named_modules():
            for name, rate in vars(module).items():
                is_rate = name.endswith(_RATES) or (name == "p" and isinstance(module, _LAYERS))
                if is_rate and isinstance(rate, float) and rate > 0:
                    setattr(module, name, 0.0)
                    found.append(f"{path}.{name} was {rate:g}")
    if found and not (dist.is_initialized() and dist.get_rank()):
        note(
            f"The policy's dropout is turned off ({found[0]}). The engines sample without it, so "
            "it would skew the log-probs."
        )
