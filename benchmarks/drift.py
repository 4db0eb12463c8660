"""When the policy learns, does an online draft win in seconds over a frozen one?

    python -m benchmarks.drift

It runs `specroll bench` on a tiny model that is rewarded for words that it hardly uses, so that its
text changes within minutes. Exits with 1 unless the online draft's iterations take less time.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.targets import report
from specroll import load_config
from specroll.bench.arms import ARMS, FROZEN, ONLINE
from specroll.bench.run import Plan, measure
from tests.support.runs import read_lines, write_config
from tests.support.tiny import Tiny

ITERATIONS, SHOWN = 40, 10
SETTINGS = [
    f"task.reward={__file__}:reward",
    f"steps={ITERATIONS}",
    "task.tools=[]",
    "rollout={samples_per_prompt: 4, max_response_tokens: 128}",
    "draft={lookup: false}",  # like the frozen draft, so that only training differs
    "engine.rejection_sampling=false",
    "draft.learning_rate=3e-3",
    "train.learning_rate=1e-3",
]


def reward(episode):
    return sum(map(episode.response.count, ("right", "7", "?")))


def main():
    with tempfile.TemporaryDirectory() as folder:
        tiny = Tiny.cached(work := Path(folder), "qwen3", tied=False)
        config = load_config(write_config(work, tiny), [*SETTINGS, f"draft.path={tiny.draft}"])
        iterations = measure(config, Plan([], 0, ITERATIONS), work / "bench").iterations
        rows = {arm: read_lines(work / "bench" / arm / "metrics.jsonl") for arm in ARMS[1:]}
    seconds = {arm: [sum(one[arm].values()) for one in iterations] for arm in ARMS}
    print("| Iterations | Reward | Seconds: none, frozen, online | Accept length: frozen, online |")
    for start in range(0, ITERATIONS, SHOWN):
        some = slice(start, start + SHOWN)

        def mean(arm, key, some=some):
            values = [row[key] for row in rows[arm][some] if key in row]
            return f"{sum(values) / len(values):.2f}" if values else "off"

        times = ", ".join(f"{sum(seconds[arm][some]):.1f}" for arm in ARMS)
        lengths = ", ".join(mean(arm, "spec/accept_length") for arm in rows)
        rewards = mean(ONLINE, "rollout/reward")
        print(f"| {start + 1} to {some.stop} | {rewards} | {times} | {lengths} |")
    return report({"Online over frozen": (sum(seconds[ONLINE]) / sum(seconds[FROZEN]), 1)})


if __name__ == "__main__":
    sys.exit(main())
