"""Puts an iteration's metrics into the one line that `specroll train` prints."""

import re
from collections.abc import Mapping

from rollout.metrics import FAILED_EPISODES_PATTERN, HELD_OUT_REWARD_PATTERN
from specroll.monitor.ledger import NET_KEY, balance_in_words

_SUMMARY = {
    "rollout/reward": "reward {:.2f}",
    "spec/accept_length": "accept {:.2f}",
    "spec/estimated_speedup": "speed-up {:.2f}",
    "tools/valid_call_rate": "valid calls {:.0%}",
    "train/logprob_gap": "logprob gap {:.0e}",
    "sync/verified_engines": "verified engines {:d}",
    "rollout/tokens_per_s": "{:.0f} tokens/s",
}


def step_line(title: str, metrics: Mapping[str, float], seconds: float) -> str:
    """Returns the line. Failures are in it only where there are some."""
    shown = [form.format(metrics[key]) for key, form in _SUMMARY.items() if key in metrics]
    if NET_KEY in metrics:
        shown.insert(0, balance_in_words(metrics))
    for key, value in metrics.items():
        group = key.rpartition("/")[0]
        name = group.partition("/")[2]
        if re.fullmatch(HELD_OUT_REWARD_PATTERN, key):
            shown.append(f"{name} reward {value:.2f}")
        elif value and re.fullmatch(FAILED_EPISODES_PATTERN, key):
            episodes = metrics[f"{group}/episodes"]
            shown.append(f"{name} failed episodes {value} of {episodes}".lstrip())
        elif value and re.fullmatch("tools/.+/errors", key):
            shown.append(f"{name} errors {value} of {metrics[f'{group}/calls']}")
    return " | ".join([title, *shown, f"{seconds:.0f} s"])
