"""A fixed greedy workload that shows whether an engine really runs its draft."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sglang_bridge.client import EngineClient, Generation
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.errors import EngineError, NoAnswerError
from sglang_bridge.protocol import PIN_PARAMETER


@dataclass(frozen=True)
class Probe:
    prompts: Sequence[Sequence[int]]
    new_tokens: int = 32
    grammar: Mapping[str, Any] = field(default_factory=dict)
    """Arguments of `EngineClient.generate`. Without any, a reply goes on past its end."""

    async def run(self, engine: EngineClient, **options: Any) -> list[Generation]:
        sampling = {"temperature": 0, "max_new_tokens": self.new_tokens, **options}
        sampling |= {
            "custom_params": {PIN_PARAMETER: True},
            **(self.grammar or {"ignore_eos": True}),
        }
        return await asyncio.gather(*(engine.generate(p, **sampling) for p in self.prompts))


def probe_counts(lengths: Iterable[int], verify_steps: int) -> AcceptCounts:
    """For replies of these lengths. What a last step accepts beyond the end cannot be predicted."""
    return AcceptCounts(verify_steps, max(0, sum(n - 1 for n in lengths) - verify_steps))


def reading(replies: Sequence[Generation]) -> AcceptCounts:
    total = AcceptCounts.total(reply.counts for reply in replies)
    # The prefill gives one token, and so does each step without drafts.
    lengths = (len(reply.tokens) - reply.counts.idle_steps for reply in replies)
    return probe_counts(lengths, total.verify_steps)


async def chat_prompts(engine: EngineClient, questions: Iterable[str]) -> list[list[int]]:
    """In the engine's own tokens, and in its chat template if it can apply one."""

    async def encode(question: str) -> list[int]:
        messages = [{"role": "user", "content": question}]
        try:
            reply = await engine.post("tokenize", {"model": "default", "messages": messages})
        except NoAnswerError:
            raise
        except EngineError:
            reply = await engine.post("tokenize", {"model": "default", "prompt": question})
        return list(reply["tokens"])

    return await asyncio.gather(*map(encode, questions))
