import pytest
import torch

from draft import TokenMasks
from specroll_core import log_probs
from specroll_core.log_probs import FromHidden, FromLogits, LogitTransform, Sampling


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
    assert {tensor.data_ptr() for tensor in saved} == {logits.data_ptr()}
    torch.testing.assert_close(ours, dense)
    torch.testing.assert_close(*(torch.autograd.grad(y, logits, weights) for y in (ours, dense)))
    with pytest.raises(ValueError, match="a row of logits for each mask"):
        masks.log_probs(logits[1:], tokens)


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.5), LogitTransform(2, 3)])
def test_both_forms_equal_the_dense_one_over_many_blocks(transform, monkeypatch):
    monkeypatch.setitem(log_probs._BLOCK_ELEMENTS, "cpu", 40 * 64)
    torch.manual_seed(0)
    bitmasks = torch.randint(-(2**31), 2**31, (5, 7), dtype=torch.int32)
    bitmasks[0, :4] = 0  # whole blocks with nothing allowed
    masks, vocab_size = TokenMasks(bitmasks, torch.randint(5, (40,))), 210
    allowed, rows = masks.allowed(torch.arange(vocab_size)), torch.randint(30, (40,))
    tokens, weights = torch.multinomial(allowed.float(), 1)[:, 0], torch.randn(40)
    inputs = hidden, head = [torch.randn(n, 8, requires_grad=True) for n in (30, 256)]

    def logits():
        scores = transform.scale * hidden @ head.T
        return transform.cap * (scores / transform.cap).tanh() if transform.cap else scores

    scaled = (logits()[rows, :vocab_size] / 0.7).masked_fill(~allowed, -torch.inf)
    dense = scaled.log_softmax(-1)[range(40), tokens]
    expected = dense, torch.autograd.grad(dense, inputs, weights)
    for ours in (
        FromLogits.apply(logits(), rows, Sampling(tokens, masks, 0.7, vocab_size)),
        FromHidden.apply(hidden[rows], head, Sampling(tokens, masks, 0.7, vocab_size, transform)),
    ):
        found = ours, torch.autograd.grad(ours, inputs, weights)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
