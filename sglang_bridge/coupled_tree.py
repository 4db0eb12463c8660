"""Has a draft rank the branches of a tree under the noise that its target will sample with.

A node's position follows from its depth, so siblings share their noise. Like a `Chain`, this can
run in a CUDA graph.
"""

from torch import Tensor

from sglang_bridge.noise import Noise, keys_for
from sglang_bridge.proposer import Proposer


def noisy_logits(proposer: Proposer, slots: Tensor, positions: Tensor, logits: Tensor) -> Tensor:
    """Adds Gumbel noise to the draft's `logits`, a row for each branch, at its request's position.

    Their softmax then estimates how likely the target is to pick each token, given that noise.
    """
    token_ids, temperatures = proposer.vocabulary.token_ids, proposer.temperatures[slots]
    is_greedy = temperatures == 0
    probs = (logits[:, : len(token_ids)] / temperatures.masked_fill(is_greedy, 1)[:, None]).softmax(
        1
    )
    return (
        Noise(keys_for(proposer.seeds[slots], positions), is_greedy).scores(probs, token_ids).log()
    )
