"""Drafts chains of tokens from a draft's logits and each request's context.

What a request needs is in tables on the device, at its slot in SGLang's pool of requests. So a
chain has fixed shapes and never waits for the host, and a CUDA graph can hold it. Slot 0 is where
SGLang puts the rows that pad a graph's batch. This module does not import SGLang.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sglang_bridge.noise import GOLDEN, Noise, keys_for, mixed
from specroll_core.lookup import NO_TOKEN, WINDOW, find
from specroll_core.proposal import Vocabulary, propose

_RING = 2 * WINDOW
"""A context's token is at its position modulo this, which leaves room for rejected ones."""
_BLOCK = 256


def upload(values: object, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copies the host's values to the device, without waiting for it."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    if device.type == "cuda":  # or the copy would wait for the steps before it
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def noise_for(seeds: Tensor, lengths: Tensor, count: int) -> Tensor:
    """Returns `count` exponential draws for each request, which its seed and length decide.

    So all ranks draft the same tokens, and a seeded request does so in any batch.
    """
    keys = keys_for(seeds, lengths)
    bits = mixed(keys[:, None] + torch.arange(count, device=seeds.device) * GOLDEN)
    uniform = (bits & (2**62 - 1)).float() * 2.0**-62
    return -torch.log1p(-uniform.clamp(2.0**-62, 1 - 2.0**-24))


def draw(probs: Tensor, noise: Tensor, is_greedy: Tensor) -> Tensor:
    """Returns a token from each row of `probs`, or its likeliest if the row `is_greedy`.

    It draws a block of tokens and then one of those, which takes far less noise than a draw among
    all. A greedy row's noise must be constant.
    """
    blocks = probs.unflatten(1, (-1, _BLOCK))
    weights = torch.where(is_greedy[:, None], blocks.amax(-1), blocks.sum(-1))
    block = (weights / noise[:, _BLOCK:]).argmax(1)
    within = blocks.gather(1, block[:, None, None].expand(-1, 1, _BLOCK))[:, 0]
    return torch.add((within / noise[:, :_BLOCK]).argmax(1), block, alpha=_BLOCK)


def probs_buffer(steps: int, slots: int, vocab_size: int, device: torch.device) -> Tensor:
    """Returns room for the distributions from which a batch's tokens are drafted."""
    return torch.empty(steps, slots, -(-vocab_size // _BLOCK) * _BLOCK, device=device)


def proposer_bytes(steps: int, slots: int, vocab_size: int) -> int:
    """Returns the most that a `Proposer` takes: its tables, and three rows of logits to work in."""
    return 4 * slots * ((steps + 4) * (vocab_size + _BLOCK) + _RING)


class Request(NamedTuple):
    """How one request is drafted for."""

    tokens: Sequence[int]
    """Its context so far."""
    temperature: float
    """0 has it draft the likeliest tokens."""
    seed: int
    looks_up: bool


class Guesses:
    """Counts how often the network's likeliest first token is right, which lookup would hide."""

    def __init__(self, device: torch.device) -> None:
        self.pending: Tensor | None = None
        """Those tokens, for the step that is about to be verified."""
        self._count, self._right = 0, torch.zeros((), dtype=torch.long, device=device)

    def settle(self, emitted: Tensor) -> None:
        if self.pending is not None:
            self._count += len(emitted)
            self._right += (self.pending == emitted).sum()
        self.pending = None

    def histogram(self) -> tuple[int, int]:
        right = int(self._right)
        return self._count - right, right


class Proposer:
    """The tables of one draft.

    `token_ids` has the target's token for each of the draft's logits. That and `gate` may be
    changed in place. `probs` comes from `probs_buffer`, and all batches share it, so that no CUDA
    graph keeps a copy.
    """

    def __init__(
        self, token_ids: Tensor, vocab_size: int, gate: Tensor, probs: Tensor, *, looks_up: bool
    ) -> None:
        slots, self.device = probs.shape[1], probs.device
        self.gate, self.probs, self.vocab_size = gate, probs, vocab_size
        self.window = WINDOW if looks_up else 0
        self.couples = False
        """Whether tokens are picked under the target's noise. It is set before any is drafted."""
        self.guesses = Guesses(self.device)
        with torch.device(self.device):
            self.vocabulary = Vocabulary(token_ids, torch.empty(vocab_size, dtype=torch.long))
            self.logits = torch.zeros(slots, len(token_ids))
            """The draft's logits for each request's next token."""
            self.contexts = torch.zeros(slots, _RING, dtype=torch.int32)
            self.temperatures = torch.zeros(slots)
            self.seeds = torch.zeros(slots, dtype=torch.long)
            self.looks_up = torch.zeros(slots, dtype=torch.bool)
        self.invert_vocabulary()

    def invert_vocabulary(self) -> None:
        """Follows a change of `token_ids`."""
        token_ids, rows = self.vocabulary
        rows.fill_(-1)[token_ids] = torch.arange(len(token_ids), device=self.device)

    def _upload(self, values: object, dtype: torch.dtype) -> Tensor:
        return upload(values, dtype, self.device)

    def start(self, slots: Tensor, requests: Sequence[Request]) -> None:
        """Gives slots to requests that are new, or whose cache is being filled again."""
        self.temperatures[slots] = self._upload([r.temperature for r in requests], torch.float32)
        self.seeds[slots] = self._upload([r.seed for r in requests], torch.long)
        self.looks_up[slots] = self._upload([r.looks_up for r in requests], torch.bool)
        if self.window:
            contexts = np.zeros((len(requests), _RING), np.int32)
            for context, request in zip(contexts, requests, strict=True):
                tokens, end = np.asarray(request.tokens[-WINDOW:]), len(request.tokens)
                is_text = (tokens >= 0) & (tokens < self.vocab_size)  # an image has other ids
                places = np.arange(end - len(tokens), end) % _RING
                context[places] = np.where(is_text, tokens, NO_TOKEN)
            self.contexts[slots] = self._upload(contexts, torch.int32)

    def append(self, slots: Tensor, positions: Tensor, tokens: Tensor) -> None:
        """Writes a row of `tokens` into each context, from its position on."""
        if self.window:
            places = positions[:, None] + torch.arange(tokens.shape[1], device=self.device)
            self.contexts[slots[:, None], places % _RING] = tokens.int()

    def remember(self, slots: Tensor, logits: Tensor) -> None:
        """Keeps the logits from which each request's next chain starts."""
        self.logits[slots] = logits[: len(slots), : self.logits.shape[1]].float()

    def drafted_probs(self, requests: int, steps: int) -> Tensor:
        """Returns the last chain's distributions, as [requests, steps, target vocabulary]."""
        return self.probs[:steps, :requests, : self.vocab_size].transpose(0, 1)


class Chain:
    """The tokens that a batch drafts in one step, after contexts of these `lengths`.

    It starts with its first token, and takes the draft's logits for each further one.
    """

    def __init__(self, proposer: Proposer, slots: Tensor, lengths: Tensor, steps: int) -> None:
        self._proposer, self._probs = proposer, proposer.probs[:steps, : len(slots)].zero_()
        self._window = proposer.window
        if lengths.is_cpu:  # where no graph fixes the shapes
            self._window = min(self._window, int(lengths.max()) + steps)
        places = lengths[:, None] + torch.arange(-self._window, steps, device=slots.device)
        self._contexts = proposer.contexts[slots[:, None], places % _RING]
        self._is_alone = ~proposer.looks_up[slots]
        self._contexts.masked_fill_((places < 0) | self._is_alone[:, None], NO_TOKEN)
        temperatures = proposer.temperatures[slots]
        self._is_greedy = temperatures == 0
        self._temperatures = temperatures.masked_fill(self._is_greedy, 1.0)[:, None]
        if proposer.couples:
            positions = lengths + torch.arange(steps, device=slots.device)[:, None]
            self._keys = keys_for(proposer.seeds[slots], positions)
        else:
            count = _BLOCK + self._probs.shape[-1] // _BLOCK
            noise = noise_for(proposer.seeds[slots], lengths, steps * count)
            self._noise = noise.masked_fill_(self._is_greedy[:, None], 1.0).split(count, 1)
        self.tokens: list[Tensor] = []
        self.extend(proposer.logits[slots])

    def extend(self, logits: Tensor) -> None:
        """Drafts each request's next token."""
        proposer, step = self._proposer, len(self.tokens)
        probs, end = self._probs[step], step + self._window
        matches = find(self._contexts[:, step:end]) if self._window else None
        logits = logits[: len(probs), : proposer.logits.shape[1]] / self._temperatures
        propose(logits, proposer.vocabulary, matches, proposer.gate, probs)
        if proposer.couples:
            tokens = Noise(self._keys[step], self._is_greedy).pick(probs)
        else:
            # Drawn from the very row that verification reads, so that the two cannot disagree.
            tokens = draw(probs, self._noise[step], self._is_greedy)
            # SGLang's kernel rejects a token whose probability has been rounded to more than 1.
            probs.scatter_(1, tokens[:, None], probs.gather(1, tokens[:, None]).clamp(max=1))
        self._contexts[:, end] = tokens.masked_fill(self._is_alone, NO_TOKEN)
        self.tokens.append(tokens)


def self_test(real: Proposer) -> None:
    """Drafts for made-up requests, as an engine will, and raises if the result is wrong."""
    count, steps, device = 4, 2, real.device
    probs = probs_buffer(steps, count, real.vocab_size, device)
    token_ids = real.vocabulary.token_ids
    proposer = Proposer(token_ids, real.vocab_size, real.gate, probs, looks_up=bool(real.window))
    proposer.couples = real.couples
    slots, context = torch.arange(count, device=device), [1, 2, 3] * 4
    proposer.start(slots, [Request(context, row // 2, row, row % 2 == 1) for row in range(count)])
    logits = torch.linspace(-4, 4, len(token_ids), device=device).expand(count, -1)
    proposer.remember(slots, logits)
    lengths = torch.full_like(slots, len(context))

    def drafted() -> Tensor:
        chain = Chain(proposer, slots, lengths, steps)
        chain.extend(logits)
        return torch.stack(chain.tokens, 1)

    tokens = drafted()
    if device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = drafted()
        graph.replay()
        if not replayed.equal(tokens):
            raise ValueError("a CUDA graph drafts other tokens")
    rows = proposer.drafted_probs(count, steps)
    if not ((rows.sum(-1) - 1).abs().max() < 1e-3 and rows.min() >= 0):
        raise ValueError("the proposal is not a distribution")
    if not (rows.gather(2, tokens[..., None]).min() > 0 and tokens[0, 0] == token_ids[-1]):
        raise ValueError("the drafted tokens do not follow from the proposal")
