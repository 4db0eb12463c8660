"""Gathers evidence from engines that serve: their settings, and their run of the probe."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from sglang_bridge.client import EngineClient, Generation
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.engine_status import engine_status
from sglang_bridge.errors import EngineError, EngineRefusalError
from sglang_bridge.probe import Probe, reading
from sglang_bridge.protocol import Handshake
from specroll.monitor.diagnose import EngineHealth

Expect = Callable[[Sequence[Sequence[int]], Sequence[Sequence[int]]], AcceptCounts]
"""From the probe's prompts and an engine's replies."""


async def _run_probe(engine: EngineClient, health: EngineHealth, probe: Probe) -> list[Generation]:
    plugin = health.status and health.status.plugin
    # Only the plugin can see an engine's environment.
    options = {} if isinstance(plugin, Handshake) else {"with_best": True}
    try:
        return await probe.run(engine, **options)
    except EngineRefusalError:
        if not probe.grammar:
            raise
        return await replace(probe, grammar={}).run(engine, **options)  # it has another backend


async def examine(
    engine: EngineClient, health: EngineHealth, probe: Probe | None, *, check_grammars: bool
) -> list[list[int]]:
    """Adds to `health`, and returns the engine's replies to the probe."""
    try:
        health.status = await engine_status(
            engine, check_grammars=check_grammars and not health.problem
        )
        if health.problem or not (probe and health.status.info.speculative_algorithm):
            return []
        if isinstance(plugin := health.status.plugin, Handshake) and plugin.simulates_acceptance:
            return []  # its counts are made up, and its tokens would break a grammar
        replies = await _run_probe(engine, health, probe)
    except EngineError as error:
        health.problem = health.problem or str(error)
        return []
    health.probe = reading(replies)
    health.greedy_is_not_argmax = any(reply.passed_over_best for reply in replies)
    return [reply.tokens for reply in replies]


def add_expectations(
    fleet: Sequence[EngineHealth], probe: Probe, replies: Sequence[list[list[int]]], expect: Expect
) -> None:
    """Engines mostly give the same replies, which are predicted once."""
    known: dict[str, AcceptCounts] = {}
    for health, own in zip(fleet, replies, strict=True):
        if own:
            if (key := str(own)) not in known:
                known[key] = expect(probe.token_prompts, own)
            health.expected = known[key]
