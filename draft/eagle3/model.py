"""The EAGLE3 network, computing what SGLang computes. Parameter names are the checkpoint's.

Drafting at *anchor* t starts when the target has read token t and sampled token t + 1. Step j reads
token t + 1 + j and predicts the next. It sees the *context* up to t, which is built from the
target's hidden states, and the earlier steps from the same anchor.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu

from draft.eagle3.config import DraftConfig
from draft.eagle3.rope import Rope
from specroll_core.attention import without_cudnn
from specroll_core.proposal import default_gate


class Context(NamedTuple):
    """The first draft step's input state, key and value at each position of a sequence."""

    fused: Tensor
    keys: Tensor
    values: Tensor


class Branches(NamedTuple):
    """Drafts in progress. Each has an anchor, a hidden state, and a row that says what it sees."""

    step: int
    anchors: Tensor
    hidden: Tensor
    keys: Tensor
    values: Tensor
    visible: Tensor
    key_positions: Tensor | None = None
    """The position of each key, which only a sliding window needs."""

    @classmethod
    def at(cls, context: Context, anchors: Tensor, offset: int = 0) -> "Branches":
        """Starts one branch at each anchor. `offset` leads from their rows to their positions."""
        seen = int(anchors.max()) + 1
        visible = torch.arange(seen, device=anchors.device) <= anchors[:, None]
        keys, values = context.keys[:seen], context.values[:seen]
        return cls(0, anchors + offset, context.fused[anchors], keys, values, visible)

    def take(self, rows: Tensor) -> "Branches":
        """Keeps the branches in `rows`. One that is named twice forks."""
        return self._replace(
            anchors=self.anchors[rows], hidden=self.hidden[rows], visible=self.visible[rows]
        )


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class _Attention(nn.Module):
    """Grouped-query attention over keys and values that the caller supplies."""

    def __init__(self, config: DraftConfig, input_size: int) -> None:
        super().__init__()
        self._kv_heads, self._head_dim = config.num_key_value_heads, config.head_dim
        self.q_proj = _linear(input_size, config.num_attention_heads * config.head_dim)
        self.k_proj = _linear(input_size, self._kv_heads * config.head_dim)
        self.v_proj = _linear(input_size, self._kv_heads * config.head_dim)
        self.o_proj = nn.Linear(
            config.num_attention_heads * config.head_dim, config.hidden_size, config.bias
        )

    def _heads(self, flat: Tensor) -> Tensor:
        """Reshapes a projection to [kv heads, query heads per kv head or 1, tokens, head size]."""
        return flat.view(len(flat), self._kv_heads, -1, self._head_dim).permute(1, 2, 0, 3)

    def keys_and_values(
        self, inputs: Tensor, positions: Tensor, rope: Rope
    ) -> tuple[Tensor, Tensor]:
        """Returns the rotated keys and the values, each [tokens, kv heads, head size]."""
        keys = rope(self._heads(self.k_proj(inputs)), positions)[:, 0].transpose(0, 1)
        return keys, self.v_proj(inputs).view(keys.shape)

    def forward(
        self,
        inputs: Tensor,
        positions: Tensor,
        rope: Rope,
        keys: Tensor,
        values: Tensor,
        visible: Tensor,
    ) -> Tensor:
        queries = rope(self._heads(self.q_proj(inputs)), positions)
        # Fold each GQA group's heads into the query length: fused kernels take a mask or GQA,
        # but not both.
        with without_cudnn():
            mixed = scaled_dot_product_attention(
                queries.flatten(1, 2)[None],
                keys.transpose(0, 1)[None],
                values.transpose(0, 1)[None],
                attn_mask=visible.repeat(queries.shape[1], 1),
            )
        output: Tensor = self.o_proj(mixed.reshape(queries.shape).permute(2, 0, 1, 3).flatten(1))
        return output


class _Mlp(nn.Module):
    """Llama's gated MLP."""

    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        self.gate_proj = _linear(config.hidden_size, config.intermediate_size)
        self.up_proj = _linear(config.hidden_size, config.intermediate_size)
        self.down_proj = _linear(config.intermediate_size, config.hidden_size)

    def forward(self, inputs: Tensor) -> Tensor:
        output: Tensor = self.down_proj(silu(self.gate_proj(inputs)) * self.up_proj(inputs))
        return output


class _Layer(nn.Module):
    """The modules of one decoder layer, which `Eagle3.forward` applies."""

    def __init__(self, config: DraftConfig, *, reads_embedding: bool) -> None:
        super().__init__()
        self.self_attn = _Attention(config, (1 + reads_embedding) * config.hidden_size)
        self.mlp = _Mlp(config)
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.hidden_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def join(self, embeddings: Tensor, hidden: Tensor) -> Tensor:
        """Normalises the embeddings and hidden states, and concatenates them for attention."""
        return torch.cat([self.input_layernorm(embeddings), self.hidden_norm(hidden)], -1)


class Eagle3(nn.Module):
    """The EAGLE3 draft network. Its norms and residual stream stay in float32 under autocast."""

    rope: Rope

    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        self.config = config
        width, aux_width = config.hidden_size, config.aux_count * config.target_hidden_size
        if config.has_own_embedding:
            self.embed_tokens = nn.Embedding(config.vocab_size, width, _freeze=True)
        if config.norm_before_fc:
            self.input_norm = nn.RMSNorm(aux_width, config.rms_norm_eps)
        if config.fc_norm:
            norms = (
                nn.RMSNorm(config.target_hidden_size, config.rms_norm_eps)
                for _ in range(config.aux_count)
            )
            self.fc_norm = nn.ModuleList(norms)
        self.fc = nn.Linear(aux_width, width, bias=config.bias)
        self.midlayer = _Layer(config, reads_embedding=True)
        later = range(1, config.num_hidden_layers)
        self.layers = nn.ModuleDict({str(i): _Layer(config, reads_embedding=False) for i in later})
        self.norm = nn.RMSNorm(width, config.rms_norm_eps)
        self.lm_head = _linear(width, config.draft_vocab_size)
        self.lookup_gate = nn.Parameter(default_gate(trusts_network=False))

    @torch.no_grad()
    def attend_to_own_token(self) -> "Eagle3":
        """Changes random weights so that attention starts by copying the token just read.

        That token says most about the next, but attention is its only way into the network.
        """
        attention, config = self.midlayer.self_attn, self.config
        # Equal queries and keys make each position match itself best.
        keys = attention.k_proj.weight.mul_(2).view(config.num_key_value_heads, 1, -1)
        attention.q_proj.weight.view(len(keys), -1, keys.shape[2]).copy_(keys)
        attention.v_proj.weight.mul_(3)[:, config.hidden_size :] = 0
        for noisy in (self.fc, self.norm):  # or they drown it, and make the first logits too sharp
            noisy.weight.mul_(0.3)
        return self

    @staticmethod
    def shapes(config: DraftConfig) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each tensor in the state dict, without allocating any."""
        with torch.device("meta"):
            return {name: tuple(t.shape) for name, t in Eagle3(config).state_dict().items()}

    def context(self, aux: Tensor, next_embeddings: Tensor, positions: Tensor) -> Context:
        """Builds the context from the aux hidden states and the next tokens' embeddings.

        Each row depends on its position alone, so a sequence can be processed in pieces.
        """
        if self.config.norm_before_fc:
            aux = self.input_norm(aux)
        if self.config.fc_norm:
            states = zip(self.fc_norm, aux.chunk(len(self.fc_norm), -1), strict=True)
            aux = torch.cat([norm(state) for norm, state in states], -1)
        fused = self.fc(aux).float()
        inputs = self.midlayer.join(next_embeddings, fused)
        return Context(
            fused, *self.midlayer.self_attn.keys_and_values(inputs, positions, self.rope)
        )

    def forward(self, branches: Branches, embeddings: Tensor) -> tuple[Branches, Tensor]:
        """Runs one draft step, and returns the longer branches and the inputs of the head.

        `embeddings` is [branches, hidden], for the token that each branch reads.
        """
        layer, (step, anchors, hidden, keys, values, visible, places) = self.midlayer, branches
        inputs, positions = layer.join(embeddings, hidden), anchors + step
        if step:  # the first step's key is the context's last
            key, value = layer.self_attn.keys_and_values(inputs, positions, self.rope)
            keys, values = torch.cat([keys, key]), torch.cat([values, value])
            own = torch.eye(len(anchors), dtype=torch.bool, device=anchors.device)
            visible = torch.cat([visible, own], 1)
        if window := self.config.sliding_window:
            assert places is not None
            places = torch.cat([places, positions]) if step else places
            visible = visible & (places > positions[:, None] - window)
        if self.config.norm_before_residual:
            hidden = inputs[:, self.config.hidden_size :]
        hidden = hidden + layer.self_attn(inputs, positions, self.rope, keys, values, visible)
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        output = self.norm(hidden)
        hidden = output if self.config.norm_output else hidden
        return Branches(step + 1, anchors, hidden, keys, values, visible, places), output
