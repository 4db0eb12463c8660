"""Cache and verification ops for a tree of draft tokens. A chain is a tree with top-k 1.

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
    """Returns a row for each of a request's `topk` branches: its prefix, then its own slots."""
    position, lengths = torch.arange(int(lengths.max()) + steps), lengths[:, None, None]
    is_drafted = (lengths <= position) & (position < lengths + steps)
    columns = position + is_drafted * steps * torch.arange(topk)[:, None]
    return table[rows[:, None, None], columns].flatten(0, 1)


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
    # Node 0 is the last sampled token. Node n is candidate `top_indices[n - 1]`, and candidate c is
    # a child of candidate `parents[c // topk]`, or of node 0 if c is below `topk`.
    first_children, siblings, paths = [], [], []
    for expanded, chosen in zip(parents.tolist(), top_indices.tolist(), strict=True):
        node_of = {candidate: node for node, candidate in enumerate(chosen, 1)}
        parent_of = [node_of.get(expanded[c // topk]) if c >= topk else 0 for c in chosen]
        first_child, sibling, path = [-1] * nodes, [-1] * nodes, [[0]]
        for node, parent in enumerate(parent_of, 1):
            path.append([*path[parent or 0], node])
            if parent is not None:  # a child that ties with its parent may be chosen without it
                sibling[node], first_child[parent] = first_child[parent], node
        first_children.append(first_child)
        siblings.append(sibling)
        paths += [[node in own for node in range(nodes)] for own in path]
    visible = torch.tensor(paths)
    positions.copy_(lengths.repeat_interleave(nodes) + visible.sum(1) - 1)
    node_index.copy_(torch.arange(len(visible)).view(-1, nodes))
    next_node.copy_(torch.tensor(first_children))
    next_sibling.copy_(torch.tensor(siblings))
    tree_mask[: visible.numel()] = visible.flatten()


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
    paths, depth = [], accept_index.shape[1]
    columns = (candidates, target_predict, retrive_next_token, retrive_next_sibling, retrive_index)
    for drafted, wanted, first_child, sibling, index in zip(
        *(column.tolist() for column in columns), strict=True
    ):
        path, node = [0], first_child[0]
        while node >= 0:
            if drafted[node] == wanted[path[-1]]:
                path.append(node)
                node = first_child[node]
            else:
                node = sibling[node]
        paths.append([index[node] for node in path] + [-1] * (depth - len(path)))
    predicts.copy_(target_predict.flatten())
    accept_index.copy_(torch.tensor(paths))
    accept_token_num.copy_((accept_index >= 0).sum(1) - 1)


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
