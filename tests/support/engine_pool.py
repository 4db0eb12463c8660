"""Engines that tests share, because starting one takes longer than most tests do."""

import asyncio
import shutil
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

from tests.support.engines import Engine, sync

_LOSSLESS = {f"speculative_accept_threshold_{kind}": 1.0 for kind in ("single", "acc")}


def _restore(engine):
    """Undoes what a test may do to an engine: sleep, pauses, pushes and lowered thresholds."""
    handshake = engine.handshake()
    if handshake.released:
        engine.stock.post("resume_memory_occupation", {"tags": handshake.released})
    for staged in Path(handshake.staging_dir).glob("push-*"):  # of a sync that was never closed
        shutil.rmtree(staged, ignore_errors=True)
    draft = engine.tiny.load_draft() if engine.spec.draft else None
    sync(engine, target=engine.tiny.model, draft=draft, version="default")
    if draft:
        asyncio.run(engine.client.post("set_internal_state", {"server_args": _LOSSLESS}))


class SharedEngines:
    def __init__(self, tmp_path_factory):
        self._make_folder = tmp_path_factory.mktemp
        self._idle = defaultdict(list)

    @contextmanager
    def lease(self, tiny, **options):
        """Yields an engine that is as it started. One that the test ends is not used again."""
        idle = self._idle[tiny, frozenset(options.items())]
        engine = idle.pop() if idle else None
        if engine:
            _restore(engine)
        else:
            engine = Engine(tiny, self._make_folder("engine") / "engine.log", **options)
        try:
            yield engine
        finally:
            if engine.process.is_alive:
                idle.append(engine)
            else:
                engine.close()

    def close(self):
        for engines in self._idle.values():
            while engines:
                engines.pop().close()
