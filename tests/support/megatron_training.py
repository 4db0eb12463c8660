"""What megatron-core's training paths need in order to run on CPU, where they expect its CUDA
layers: sequence parallelism, packed and context-parallel attention, recompute and its schedules.
"""

from functools import partial
from itertools import pairwise

import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.tensor_parallel.mappings import gather_from_sequence_parallel_region
from megatron.core.transformer import transformer_block
from torch.nn.functional import scaled_dot_product_attention

torch.tensor = partial(
    lambda make, *args, pin_memory=None, **options: make(*args, **options), torch.tensor
)
megatron_random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
megatron_random._set_cuda_rng_state = lambda *_, **__: None


class Norm(torch.nn.RMSNorm):
    def __init__(self, config, hidden_size, eps):
        super().__init__(hidden_size, eps)


def zigzag(sequence, rank, size):
    pieces = sequence.chunk(2 * size)
    return torch.cat([pieces[rank], pieces[-1 - rank]])


class Attention(torch.nn.Module):
    """Causal, within each packed sequence, over the keys of all context-parallel ranks."""

    def __init__(self, **_):
        super().__init__()

    def forward(self, query, key, value, mask, *, packed_seq_params=None, **_):
        group = parallel_state.get_context_parallel_group()
        size, packed = group.size(), packed_seq_params is not None
        edges = packed_seq_params.cu_seqlens_q.tolist() if packed else [0, size * len(query)]
        spans = [torch.arange(start, stop) for start, stop in pairwise(edges)]
        held = [torch.cat([zigzag(span, rank, size) for span in spans]) for rank in range(size)]
        mine, all_ = held[group.rank()], torch.cat(held)
        owner = partial(torch.bucketize, boundaries=torch.tensor(edges), right=True)
        visible = (all_ <= mine[:, None]) & (owner(all_) == owner(mine)[:, None])
        key, value = (gather_from_sequence_parallel_region(t, group=group) for t in (key, value))
        heads_first = (t.movedim(0, -2) for t in (query, key, value))
        out = scaled_dot_product_attention(*heads_first, visible, enable_gqa=True).movedim(-2, 0)
        return out.contiguous() if packed else out.flatten(2)


def adapt(spec):
    transformer_block.LayerNormImpl = Norm
    layer, attention = spec.submodules, spec.submodules.self_attention.submodules
    layer.input_layernorm = layer.pre_mlp_layernorm = Norm
    if "Norm" in attention.q_layernorm.__name__:
        attention.q_layernorm = attention.k_layernorm = Norm
    attention.core_attention = Attention


def forward_backward(chunks, micro_batches, packed):
    """Megatron's own schedule. Each micro-batch is a list of sequences."""
    group = parallel_state.get_context_parallel_group()

    def step(data, model):
        sequences = next(data)
        mine = [zigzag(tokens, group.rank(), group.size()) for tokens in sequences]
        if not packed:
            out = model(torch.stack(mine), None, None)
        else:
            ends = torch.tensor([0, *map(len, sequences)]).cumsum(0).int()
            longest = max(map(len, sequences))
            layout = PackedSeqParams("thd", ends, ends, max_seqlen_q=longest, max_seqlen_kv=longest)
            out = model(
                input_ids=torch.cat(mine)[None],
                position_ids=None,
                attention_mask=None,
                packed_seq_params=layout,
            )
        return out, lambda logits: (logits.square().mean(), {})

    feeds = [iter(micro_batches) for _ in chunks]
    get_forward_backward_func()(
        forward_step_func=step,
        data_iterator=feeds,
        model=chunks,
        num_microbatches=len(micro_batches),
        seq_length=sum(map(len, micro_batches[0])) if packed else len(micro_batches[0][0]),
        micro_batch_size=1 if packed else len(micro_batches[0]),
    )
