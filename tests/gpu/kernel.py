"""Compares the noise's kernel with plain torch. On a CPU it needs `TRITON_INTERPRET=1`."""

import torch

from sglang_bridge import noise_kernel
from sglang_bridge.noise import Noise, keys_for


def compare(device, size):
    torch.manual_seed(0)
    seeds = torch.tensor([0, 1, -1, 2**63 - 1, 7, 7])
    plain = Noise(keys_for(seeds, torch.arange(6)), torch.arange(6) == 4)
    probs = torch.randn(6, size).softmax(1) * (torch.rand(6, size) < 0.5)
    probs[5] = torch.arange(size) == size - 1
    tokens, moved = torch.randperm(2 * size)[:size], [each.to(device) for each in (probs, *plain)]
    scores = noise_kernel.scores(*moved, tokens.to(device)).cpu()
    torch.testing.assert_close(scores, plain.scores(probs, tokens), rtol=1e-5, atol=0)
    assert noise_kernel.pick(*moved).cpu().equal(plain.pick(probs))
