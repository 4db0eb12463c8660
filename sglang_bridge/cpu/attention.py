"""Causal attention over SGLang's KV cache, with the signatures of `torch.ops.sgl_kernel`."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# Beyond this many new tokens a request is cheaper alone than padded into a batch.
_MAX_BATCHED_QUERIES = 16


def _causal_mask(lengths: Tensor, new: int) -> Tensor:
    """Returns what is added to the scores of the `new` last tokens: [requests, new, longest]."""
    own = lengths[:, None] - new + torch.arange(new)
    return torch.where(torch.arange(int(lengths.max())) <= own[..., None], 0.0, -torch.inf)


@lru_cache(maxsize=1)
def _layout(lengths: tuple[int, ...], new: int, group: int) -> tuple[Tensor, Tensor]:
    """Returns which cache positions are padding, and the mask. A pass's layers share them."""
    mask = _causal_mask(torch.tensor(lengths), new)
    return mask[:, -1] < 0, mask.repeat(1, group, 1)[:, None]


def _attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    lengths: Tensor,
    scale: float,
    tree: Tensor | None = None,
    window: int = 0,
) -> Tensor:
    """Attends from the last tokens of each request. `queries` is [requests, new, heads, dim]."""
    requests, new, heads, dim = queries.shape
    kv_heads = keys.shape[1]
    is_padding, mask = _layout(tuple(lengths.tolist()), new, heads // kv_heads)
    slots = slots[:, : mask.shape[-1]].masked_fill(is_padding, 0).flatten()
    if tree is not None:
        ancestors = torch.where(tree[: requests * new * new], 0.0, -torch.inf).view(-1, 1, new, new)
        columns = (lengths[:, None] - new + torch.arange(new))[:, None, None]
        ancestors = ancestors.repeat(1, 1, heads // kv_heads, 1)
        mask = mask.scatter(3, columns.expand_as(ancestors), ancestors)
    if window > 0:  # the last tokens that each one sees, which in a tree are not side by side
        is_seen = mask == 0
        seen_later = is_seen.sum(-1, keepdim=True) - is_seen.cumsum(-1)
        mask = mask.masked_fill(seen_later >= window, -torch.inf)

    def gather(cache: Tensor) -> Tensor:
        return cache.index_select(0, slots).view(requests, -1, *cache.shape[1:]).transpose(1, 2)

    # Heads that share a KV head become extra query rows, so the cache is read once.
    grouped = queries.transpose(1, 2).reshape(requests, kv_heads, -1, dim)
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
    window: int = 0,
) -> Tensor:
    """Returns attention for the new tokens of all requests, which `query` holds back to back.

    `slots` has a row of KV cache slots for each request. `tree` is a flat mask of
    [requests, new, new], for when each new token sees only its ancestors among the new ones. With
    a `window`, a token sees that many, itself included.
    """
    counts = new_counts.tolist()
    if tree is not None or (len(set(counts)) == 1 and counts[0] <= _MAX_BATCHED_QUERIES):
        batched = query.unflatten(0, (len(counts), -1))
        return _attend(batched, keys, values, slots, lengths, scale, tree, window).flatten(0, 1)
    each = zip(query.split(counts), slots, lengths, strict=True)
    return torch.cat(
        [
            _attend(q[None], keys, values, s[None], n[None], scale, None, window)[0]
            for q, s, n in each
        ]
    )


def _slots(table: Tensor, rows: Tensor, lengths: Tensor) -> Tensor:
    return table[:, : max(lengths.tolist())].index_select(0, rows[: len(lengths)])


def back_to_back(lengths: Tensor) -> Tensor:
    """Returns the slots of requests whose keys follow each other in one tensor."""
    return (lengths.cumsum(0) - lengths)[:, None] + torch.arange(int(lengths.max()))


def require_plain(logit_cap: float, cross: bool, sinks: Tensor | None) -> None:
    """Raises for a kind of attention that the CPU engine does not compute."""
    if logit_cap or cross or sinks is not None:
        raise NotImplementedError(
            "The CPU engine has plain causal attention only: no logit cap, cross-attention or "
            "sinks. Run this model on a GPU."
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
    require_plain(logit_cap, cross, sinks)
    real = int(new_counts.sum())  # DP attention pads a batch to the size of other ranks'
    out[real:] = 0
    lengths = lengths[: len(new_counts)]
    slots = _slots(table, rows, lengths)
    if key is not None and key.shape[1:] != keys.shape[1:]:  # MLA's prefill expands the cache
        keys, values, slots = key, value, back_to_back(lengths)
    out[:real] = extend(
        query[:real], keys, values, slots, lengths, new_counts, scale, tree_mask, window
    )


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
    require_plain(logit_cap, cross, sinks)
    real = min(len(rows), len(lengths))
    if key is not None and value is not None:
        for cache, new in ((keys, key), (values, value)):
            cache[new_slots[:real]] = new.reshape(-1, *cache.shape[1:])[:real].to(cache.dtype)
    slots = _slots(table, rows, lengths[:real])
    out[real:] = 0
    out[:real] = _attend(
        query[:real, None], keys, values, slots, lengths[:real], scale, None, window
    )[:, 0]
