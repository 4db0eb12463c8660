"""Finds the places in a context that resemble its end, and the tokens that followed them.

Engines and the draft's trainer share this code. Its shapes are fixed and it never reads a value on
the host, so it can run in a CUDA graph.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

WINDOW = 4096
"""Lookup searches this many of the latest tokens."""
SUFFIX = 8
"""A place is compared with this many of the last tokens. Not all of them have to match."""
CANDIDATES = 16
NO_TOKEN = -1


class Matches(NamedTuple):
    """The best places for each context. Tensors are [contexts, CANDIDATES, ...]."""

    tokens: Tensor
    """The token that followed each place, or `NO_TOKEN` if the context has too few places."""
    same: Tensor
    """Which tokens before the place equal those at the context's end, the last one first."""
    distances: Tensor
    """How many tokens ago the place is."""


def find(contexts: Tensor) -> Matches:
    """Searches int32 `contexts` of at most `WINDOW` tokens, padded on the left with `NO_TOKEN`.

    The result does not depend on the amount of padding.
    """
    padded = pad(contexts, (SUFFIX + CANDIDATES, 0), value=NO_TOKEN)
    places = padded.unfold(1, SUFFIX + 1, 1)
    suffix = padded[:, -SUFFIX:]
    same = places[..., :-1] == suffix.masked_fill(suffix < 0, NO_TOKEN - 1)[:, None]
    bits = 1 << torch.arange(SUFFIX, dtype=torch.int32, device=contexts.device)
    distances = torch.arange(places.shape[1], 0, -1, dtype=torch.int32, device=contexts.device)
    # A later token's match outweighs all earlier ones, and ties go to the nearest place.
    scores = (same * bits).sum(-1, dtype=torch.int32) * (2 * WINDOW) - distances
    best = scores.topk(CANDIDATES).indices
    rows = torch.arange(len(contexts), device=contexts.device)[:, None]
    return Matches(places[rows, best, -1].long(), same[rows, best].flip(-1), distances[best])
