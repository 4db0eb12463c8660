"""A fixed greedy workload that shows whether an engine really runs its draft."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from sglang_bridge.client import EngineClient, Generation
from sglang_bridge.counts import AcceptCounts


@dataclass(frozen=True)
class Probe:
    prompts: Sequence[Sequence[int]]
    new_tokens: int = 32

    async def _run(self, engine: EngineClient, new_tokens: int) -> list[Generation]:
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        return await asyncio.gather(*(engine.generate(p, **sampling) for p in self.prompts))

    async def measure(self, engine: EngineClient) -> AcceptCounts:
        return AcceptCounts.total(
            reply.counts for reply in await self._run(engine, self.new_tokens)
        )

    async def replies(self, engine: EngineClient, draft_steps: int) -> list[list[int]]:
        """The probe's replies, with the tokens that its last verify step sees beyond their end."""
        return [reply.tokens for reply in await self._run(engine, self.new_tokens + draft_steps)]
