"""Collects evidence from running engines: their settings and their results on the probe."""

from dataclasses import replace

from sglang_bridge.client import EngineClient
from sglang_bridge.engine_status import engine_status
from sglang_bridge.errors import EngineError, EngineRefusalError, NotFiniteError
from sglang_bridge.generation import Generation
from sglang_bridge.probe import Probe, reading
from specroll.monitor.diagnose import EngineHealth

_ONE_TOKEN = Probe([range(8)], new_tokens=1)
"""Shows whether the target's log-probs are finite, where there is no draft to measure."""


async def _run_probe(engine: EngineClient, health: EngineHealth, probe: Probe) -> list[Generation]:
    with_best = not health.handshake  # only the plugin can see an engine's environment
    try:
        return await probe.run(engine, with_best=with_best)
    except EngineRefusalError:
        if not probe.grammar:
            raise
        # The engine has another grammar backend.
        return await replace(probe, grammar={}).run(engine, with_best=with_best)


async def examine(
    engine: EngineClient, health: EngineHealth, probe: Probe | None, *, check_grammars: bool
) -> list[list[int]]:
    """Fills `health` with an engine's status and probe result, and returns its probe replies.

    An engine's error is recorded in `health.problem`, not raised.
    """
    try:
        health.status = await engine_status(
            engine, check_grammars=check_grammars and not health.problem
        )
        if health.problem:
            return []
        if not (probe and health.status.info.speculative_algorithm):
            await _ONE_TOKEN.run(engine)
            return []
        if health.handshake and health.handshake.simulates_acceptance:
            return []  # its counts are simulated, and its tokens would break a grammar
        replies = await _run_probe(engine, health, probe)
    except NotFiniteError:
        health.is_not_finite = True
        return []
    except EngineError as error:
        health.problem = health.problem or str(error)
        return []
    health.probe = reading(replies)
    health.greedy_is_not_argmax = any(reply.passed_over_best for reply in replies)
    return [reply.tokens for reply in replies]
