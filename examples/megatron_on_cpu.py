"""A megatron-core GPTModel without a GPU, from a Hugging Face Llama or Qwen3 checkpoint.

It stands in for your own model provider and checkpoint loading, and has no specroll in it.
"""

from contextlib import nullcontext

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from transformers import AutoModelForCausalLM


def patch_torch():
    """megatron-core names the GPU even where it needs none."""

    def on_cpu(make):
        def making(*args, **options):
            return make(
                *args, **options | ({"device": "cpu"} if options.get("device") == "cuda" else {})
            )

        return making

    torch.ones, torch.zeros, torch.empty = map(on_cpu, (torch.ones, torch.zeros, torch.empty))
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    tensor_parallel.get_cuda_rng_tracker().fork = lambda *_: nullcontext()


def load_weights(model, source):
    """Gives this rank its shards of the Hugging Face model `source`."""
    group = parallel_state.get_tensor_model_parallel_group()

    def shard(tensor, dim=0):
        return tensor.chunk(group.size(), dim)[group.rank()]

    def vocabulary(matrix):
        return shard(torch.nn.functional.pad(matrix, (0, 0, 0, model.vocab_size - len(matrix))))

    copies = []
    if model.pre_process:
        copies += [(model.embedding.word_embeddings, vocabulary(source.model.embed_tokens.weight))]
    if model.post_process:
        copies += [(model.decoder.final_layernorm, source.model.norm.weight)]
        if model.output_layer.weight is not None:
            copies += [(model.output_layer, vocabulary(source.lm_head.weight))]
    for layer in model.decoder.layers:
        theirs = source.model.layers[layer.layer_number - 1]
        attention, mlp, groups = theirs.self_attn, theirs.mlp, source.config.num_key_value_heads
        projections = (attention.q_proj, attention.k_proj, attention.v_proj)
        qkv = torch.cat([p.weight.unflatten(0, (groups, -1)) for p in projections], 1).flatten(0, 1)
        copies += [
            (layer.input_layernorm, theirs.input_layernorm.weight),
            (layer.self_attention.linear_qkv, shard(qkv)),
            (layer.self_attention.linear_proj, shard(attention.o_proj.weight, 1)),
            (layer.pre_mlp_layernorm, theirs.post_attention_layernorm.weight),
            (
                layer.mlp.linear_fc1,
                torch.cat([shard(mlp.gate_proj.weight), shard(mlp.up_proj.weight)]),
            ),
            (layer.mlp.linear_fc2, shard(mlp.down_proj.weight, 1)),
        ]
        if model.config.qk_layernorm:
            copies += [
                (layer.self_attention.q_layernorm, attention.q_norm.weight),
                (layer.self_attention.k_layernorm, attention.k_norm.weight),
            ]
    for module, weight in copies:
        module.weight.data.copy_(weight)


def load_model(name, tensor_parallel_size, revision=None):
    patch_torch()
    parallel_state.initialize_model_parallel(tensor_parallel_size)
    source = AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=torch.float32)
    hf, has_qk_norm = source.config, source.config.model_type == "qwen3"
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
        qk_layernorm=has_qk_norm,
        attention_dropout=0,
        hidden_dropout=0,
        use_cpu_initialization=True,
        tensor_model_parallel_size=tensor_parallel_size,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(qk_layernorm=has_qk_norm, normalization="RMSNorm"),
        vocab_size=-(-hf.vocab_size // 128) * 128,
        max_sequence_length=hf.max_position_embeddings,
        position_embedding_type="rope",
        rotary_base=hf.rope_parameters["rope_theta"],
        share_embeddings_and_output_weights=hf.tie_word_embeddings,
    )
    load_weights(model, source)
    return model


def sum_replicated_gradients(model):
    """Each rank's heads give only a part of these. Megatron's own schedules do this for you."""
    for name, parameter in model.named_parameters():
        if "q_layernorm" in name or "k_layernorm" in name:
            torch.distributed.all_reduce(
                parameter.grad, group=parallel_state.get_tensor_model_parallel_group()
            )
