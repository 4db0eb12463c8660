"""A real megatron-core GPTModel on CPU. Import it only in a trainer's process: it patches torch."""

import zlib

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_decoder_block_spec,
    get_gpt_layer_local_spec,
    get_gpt_mtp_block_spec,
)
from megatron.core.transformer import (
    MLATransformerConfig,
    TransformerConfig,
    multi_latent_attention,
)
from megatron.core.transformer.moe import moe_utils

from examples.megatron_on_cpu import patch_torch

patch_torch()
moe_utils.te_general_gemm = None  # undefined without Transformer Engine
multi_latent_attention.TELinear = type("Absent", (), {})

PADDED_VOCAB = 512


def build(hf, *, tp, pp, ep=1, etp=None, cp=1, chunks=None, adapt=None, **options):
    """This rank's chunks of a random model with the Hugging Face config `hf`."""
    parallel_state.initialize_model_parallel(
        tp,
        pp,
        chunks,
        context_parallel_size=cp,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=etp,
    )
    moe, qwen3 = hf.model_type == "qwen3_moe", hf.model_type.startswith("qwen3")
    experts = {}
    if moe:
        experts = {
            "num_moe_experts": hf.num_experts,
            "moe_router_topk": hf.num_experts_per_tok,
            "moe_ffn_hidden_size": hf.moe_intermediate_size,
            "moe_router_load_balancing_type": "none",
        }
    config = TransformerConfig(
        num_layers=hf.num_hidden_layers,
        hidden_size=hf.hidden_size,
        num_attention_heads=hf.num_attention_heads,
        num_query_groups=hf.num_key_value_heads,
        kv_channels=hf.head_dim,
        ffn_hidden_size=hf.intermediate_size,
        normalization="RMSNorm",
        layernorm_epsilon=hf.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        add_qkv_bias=hf.model_type == "qwen2",
        qk_layernorm=qwen3,
        context_parallel_size=cp,
        attention_dropout=0,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        virtual_pipeline_model_parallel_size=chunks,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=etp,
        **{"hidden_dropout": 0} | experts | options,
    )
    spec = get_gpt_layer_local_spec(
        experts.get("num_moe_experts"), qk_layernorm=qwen3, normalization="RMSNorm"
    )
    if adapt:
        adapt(spec)
    return [
        GPTModel(
            config,
            spec,
            vocab_size=PADDED_VOCAB,
            max_sequence_length=128,
            pre_process=parallel_state.is_pipeline_first_stage(False, stage),
            post_process=parallel_state.is_pipeline_last_stage(False, stage),
            position_embedding_type="rope",
            rotary_base=hf.rope_parameters["rope_theta"],
            share_embeddings_and_output_weights=hf.tie_word_embeddings,
            vp_stage=stage,
        ).eval()
        for stage in (range(chunks) if chunks else [None])
    ]


class _Attention(torch.nn.Module):
    """Megatron's own local attention takes no values of another size than the keys."""

    def __init__(self, softmax_scale=None, **_):
        super().__init__()
        self._scale = softmax_scale

    def forward(self, query, key, value, *_, **__):
        heads_first = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
        mixed = torch.nn.functional.scaled_dot_product_attention(
            *heads_first, is_causal=True, scale=self._scale, enable_gqa=True
        )
        return mixed.permute(2, 0, 1, 3).flatten(2)


def build_with_shared_experts(hf, *, tp, ep):
    """GLM-4.5 or DeepSeek-V3, with a router bias and an MTP layer."""
    parallel_state.initialize_model_parallel(
        tp, expert_model_parallel_size=ep, expert_tensor_parallel_size=tp // ep
    )
    rope = hf.rope_parameters
    kind, attention = TransformerConfig, {"kv_channels": hf.head_dim, "add_qkv_bias": True}
    if hf.model_type == "deepseek_v3":
        kind, attention = (
            MLATransformerConfig,
            {
                "q_lora_rank": hf.q_lora_rank,
                "kv_lora_rank": hf.kv_lora_rank,
                "qk_head_dim": hf.qk_nope_head_dim,
                "qk_pos_emb_head_dim": hf.qk_rope_head_dim,
                "v_head_dim": hf.v_head_dim,
                "rotary_scaling_factor": rope["factor"],
                "original_max_position_embeddings": rope["original_max_position_embeddings"],
                "mscale_all_dim": 1.0,
            },
        )
    config = kind(
        num_layers=hf.num_hidden_layers,
        hidden_size=hf.hidden_size,
        num_attention_heads=hf.num_attention_heads,
        num_query_groups=hf.num_key_value_heads,
        ffn_hidden_size=hf.intermediate_size,
        normalization="RMSNorm",
        layernorm_epsilon=hf.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        qk_layernorm=True,
        use_cpu_initialization=True,
        tensor_model_parallel_size=tp,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=tp // ep,
        num_moe_experts=hf.n_routed_experts,
        moe_layer_freq=[0, 1],
        moe_ffn_hidden_size=hf.moe_intermediate_size,
        moe_shared_expert_intermediate_size=hf.moe_intermediate_size,
        moe_router_topk=hf.num_experts_per_tok,
        moe_router_score_function="sigmoid",
        moe_router_enable_expert_bias=True,
        moe_router_topk_scaling_factor=hf.routed_scaling_factor,
        moe_router_load_balancing_type="none",
        mtp_num_layers=1,
        **attention,
    )
    spec = get_gpt_decoder_block_spec(config, False, normalization="RMSNorm")
    for layer in spec.layer_specs:
        layer.submodules.self_attention.submodules.core_attention = _Attention
    model = GPTModel(
        config,
        spec,
        vocab_size=PADDED_VOCAB,
        max_sequence_length=128,
        position_embedding_type="rope",
        rotary_percent=rope.get("partial_rotary_factor", 1.0),
        mtp_block_spec=get_gpt_mtp_block_spec(config, spec, False),
    )
    for name, bias in model.named_buffers():
        if name.endswith("expert_bias"):
            bias += torch.arange(len(bias)) / 10
    model.mtp_process, config.mtp_num_layers = False, None  # its forward pass needs labels
    return [model.eval()]


def randomise(chunks):
    """Every shard differs from every other, norms and biases too, and replicas are equal."""
    for chunk in chunks:
        stage = (parallel_state.get_pipeline_model_parallel_rank(), chunk.vp_stage)
        for name, parameter in chunk.named_parameters():
            shard = parallel_state.get_tensor_model_parallel_rank()
            if "local_experts" in name:
                shard = parallel_state.get_expert_tensor_and_model_parallel_rank()
            elif "norm" in name or "router" in name:
                shard = None
            vocabulary = not name.startswith(("decoder", "mtp"))
            tied = vocabulary and chunk.share_embeddings_and_output_weights
            identity = ("embedding", shard) if tied else (name, stage, shard)
            generator = torch.Generator().manual_seed(zlib.crc32(repr(identity).encode()))
            parameter.data.normal_(float("norm" in name), 0.1, generator=generator)


def log_probs(chunks, tokens, vocab_size):
    """Of each token but the first, by Megatron's own forward pass. The last stage has them."""
    ids, length = torch.tensor([tokens]), len(tokens)
    mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    for chunk in chunks:
        if not chunk.pre_process:
            hidden = torch.empty(length, 1, chunk.config.hidden_size)
            dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
            chunk.set_input_tensor(hidden)
        with torch.no_grad():
            out = chunk(ids, None, mask, runtime_gather_output=True)
        if not chunk.post_process:
            dist.send(out.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
    if chunk.post_process:
        return out[0, :-1, :vocab_size].log_softmax(-1)[range(length - 1), tokens[1:]].tolist()
    return None


def rename_as_transformer_engine(chunks):
    """Puts the parameters where its fused and grouped layers hold them. It cannot run on CPU."""
    for layer in (layer for chunk in chunks for layer in chunk.decoder.layers):
        layer.self_attention.linear_qkv.layer_norm_weight = layer.input_layernorm.weight
        del layer.input_layernorm
        if not hasattr(layer.mlp, "experts"):
            layer.mlp.linear_fc1.layer_norm_weight = layer.pre_mlp_layernorm.weight
            del layer.pre_mlp_layernorm
            continue
        experts, layer.mlp.experts = layer.mlp.experts.local_experts, torch.nn.Module()
        for linear in ("linear_fc1", "linear_fc2"):
            weights = {f"weight{i}": getattr(e, linear).weight for i, e in enumerate(experts)}
            setattr(layer.mlp.experts, linear, torch.nn.ParameterDict(weights))
