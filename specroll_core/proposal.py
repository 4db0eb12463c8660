"""Turns a draft's logits into its proposal: a distribution over the target's vocabulary.

A gate shares the probability out between the network and the tokens that lookup found. Engines and
the draft's trainer share this code, which can run in a CUDA graph.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from specroll_core.lookup import Matches

GATE_TENSOR = "lookup_gate"
"""The name of the gate among a draft's tensors. It is one float32 matrix; see `_scores`."""
_HIDDEN = 32
_RUNS = 3
"""Places are counted by whether they match the last token, the last two, and so on to this many."""
_STARTING_WEIGHTS = {
    "which tokens match, the last one first": [5.5, 1.5, 0.6, 0.6, 0.5, 0.3, 0.2, 0.2],
    "length of the match": [0.4],
    "places with the same next token, by length of match": [0.6, 0.3, 0.9, 1.6],
    "all places, by length of match": [-1.1, -0.5, -1.9],
    "distance": [-1.2],
    "the network's log-prob and probability of that token, and its highest": [0.0, 4.0, -8.0],
    "the level of the network's logits": [0.0],
}
"""Rounded from one fit to networks of all strengths, on reasoning text."""
_BIAS, _UNTRAINED_BIAS = -5.0, -2.0


def default_gate(*, trusts_network: bool = True) -> Tensor:
    """Returns a gate that has not been trained. Its hidden layer has no effect yet."""
    linear = [weight for group in _STARTING_WEIGHTS.values() for weight in group]
    linear.append(_BIAS if trusts_network else _UNTRAINED_BIAS)
    # Not random numbers, which could differ between an engine's torch and a trainer's.
    hidden = (torch.arange(len(linear) * _HIDDEN, device="cpu") ** 2 % 101 - 50) / 256
    first = torch.cat([torch.tensor(linear, device="cpu")[:, None], hidden.view(-1, _HIDDEN)], 1)
    return pad(first, (0, 0, 0, 1))


class Vocabulary(NamedTuple):
    """A draft's vocabulary map in both directions, on the device."""

    token_ids: Tensor
    """The target's token for each of the draft's logits."""
    rows: Tensor
    """The index of each target token among those logits, or -1."""


def _features(
    network: Tensor, level: Tensor, rows: Tensor, matches: Matches, twins: Tensor
) -> Tensor:
    """Returns what the gate knows of each place, in the order of `_STARTING_WEIGHTS`."""
    same = matches.same.float()
    runs = same.cumprod(-1)
    counted = pad(runs[..., :_RUNS], (1, 0), value=1.0)
    totals = runs[..., :_RUNS].sum(1, keepdim=True).expand(-1, rows.shape[1], -1)
    own = (network.gather(1, rows.clamp(min=0)) * (rows >= 0))[..., None]
    counts = torch.cat([twins @ counted, totals], -1).log1p()
    logs = torch.cat([matches.distances[..., None], own + 1e-5], -1).log()
    shared = torch.stack([network.amax(1), level / 4 - 2], 1)[:, None].expand(-1, rows.shape[1], -1)
    return torch.cat([same, runs.sum(-1, keepdim=True) / 4, counts, logs / 4, own, shared], -1)


def _scores(features: Tensor, gate: Tensor) -> Tensor:
    """Returns each place's log-odds against the network, from a linear and a hidden layer.

    The gate's first column is the linear layer, and the others are the hidden units. Its last rows
    are their biases and the hidden units' output weights.
    """
    units = features @ gate[:-2] + gate[-2]
    return units[..., 0] + silu(units[..., 1:]) @ gate[-1, 1:]


def propose(
    logits: Tensor, vocabulary: Vocabulary, matches: Matches | None, gate: Tensor, out: Tensor
) -> Tensor:
    """Mixes lookup into the draft's `logits`, which have been divided by the temperature.

    Adds the result to `out`, which is [requests, target vocabulary] and zero, and returns that. A
    request without matches gets the network's own distribution.
    """
    network = logits.softmax(-1, torch.float32)
    if matches is None:
        return out.index_copy_(1, vocabulary.token_ids, network)
    tokens = matches.tokens.clamp(min=0)
    twins = (matches.tokens[..., None] == matches.tokens[:, None]).float()
    # A softmax ignores the level of its logits, so the network can learn to steer the gate by it.
    level = logits.float().logsumexp(1)
    features = _features(network.detach(), level, vocabulary.rows[tokens], matches, twins)
    scores = _scores(features, gate).masked_fill(matches.tokens < 0, -torch.inf)
    shares = pad(scores, (1, 0)).softmax(-1)
    # Places with one token add equal parts, so that a GPU's order of additions changes no bit.
    copied = (twins * shares[:, None, 1:]).sum(-1) / twins.sum(-1)
    out.index_copy_(1, vocabulary.token_ids, network * shares[:, :1])
    return out.scatter_add_(1, tokens, copied)
