"""The EAGLE3 network, computing what SGLang computes. Parameter names are the checkpoint's."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from draft.config import DraftConfig


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class _Attention(nn.Module):
    """Tensors of heads are [kv heads, query heads per kv head or 1, tokens, head size]."""

    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        self.config = config
        width, head = config.hidden_size, config.head_dim
        self.q_proj = _linear(2 * width, config.num_attention_heads * head)
        self.k_proj = _linear(2 * width, config.num_key_value_heads * head)
        self.v_proj = _linear(2 * width, config.num_key_value_heads * head)
        self.o_proj = _linear(config.num_attention_heads * head, width)

    def _heads(self, flat: Tensor) -> Tensor:
        shape = (len(flat), self.config.num_key_value_heads, -1, self.config.head_dim)
        return flat.view(shape).permute(1, 2, 0, 3)

    def _rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        size = self.config.head_dim
        exponents = torch.arange(0, size, 2, device=heads.device) / size
        angles = positions[:, None] / self.config.rope_theta**exponents
        cos, sin = angles.cos(), angles.sin()
        first, second = heads.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def keys_and_values(self, inputs: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        keys = self._rotate(self._heads(self.k_proj(inputs)), positions)
        return keys, self._heads(self.v_proj(inputs))

    def forward(
        self,
        inputs: Tensor,
        anchors: Tensor,
        context: tuple[Tensor, Tensor],
        chain: list[tuple[Tensor, Tensor]],
    ) -> Tensor:
        """Each anchor sees the context up to itself, and its own earlier draft steps."""
        queries = self._rotate(self._heads(self.q_proj(inputs)), anchors + len(chain))
        queries = queries * self.config.head_dim**-0.5
        keys, values = context
        length = keys.shape[2]
        future = torch.arange(length, device=anchors.device) > anchors[:, None]
        scores = [(queries @ keys.mT).masked_fill(future, -torch.inf)]
        scores += [(queries * key).sum(-1, keepdim=True) for key, _ in chain]
        weights = torch.cat(scores, -1).softmax(-1)
        mixed = weights[..., :length] @ values
        for step, (_, value) in enumerate(chain):
            mixed = mixed + weights[..., length + step, None] * value
        output: Tensor = self.o_proj(mixed.permute(2, 0, 1, 3).flatten(1))
        return output


class _Mlp(nn.Module):
    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        self.gate_proj = _linear(config.hidden_size, config.intermediate_size)
        self.up_proj = _linear(config.hidden_size, config.intermediate_size)
        self.down_proj = _linear(config.intermediate_size, config.hidden_size)

    def forward(self, inputs: Tensor) -> Tensor:
        output: Tensor = self.down_proj(silu(self.gate_proj(inputs)) * self.up_proj(inputs))
        return output


class _Layer(nn.Module):
    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        self.self_attn = _Attention(config)
        self.mlp = _Mlp(config)
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.hidden_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def join(self, embeddings: Tensor, hidden: Tensor) -> Tensor:
        return torch.cat([self.input_layernorm(embeddings), self.hidden_norm(hidden)], -1)


class Eagle3(nn.Module):
    """It has no embedding: in the engine the draft uses the target's."""

    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        self.fc = _linear(3 * config.hidden_size, config.hidden_size)
        self.midlayer = _Layer(config)
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = _linear(config.hidden_size, config.draft_vocab_size)

    def forward(self, aux: Tensor, embeddings: Tensor, anchors: Tensor, steps: int) -> Tensor:
        """Logits [steps, anchors, draft vocabulary] for one sequence.

        `aux[t]` holds the target's hidden states at token t, and `embeddings[t]` is that token's
        embedding. At anchor t the target has just sampled token t + 1, and step j predicts token
        t + 2 + j from the true tokens before it. Steps beyond the sequence's end mean nothing.
        """
        layer, last = self.midlayer, len(aux) - 1
        seen = int(anchors.max()) + 1
        fused = self.fc(aux[:seen])
        joined = layer.join(embeddings[1 : seen + 1], fused)
        context = layer.self_attn.keys_and_values(joined, torch.arange(seen, device=aux.device))

        hidden, inputs = fused[anchors], joined[anchors]
        chain: list[tuple[Tensor, Tensor]] = []
        logits = []
        for step in range(steps):
            if step:
                inputs = layer.join(embeddings[(anchors + 1 + step).clamp(max=last)], hidden)
                chain.append(layer.self_attn.keys_and_values(inputs, anchors + step))
            hidden = hidden + layer.self_attn(inputs, anchors, context, chain)
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
            logits.append(self.lm_head(self.norm(hidden)))
        return torch.stack(logits)
