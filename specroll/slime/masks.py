"""The grammar's masks for a sample, made again in the trainer from the sample's note."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from draft import TokenMasks
from rollout.chat import Chat
from rollout.grammar.constraint import Grammars
from specroll.hub import TOKENIZER_FILES, local_folder
from specroll.slime.exchange import Stretch


@cache
def grammars_of(model: str) -> Grammars:
    return Grammars(Chat(local_folder(model, TOKENIZER_FILES)))


def sampled_under(
    model: str, tokens: Tensor, stretches: Sequence[Stretch]
) -> tuple[Tensor, TokenMasks]:
    """The positions of the stretches' tokens, and the mask of each."""
    positions = torch.tensor(
        [at for s in stretches for at in range(s.start, s.stop)], dtype=torch.long
    )
    if not any(stretch.constraint for stretch in stretches):
        return positions, TokenMasks.unconstrained(len(positions))
    masks = [
        mask
        for stretch in stretches
        for mask in grammars_of(model).audit(
            stretch.constraint, tokens[stretch.start : stretch.stop].tolist()
        )
    ]
    return positions, TokenMasks.from_bytes(masks)
