"""The ops that a healthy chain doesn't exercise, or exercises only in part."""

import ctypes

import pytest
import torch

from sglang_bridge.cpu import attention, linear, tree


def extend(new_counts, lengths, window=0):
    """Returns our attention and a token-by-token reference, over scattered cache slots."""
    torch.manual_seed(0)
    keys, values = torch.randn(2, 200, 2, 8)
    table, rows = torch.randperm(200).view(4, 50).int(), torch.tensor([2, 0, 3])
    counts, query = torch.tensor(new_counts), torch.randn(sum(new_counts), 6, 8)
    out, starts = torch.empty_like(query), counts.cumsum(0) - counts
    attention.extend_attention_cpu(
        *(query, None, None, out, keys, values, 1.0, 1.0, table, rows, torch.tensor(lengths)),
        *(counts, starts, max(new_counts), 0.3, 0.0, False, window, None, None),
    )
    expected = []
    for row, count, length in zip(rows, new_counts, lengths, strict=True):
        for seen in range(length - count + 1, length + 1):
            slots = table[row, :seen][-window:]
            k, v = (cache[slots].repeat_interleave(3, 1) for cache in (keys, values))
            weights = (0.3 * (k * query[len(expected)]).sum(-1)).softmax(0)
            expected.append((weights[..., None] * v).sum(0))
    return out, torch.stack(expected)


@pytest.mark.parametrize("window", [0, 8])
@pytest.mark.parametrize("new_counts", [[4, 4, 4], [1, 1, 1], [9, 1, 20]])
def test_attention_equals_a_token_by_token_reference(new_counts, window):
    torch.testing.assert_close(*extend(new_counts, [9, 40, 23], window))


def test_a_window_over_a_tree_counts_only_a_tokens_ancestors():
    query, keys, values = torch.randn(3, 8, 1, 4, generator=torch.Generator().manual_seed(0))
    ancestors = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]], dtype=torch.bool).flatten()
    sizes = torch.arange(8)[None], torch.tensor([8]), torch.tensor([3])
    out = attention.extend(query[5:], keys, values, *sizes, 1.0, ancestors, window=3)
    for place, seen in enumerate([[3, 4, 5], [4, 5, 6], [4, 5, 7]]):
        weights = (keys[seen, 0] @ query[5 + place, 0]).softmax(0)
        torch.testing.assert_close(out[place, 0], weights @ values[seen, 0])


def test_cache_rows_that_overlap_are_read_before_they_are_written():
    cache = torch.arange(12.0).view(4, 3)
    expected = cache[[0, 0, 1, 3]]
    addresses, sizes = torch.tensor([cache.data_ptr()]), torch.tensor([12])
    tree.copy_all_layer_kv_cache_cpu(addresses, sizes, torch.tensor([1, 2]), torch.tensor([0, 1]))
    assert cache.equal(expected)


def test_accepted_slots_are_packed():
    out = torch.zeros(6, dtype=torch.long)
    accepted = torch.tensor([0, -1, -1, 3, 4, -1])
    tree.fill_accept_out_cache_loc_cpu(accepted, torch.arange(10, 16), out)
    assert out.tolist() == [10, 13, 14, 0, 0, 0]


@pytest.mark.parametrize("changed", ["weight", "copy"])
def test_a_packed_weight_follows_its_parameter_after_a_push_or_a_digest(changed):
    layer, inputs = torch.nn.Linear(40, 24).requires_grad_(False), torch.randn(4, 40)
    torch.testing.assert_close(linear.linear(layer, inputs, layer.bias), layer(inputs))
    copy = linear._copies[layer]
    linear.refresh_copies()
    linear.linear(layer, inputs, layer.bias)
    assert linear._copies[layer] is copy

    if changed == "weight":
        layer.weight.data[3, 3] += 1
    else:
        ctypes.memset(torch.ops.mkldnn.data_ptr(copy.packed), 0, 4)
    assert not linear.linear(layer, inputs, layer.bias).allclose(layer(inputs), atol=1e-5)
    linear.refresh_copies()
    torch.testing.assert_close(linear.linear(layer, inputs, layer.bias), layer(inputs))
