import pytest
import torch

from draft import TokenMasks


def test_log_probs_and_their_gradient_equal_the_dense_form_without_keeping_it():
    torch.manual_seed(0)
    bitmasks = torch.randint(-(2**31), 2**31, (5, 2), dtype=torch.int32) | 1
    masks, tokens = (
        TokenMasks(bitmasks, torch.randint(5, (600,))),
        torch.zeros(600, dtype=torch.long),
    )
    logits, weights = torch.randn(600, 70, requires_grad=True), torch.randn(600)
    allowed = masks.allowed(torch.arange(70))
    assert not allowed[:, 64:].any()  # the trainer's padding
    dense = (logits / 0.7).masked_fill(~allowed, -torch.inf).log_softmax(-1)[:, 0]

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        ours = masks.log_probs(logits, tokens, 0.7)
    assert {tensor.data_ptr() for tensor in saved} == {logits.data_ptr(), tokens.data_ptr()}
    torch.testing.assert_close(ours, dense)
    torch.testing.assert_close(*(torch.autograd.grad(y, logits, weights) for y in (ours, dense)))
    with pytest.raises(ValueError, match="a row of logits for each mask"):
        masks.log_probs(logits[1:], tokens)
