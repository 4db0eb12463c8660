"""A fixed greedy workload that shows whether an engine really runs its draft."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sglang_bridge.client import EngineClient
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.errors import EngineError, NoAnswerError
from sglang_bridge.generation import PROBE_SAMPLING, Generation

_QUESTIONS = (
    "What is 3 plus 4?",
    "A shop has 60 apples and gets 64 more. How many apples does it have now?",
    "Write a Python function that reverses a string.",
    "Explain why the sky is blue.",
)


@dataclass(frozen=True)
class Probe:
    """A fixed set of prompts that an engine decodes greedily, to measure its accept length.

    Attributes:
        prompts: Each prompt, as token ids or as text.
        new_tokens: The most tokens to generate for each prompt.
        grammar: Keyword arguments of `EngineClient.generate` that constrain the replies. If there
            are none, replies ignore the end-of-sequence token.
    """

    prompts: Sequence[Sequence[int] | str]
    new_tokens: int = 32
    grammar: Mapping[str, Any] = field(default_factory=dict)

    @property
    def token_prompts(self) -> list[Sequence[int]]:
        """The prompts that are token ids. Accept length cannot be predicted for text prompts."""
        return [prompt for prompt in self.prompts if not isinstance(prompt, str)]

    async def run(self, engine: EngineClient, **options: Any) -> list[Generation]:
        """Decodes all prompts concurrently on one engine, and returns the replies in order.

        The number of draft steps is pinned, so that runs on an adaptive engine are comparable.
        `options` go to `EngineClient.generate`.

        Raises:
            EngineError: A request failed or was aborted.
        """
        sampling = {**PROBE_SAMPLING, "max_new_tokens": self.new_tokens, **options}
        sampling |= self.grammar or {"ignore_eos": True}
        return await asyncio.gather(*(engine.generate(p, **sampling) for p in self.prompts))


def reading(replies: Sequence[Generation]) -> AcceptCounts:
    """Adds up the verify steps and accepted drafts of `Probe.run`, as a trainer predicts them.

    Draft tokens that a last verify step accepts beyond the reply's end cannot be predicted, so they
    are left out.
    """
    total = AcceptCounts.total(reply.counts for reply in replies)
    # The prefill gives one token, and so does each step without drafts.
    verified = sum(len(reply.tokens) - 1 for reply in replies) - total.idle_steps
    return AcceptCounts(total.verify_steps, max(0, verified - total.verify_steps))


async def general_prompts(engine: EngineClient) -> Sequence[Sequence[int] | str]:
    """Returns general questions, for a probe with no task: as token ids, or failing that text."""

    async def encode(question: str) -> Any:
        messages = [{"role": "user", "content": question}]
        return (await engine.post("tokenize", {"model": "default", "messages": messages}))["tokens"]

    try:
        return await asyncio.gather(*map(encode, _QUESTIONS))
    except NoAnswerError:
        raise
    except EngineError:
        return _QUESTIONS
