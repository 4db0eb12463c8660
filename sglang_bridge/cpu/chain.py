"""Cache and verification ops for a chain of draft tokens (top-k 1).

Names and argument order are those of `sgl_kernel`. `table` is SGLang's `req_to_token`: a row per
request that gives the cache slot of each position. Results are written into the given tensors.
"""

import ctypes
from typing import NoReturn

import torch
from torch import Tensor


def _spans(rows: Tensor, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the table coordinates of each row's span, back to back."""
    lengths = (ends - starts).long()
    shift = (starts - (lengths.cumsum(0) - lengths)).repeat_interleave(lengths)
    return rows.long().repeat_interleave(lengths), torch.arange(len(shift)) + shift


def assign_extend_cache_locs_cpu(
    rows: Tensor, table: Tensor, starts: Tensor, ends: Tensor, out: Tensor, width: int
) -> None:
    slots = table[_spans(rows, starts, ends)]
    out[: len(slots)] = slots


def assign_draft_cache_locs_contiguous_cpu(
    rows: Tensor, table: Tensor, lengths: Tensor, out: Tensor, width: int, topk: int, steps: int
) -> None:
    assign_extend_cache_locs_cpu(rows, table, lengths, lengths + topk * steps, out, width)


def assign_req_to_token_pool_cpu(
    rows: Tensor, table: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, width: int
) -> None:
    row, column = _spans(rows, starts, ends)
    table[row, column] = slots[: len(row)].to(table.dtype)


def build_draft_decode_metadata_cpu(
    table: Tensor, rows: Tensor, lengths: Tensor, topk: int, steps: int, width: int
) -> Tensor:
    return table[rows]


def build_tree_kernel_efficient_cpu(
    parents: Tensor,
    top_indices: Tensor,
    lengths: Tensor,
    tree_mask: Tensor,
    positions: Tensor,
    node_index: Tensor,
    next_node: Tensor,
    next_sibling: Tensor,
    topk: int,
    steps: int,
    nodes: int,
    mask_mode: int,
) -> None:
    if topk != 1:
        raise NotImplementedError("The CPU engine needs --speculative-eagle-topk 1.")
    batch, depth = len(lengths), torch.arange(nodes)
    positions.copy_((lengths[:, None] + depth).flatten())
    node_index.copy_(torch.arange(batch * nodes).view(batch, nodes))
    next_node[:, :-1] = depth[1:]
    tree_mask[: batch * nodes * nodes] = (depth[:, None] >= depth).flatten().repeat(batch)


def verify_tree_greedy_cpu(
    *,
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    retrive_index: Tensor,
    retrive_next_token: Tensor,
    retrive_next_sibling: Tensor,
    target_predict: Tensor,
) -> None:
    accepted = (candidates[:, 1:] == target_predict[:, :-1]).cumprod(1).sum(1)
    depth = accept_index.shape[1]
    kept = torch.arange(depth) <= accepted[:, None]
    predicts.copy_(target_predict.flatten())
    accept_token_num.copy_(accepted)
    accept_index.copy_(retrive_index[:, :depth].where(kept, -1))


def fill_bonus_tokens_cpu(tokens: Tensor, lengths: Tensor, out: Tensor, stride: int) -> None:
    out.copy_(tokens.flatten()[torch.arange(len(lengths)) * stride + lengths - 1])


def fill_accept_out_cache_loc_cpu(accept_index: Tensor, slots: Tensor, out: Tensor) -> None:
    accepted = slots[accept_index[accept_index >= 0]]
    out[: len(accepted)] = accepted


def copy_all_layer_kv_cache_cpu(
    addresses: Tensor, row_bytes: Tensor, targets: Tensor, sources: Tensor
) -> None:
    for address, size in zip(addresses.tolist(), row_bytes.tolist(), strict=True):
        # Read everything first: a source row may also be a target.
        rows = [ctypes.string_at(address + slot * size, size) for slot in sources.tolist()]
        for slot, row in zip(targets.tolist(), rows, strict=True):
            ctypes.memmove(address + slot * size, row, size)


def rotate_input_ids_cpu(*args: object) -> NoReturn:
    raise NotImplementedError("The CPU engine does not run multi-layer EAGLE.")
