"""What rejection sampling gains where the policy is uncertain and the draft is strong.

    python -m benchmarks.rejection_sampling

A tiny model speaks a random language, on three engines that take turns.
"""

import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

from sglang_bridge.counts import AcceptCounts
from tests.support import language
from tests.support.engines import Engine

ARMS = {
    "none": {"draft": None},
    "greedy": {"rejection_sampling": False, "lookup": False},
    "rejection": {"rejection_sampling": True, "lookup": False},
}
ROUNDS, TOKENS = 32, 48


def main():
    seconds, counts = Counter(), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        tiny = language.build(Path(folder))
        engines = {
            name: running.enter_context(closing(Engine(tiny, Path(folder, name), **options)))
            for name, options in ARMS.items()
        }
        for number in range(ROUNDS + 1):
            for name, engine in engines.items():
                started = time.perf_counter()
                (reply,) = engine.generate([[3 + number]], max_new_tokens=TOKENS, ignore_eos=True)
                if number:  # the first round warms up
                    seconds[name] += time.perf_counter() - started
                    counts[name].append(reply.counts)
    for name in ("greedy", "rejection"):
        length = AcceptCounts.total(counts[name]).accept_length
        print(f"{name}: accept length {length:.2f}, speed-up {seconds['none'] / seconds[name]:.2f}")


if __name__ == "__main__":
    main()
