"""A fixed greedy workload that shows whether an engine really runs its draft."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sglang_bridge.client import EngineClient, Generation
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.errors import EngineError, NoAnswerError
from sglang_bridge.protocol import PIN_PARAMETER

_QUESTIONS = (
    "What is 3 plus 4?",
    "A shop has 60 apples and gets 64 more. How many apples does it have now?",
    "Write a Python function that reverses a string.",
    "Explain why the sky is blue.",
)


@dataclass(frozen=True)
class Probe:
    prompts: Sequence[Sequence[int] | str]
    new_tokens: int = 32
    grammar: Mapping[str, Any] = field(default_factory=dict)
    """Arguments of `EngineClient.generate`. Without any, a reply goes on past its end."""

    @property
    def token_prompts(self) -> list[Sequence[int]]:
        """Empty if they are text, for which nothing can be predicted."""
        return [prompt for prompt in self.prompts if not isinstance(prompt, str)]

    async def run(self, engine: EngineClient, **options: Any) -> list[Generation]:
        sampling = {"temperature": 0, "max_new_tokens": self.new_tokens, **options}
        sampling |= {
            "custom_params": {PIN_PARAMETER: True},
            **(self.grammar or {"ignore_eos": True}),
        }
        return await asyncio.gather(*(engine.generate(p, **sampling) for p in self.prompts))


def reading(replies: Sequence[Generation]) -> AcceptCounts:
    """What a last step accepts beyond a reply's end cannot be predicted, so it is left out."""
    total = AcceptCounts.total(reply.counts for reply in replies)
    # The prefill gives one token, and so does each step without drafts.
    verified = sum(len(reply.tokens) - 1 for reply in replies) - total.idle_steps
    return AcceptCounts(total.verify_steps, max(0, verified - total.verify_steps))


async def general_prompts(engine: EngineClient) -> Sequence[Sequence[int] | str]:
    """In the engine's own chat template, or as bare text if it cannot apply one."""

    async def encode(question: str) -> Any:
        messages = [{"role": "user", "content": question}]
        return (await engine.post("tokenize", {"model": "default", "messages": messages}))["tokens"]

    try:
        return await asyncio.gather(*map(encode, _QUESTIONS))
    except NoAnswerError:
        raise
    except EngineError:
        return _QUESTIONS
