"""Simulates rollouts of Qwen3-8B on an H100, with the engine's own step policy in the loop.

    python -m benchmarks.gpu_rollout [--choices]

Step times come from a model that is fitted to half of some published ones, and checked on the other
half. They were measured with vLLM (github.com/asm582/tabletune at c0c22f53), up to 3 draft tokens.
Response lengths follow two runs in github.com/Zhou-jiecheng/PolyTrace. Prefill is left out.
`--choices` also compares depths and lists of CUDA graphs.
"""

import sys
from bisect import bisect_left
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import least_squares

from benchmarks.targets import report
from sglang_bridge.adaptive_steps import (
    DEFAULT_DEPTH,
    AdaptiveStepPolicy,
    graph_batch_sizes,
    step_counts,
)
from sglang_bridge.savings import SavingsMeter

# Billions of weights that a step reads, context, draft tokens: milliseconds by batch size. Both
# models have 36 layers with the same keys and values. A step of depth 0 fills the draft's cache.
PUBLISHED = {
    (7.57, 64, 0): {1: 6.85, 16: 7.07, 64: 7.70, 128: 8.45, 256: 11.59},
    (7.57, 64, 1): {1: 6.87, 8: 7.06, 32: 7.43, 64: 7.91, 96: 9.29, 192: 13.74, 256: 17.34},
    (7.57, 64, 3): {1: 7.54, 16: 7.85, 32: 8.29, 64: 10.44, 128: 16.83, 192: 23.86, 256: 31.35},
    (4.02, 3104, 0): {1: 4.68, 16: 7.48, 64: 14.71},
    (4.02, 3104, 1): {1: 4.74, 8: 5.96, 16: 7.70, 32: 9.93, 64: 15.13},
    (4.02, 3104, 3): {1: 5.18, 8: 6.55, 16: 8.15, 32: 10.82, 64: 17.20},
}
WEIGHTS, LAYERS, PROMPT, ROLLOUTS = 7.57, 36, 200, 6
SGLANG_GRAPHS = [*range(1, 9), *range(10, 33, 2), *range(40, 65, 4), *range(72, 257, 8)]
# Quantiles of the response length: DAPO on Qwen2.5-32B, and DeepCoder-14B. The lowest are guesses.
SHORT = {0: 60, 0.1: 210, 0.5: 465, 0.9: 1041, 0.99: 2705, 1: 10112}
LONG = {0: 1000, 0.1: 4000, 0.5: 9836, 0.85: 16000, 1: 16000}
# About 32 long responses fill an H100's cache.
LOADS = {
    "256 short": (SHORT, 256),
    "64 short": (SHORT, 64),
    "32 long": (LONG, 32),
    "8 long": (LONG, 8),
}


def step_ms(fit, weights, batch, context, steps, rows=None):
    """Returns the milliseconds of the target's pass, and of each of the draft's."""
    fixed, read, compute, sharpness, cache, draft, draft_row = fit
    rows = rows or batch * (steps + 1)
    matmuls = weights * (read**sharpness + (compute * rows / 1e3) ** sharpness) ** (1 / sharpness)
    attention = cache * batch * context / 1e5
    return (
        fixed + matmuls + attention,
        draft * weights**0.5 + draft_row * batch + attention / LAYERS,
    )


def fit_costs():
    """Returns the fit to every other published time, and its errors on the rest."""
    points = [(*key, *pair) for key, times in PUBLISHED.items() for pair in times.items()]

    def errors(fit, some):
        parts = [step_ms(fit, weights, size, context, n) for weights, context, n, size, _ in some]
        pairs = zip(parts, some, strict=True)
        return [(target + draft * max(1, p[2])) / p[4] - 1 for (target, draft), p in pairs]

    start = [2, 0.6, 3, 2, 5, 0.1, 0.001]
    fit = least_squares(errors, start, bounds=(0, np.inf), args=[points[::2]]).x
    return fit.tolist(), np.abs(errors(fit, points[1::2]))


@dataclass(frozen=True)
class Hardware:
    fit: list
    graphs: list
    noise: float = 0.02
    overlaps: bool = True

    def seconds(self, batch, context, steps):
        """Returns a step's time and the draft's part of it. With no draft, `steps` is None."""
        padded = self.graphs[bisect_left(self.graphs, batch)]
        target, draft = step_ms(self.fit, WEIGHTS, batch, context, 0, padded * (1 + (steps or 0)))
        draft *= 0 if steps is None else max(1, steps)
        return (target + draft) / 1e3, draft / 1e3


class Requests:
    """One rollout. Whether the draft would guess a token is drawn once, for all policies."""

    def __init__(self, load, accept_length, seed):
        rng, (quantiles, count) = np.random.default_rng(seed), load
        logs = np.interp(rng.random(count), list(quantiles), np.log(list(quantiles.values())))
        self.lengths = np.exp(logs).astype(int)
        # The odds of acceptance differ between requests, by a factor of 1.5 either way.
        rate = max(np.roots([1, 1, 1, 1 - accept_length]).real.max(), 1e-6)
        odds = rate / (1 - rate) * 1.5 ** rng.standard_normal(count)
        self.rates = odds / (1 + odds)
        places = np.arange(self.lengths.max() + 64)
        is_missed = rng.random((count, len(places))) > self.rates[:, None]
        misses = np.where(is_missed, places, len(places))
        self.runs = np.minimum.accumulate(misses[:, ::-1], axis=1)[:, ::-1] - places


class Fixed:
    def __init__(self, steps):
        self.steps, self.meter = steps, SavingsMeter()

    def choose(self, rates, context):
        return self.steps

    def record(self, accepted, context, seconds, draft_s):
        self.meter.add(accepted, seconds, draft_s, self.steps + 1, context * len(accepted))


class Oracle:
    """Knows each step's cost at any depth, and each request's acceptance. It needs no trials."""

    meter = None

    def __init__(self, hardware, depth):
        self.hardware, self.depths, self.known = hardware, range(depth + 1), {}

    def choose(self, rates, context):
        key = (rates[0], len(rates), context // 64)
        if key not in self.known:
            tokens = (rates[:, None] ** np.array(self.depths)).sum(0).cumsum()
            costs = [self.hardware.seconds(len(rates), context, n)[0] for n in self.depths]
            self.known[key] = int((tokens / costs).argmax())
        return self.known[key]


class Product:
    """The plugin's use of the policy and the meter. Under overlap, results come a step late."""

    def __init__(self, hardware, candidates):
        self.policy = AdaptiveStepPolicy(candidates, overlaps=hardware.overlaps)
        self.meter, self.lag, self.late = SavingsMeter(), int(hardware.overlaps), []

    def choose(self, rates, context):
        self.choice = self.policy.choose(len(rates))
        return self.choice.steps

    def record(self, *step):
        self.late.append((self.choice, *step))
        if len(self.late) > self.lag:
            choice, accepted, context, seconds, draft_s = self.late.pop(0)
            self.policy.record(choice, accepted.values(), seconds, draft_s)
            self.meter.add(accepted, seconds, draft_s, choice.steps + 1, context * len(accepted))


def roll_out(requests, hardware, chooser, seed=0):
    """Returns a rollout's seconds. The chooser sees them with noise, and now and then a stall."""
    rng, total_s = np.random.default_rng(seed), 0.0
    running, done = np.arange(len(requests.lengths)), np.zeros_like(requests.lengths)
    while len(running):
        context = PROMPT + int(done.sum()) // len(running)
        steps = chooser.choose(requests.rates[running], context)
        left = requests.lengths[running] - done
        accepted = np.minimum(requests.runs[running, done], np.minimum(steps, left - 1))
        seconds, draft_s = hardware.seconds(len(running), context, steps)
        total_s += seconds
        if chooser.meter:
            seen_s = seconds * np.exp(hardware.noise * rng.standard_normal())
            seen_s *= 10 if rng.random() < 0.002 else 1
            by_request = dict(zip((running + 1000 * seed).tolist(), accepted.tolist(), strict=True))
            chooser.record(by_request, context, seen_s, draft_s)
        goes_on = accepted + 1 < left
        running, done = running[goes_on], (done + accepted + 1)[goes_on]
    return total_s


def plain_seconds(requests, hardware):
    """Returns the time with no draft, in which a step's cost is linear in the context."""
    ends = np.sort(requests.lengths).tolist()
    spans = zip(range(len(ends), 0, -1), [0, *ends], ends, strict=False)
    return sum((b - a) * hardware.seconds(n, PROMPT + (a + b) / 2, None)[0] for n, a, b in spans)


def run(rollouts, hardware, chooser):
    """Returns each rollout's seconds on one engine, and the engine's estimate of their saving."""
    seconds, saved_s = [], 0.0
    for seed, requests in enumerate(rollouts):
        seconds.append(roll_out(requests, hardware, chooser, seed))
        spent_s, plain_s = chooser.meter.take() if chooser.meter else (0, 0)
        saved_s += plain_s - spent_s
    return seconds, saved_s


def compare_choices(ours, stock):
    print(
        "\n| Time over the default's | "
        + " | ".join(LOADS)
        + " |\n|---"
        + "|---" * len(LOADS)
        + "|"
    )
    variants = {f"Depth {n}": (ours, step_counts(n)) for n in (3, 15)}
    variants["Every depth up to 7"] = ours, range(8)
    variants["SGLang's graph sizes"] = stock, step_counts(DEFAULT_DEPTH)
    variants["Graphs at powers of two"] = (
        replace(ours, graphs=[2**n for n in range(9)]),
        step_counts(DEFAULT_DEPTH),
    )
    for accept_length in (2, 3):
        loads = [[Requests(load, accept_length, n) for n in range(3)] for load in LOADS.values()]
        usual = [sum(run(one, ours, Product(ours, step_counts(DEFAULT_DEPTH)))[0]) for one in loads]
        for name, (hardware, counts) in variants.items():
            own = [sum(run(one, hardware, Product(hardware, counts))[0]) for one in loads]
            ratios = " | ".join(f"{a / b:.3f}" for a, b in zip(own, usual, strict=True))
            print(f"| {name}, accept length {accept_length} | {ratios} |")


def main():
    fit, errors = fit_costs()
    print(f"Error on {len(errors)} held-out times: {errors.mean():.1%}, at most {errors.max():.1%}")
    ours, stock = Hardware(fit, graph_batch_sizes(256)), Hardware(fit, SGLANG_GRAPHS)
    if "--choices" in sys.argv:
        return compare_choices(ours, stock)
    columns = "Accept length | Load | Speed-up | Fixed 3 | Over oracle | First | Estimate | Fixed"
    print(f"\n| {columns} |\n|---" + "|---" * 7 + "|")
    behind, off = [], {"adaptive": [], "fixed": []}
    for accept_length in (1.5, 2, 2.5, 3):
        for name, load in LOADS.items():
            rollouts = [Requests(load, accept_length, seed) for seed in range(ROLLOUTS)]
            plain_s = sum(plain_seconds(requests, stock) for requests in rollouts)
            own, own_saved_s = run(rollouts, ours, Product(ours, step_counts(DEFAULT_DEPTH)))
            fixed, fixed_saved_s = run(rollouts, stock, Fixed(3))
            best = list(map(min, fixed, run(rollouts, ours, Oracle(ours, DEFAULT_DEPTH))[0]))
            behind.append(sum(own) / sum(best))
            off["adaptive"].append(own_saved_s / (plain_s - sum(own)))
            off["fixed"].append(fixed_saved_s / (plain_s - sum(fixed)))
            figures = [plain_s / sum(own), plain_s / sum(fixed), behind[-1], own[0] / best[0]]
            figures += [ratios[-1] for ratios in off.values()]
            print(f"| {accept_length} | {name} | " + " | ".join(f"{x:.3f}" for x in figures) + " |")
    targets = {"Time over the oracle's, at worst": (max(behind), 1.03)}
    for name, ratios in off.items():
        error = max(abs(ratio - 1) for ratio in ratios)
        targets[f"Error of the {name} engine's estimate of its saving, at worst"] = error, 0.15
    return report(targets)


if __name__ == "__main__":
    sys.exit(main())
