"""Has an engine score tokens that exist already, under the weights that it holds now."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from sglang_bridge.client import EngineClient
from sglang_bridge.errors import EngineError
from sglang_bridge.generation import PROBE_SAMPLING

_LENGTH = 128
"""The most positions in an excerpt. An engine holds a row of logits for each."""
_DEADLINE_S = 60.0


@dataclass(frozen=True)
class Excerpt:
    """Some sampled `positions` that lie close together, and the `tokens` up to the last of them."""

    tokens: tuple[int, ...]
    positions: tuple[int, ...]

    @classmethod
    def of(cls, tokens: Sequence[int], sampled: Sequence[int]) -> "Excerpt":
        """Takes the middle of a response: far into the context, and yet clear of its limit."""
        start = max(0, len(sampled) - _LENGTH) // 2
        chosen = [at for at in sampled[start : start + _LENGTH] if at < sampled[start] + _LENGTH]
        return cls(tuple(tokens[: chosen[-1] + 1]), tuple(chosen))


async def _score(engine: EngineClient, excerpt: Excerpt) -> list[float] | None:
    body = {
        "input_ids": excerpt.tokens,
        "sampling_params": PROBE_SAMPLING | {"max_new_tokens": 1},
        "return_logprob": True,
        "logprob_start_len": excerpt.positions[0] - 1,  # whose own token gets no log-prob
    }
    try:
        reply = await engine.with_timeout(_DEADLINE_S).post("generate", body)
        scored = reply["meta_info"]["input_token_logprobs"]
        return [float(scored[at - len(excerpt.tokens)][0]) for at in excerpt.positions]
    except (EngineError, LookupError, TypeError):  # other checks report a sick engine
        return None


async def raw_log_probs(
    engines: Sequence[EngineClient], excerpts: Sequence[Excerpt]
) -> list[list[float] | None]:
    """Returns each excerpt's log-probs at temperature 1 with no mask, or None where that fails."""
    asked = (_score(engines[n % len(engines)], one) for n, one in enumerate(excerpts))
    return await asyncio.gather(*asked)
