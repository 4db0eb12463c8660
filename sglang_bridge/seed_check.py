"""Shows that a reproducible engine samples the same tokens with its draft as without it.

A request's first token comes from its prefill, in which the draft has no part. So each token of a
speculative reply is sampled again, as the first of a request that has the same seed and context.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from sglang_bridge.client import EngineClient
from sglang_bridge.generation import PROBE_SAMPLING, Generation
from sglang_bridge.noise import Noise, keys_for

_NEW_TOKENS = 25
_NEAR_TIE = {True: 1e-3, False: 0.5}
"""How far rounding may move a log-prob, in float32 and otherwise."""
_ODD_SHARE = 0.03
"""In 16 bits, rounding can route a token to another expert, which moves log-probs further."""


@dataclass(frozen=True)
class SeedCheck:
    tokens: int
    equal: int
    is_sound: bool
    """Whether rounding explains the other tokens."""


def margin(seed: int, position: int, tokens: Sequence[int], log_probs: Sequence[float]) -> float:
    """Returns how far apart two tokens' log-probs are, once each has its noise."""
    key = keys_for(torch.tensor([seed]), torch.tensor([position]))
    draws = Noise(key, torch.tensor([False])).draws(torch.tensor(tokens))[0]
    return float((torch.tensor(log_probs) - draws.log()).diff().abs())


async def _margins(engine: EngineClient, prompt: Sequence[int], seed: int) -> list[float | None]:
    """Returns the `margin` of each speculative token that differs, and None for the others."""

    async def sample(context: Sequence[int], count: int) -> Generation:
        own = {"temperature": 1.0, "sampling_seed": seed, "ignore_eos": True}
        return await engine.generate(context, **PROBE_SAMPLING | own, max_new_tokens=count)

    drafted = await sample(prompt, _NEW_TOKENS)
    places = range(1, len(drafted.tokens))
    again = await asyncio.gather(*(sample([*prompt, *drafted.tokens[:at]], 1) for at in places))
    margins: list[float | None] = []
    for at, plain in zip(places, again, strict=True):
        if all(version == plain.weight_version for version, _ in drafted.versions):
            tokens = (drafted.tokens[at], plain.tokens[0])
            log_probs = (drafted.log_probs[at], plain.log_probs[0])
            is_equal = tokens[0] == tokens[1]
            margins.append(None if is_equal else margin(seed, len(prompt) + at, tokens, log_probs))
    return margins


async def check_seeds(
    engine: EngineClient, prompts: Sequence[Sequence[int]], *, is_float32: bool
) -> SeedCheck:
    """Samples a reply to each prompt, and each of its tokens again without the draft."""
    margins = [
        one for seed, prompt in enumerate(prompts) for one in await _margins(engine, prompt, seed)
    ]
    clear = sum(one is not None and one > _NEAR_TIE[is_float32] for one in margins)
    allowed = 0 if is_float32 else _ODD_SHARE * len(margins)
    return SeedCheck(len(margins), margins.count(None), clear <= allowed)
