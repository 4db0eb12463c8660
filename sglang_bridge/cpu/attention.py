"""Causal attention over SGLang's KV cache, with the signatures of `torch.ops.sgl_kernel`."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# Beyond this many new tokens a request is cheaper alone than padded into a batch.
_MAX_BATCHED_QUERIES = 16


def _attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    lengths: Tensor,
    scale: float,
    tree: Tensor | None = None,
) -> Tensor:
    """Attends from the last tokens of each request. `queries` is [requests, new, heads, dim]."""
    requests, new, heads, dim = queries.shape
    kv_heads = keys.shape[1]
    position = torch.arange(int(lengths.max()))
    slots = slots[:, : len(position)].where(position < lengths[:, None], 0).flatten()
    own = lengths[:, None] - new + torch.arange(new)
    visible = position <= own[..., None]
    if tree is not None:
        ancestors = tree[: requests * new * new].view(requests, new, new)
        visible.scatter_(2, own[:, None].expand_as(ancestors), ancestors)

    def gather(cache: Tensor) -> Tensor:
        return cache.index_select(0, slots).view(requests, -1, *cache.shape[1:]).transpose(1, 2)

    # Heads that share a KV head become extra query rows, so the cache is read once.
    grouped = queries.transpose(1, 2).reshape(requests, kv_heads, -1, dim)
    mask = visible.repeat(1, heads // kv_heads, 1)[:, None]
    out = scaled_dot_product_attention(grouped, gather(keys), gather(values), mask, scale=scale)
    return out.reshape(requests, heads, new, -1).transpose(1, 2)


def extend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    lengths: Tensor,
    new_counts: Tensor,
    scale: float,
    tree: Tensor | None = None,
) -> Tensor:
    """Returns attention for the new tokens of all requests, which `query` holds back to back.

    `slots` has a row of KV cache slots for each request. `tree` is a flat mask of
    [requests, new, new], for when each new token sees only its ancestors among the new ones.
    """
    counts = new_counts.tolist()
    if tree is not None or (len(set(counts)) == 1 and counts[0] <= _MAX_BATCHED_QUERIES):
        batched = query.unflatten(0, (len(counts), -1))
        return _attend(batched, keys, values, slots, lengths, scale, tree).flatten(0, 1)
    each = zip(query.split(counts), slots, lengths, strict=True)
    return torch.cat(
        [_attend(q[None], keys, values, s[None], n[None], scale)[0] for q, s, n in each]
    )


def back_to_back(lengths: Tensor) -> Tensor:
    """Returns the slots of requests whose keys follow each other in one tensor."""
    return (lengths.cumsum(0) - lengths)[:, None] + torch.arange(int(lengths.max()))


def require_plain(logit_cap: float, cross: bool, window: int, sinks: Tensor | None) -> None:
    """Raises for a kind of attention that the CPU engine does not compute."""
    if logit_cap or cross or window > 0 or sinks is not None:
        raise NotImplementedError(
            "The CPU engine has plain causal attention only: no logit cap, cross-attention, "
            "sliding window or sinks. Run this model on a GPU."
        )


def extend_attention_cpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    keys: Tensor,
    values: Tensor,
    key_scale: float,
    value_scale: float,
    table: Tensor,
    rows: Tensor,
    lengths: Tensor,
    new_counts: Tensor,
    new_starts: Tensor,
    most_new: int,
    scale: float,
    logit_cap: float,
    cross: bool,
    window: int,
    encoder_lengths: Tensor | None,
    sinks: Tensor | None,
    tree_mask: Tensor | None = None,
    is_causal: bool = True,
) -> None:
    require_plain(logit_cap, cross, window, sinks)
    real = int(new_counts.sum())  # DP attention pads a batch to the size of other ranks'
    out[real:] = 0
    slots, lengths = table[rows[: len(new_counts)]], lengths[: len(new_counts)]
    if key is not None and key.shape[1:] != keys.shape[1:]:  # MLA's prefill expands the cache
        keys, values, slots = key, value, back_to_back(lengths)
    out[:real] = extend(query[:real], keys, values, slots, lengths, new_counts, scale, tree_mask)


def decode_attention_cpu(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    key_scale: float,
    value_scale: float,
    out: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    new_slots: Tensor,
    scratch: Tensor,
    table: Tensor,
    rows: Tensor,
    lengths: Tensor,
    scale: float,
    logit_cap: float,
    cross: bool,
    window: int,
    encoder_lengths: Tensor | None,
    sinks: Tensor | None,
) -> None:
    require_plain(logit_cap, cross, window, sinks)
    real = min(len(rows), len(lengths))
    if key is not None and value is not None:
        for cache, new in ((keys, key), (values, value)):
            cache[new_slots[:real]] = new.reshape(-1, *cache.shape[1:])[:real].to(cache.dtype)
    slots = table[rows[:real]]
    out[real:] = 0
    out[:real] = _attend(query[:real, None], keys, values, slots, lengths[:real], scale)[:, 0]
