"""Detects that many episodes fail, and a tool that fails every time."""

import re
from collections import Counter
from collections.abc import Mapping

from rollout.metrics import FAILED_EPISODES_PATTERN
from specroll.monitor.alarms import Alarm

_HIGH_SHARE = 0.1
_CALLS_IN_VAIN = 8
_FAILED_KEY = re.compile(FAILED_EPISODES_PATTERN)
_CALLS_KEY = re.compile("(tools/.+)/calls")


class FailureWatch:
    """Reports `episodes-failing` and `tool-failing`, from each iteration's metrics."""

    def __init__(self) -> None:
        self._errors_in_a_row: Counter[str] = Counter()

    def observe(self, row: Mapping[str, float]) -> list[Alarm]:
        """Takes an iteration's metrics, and returns the alarms for as long as they hold."""
        alarms = []
        for key, count in row.items():
            name = key.rpartition("/")[0]
            if _FAILED_KEY.fullmatch(key) and count > _HIGH_SHARE * row[f"{name}/episodes"]:
                evidence = f"{count} of {row[f'{name}/episodes']} episodes failed"
                alarms.append(Alarm("episodes-failing", name, evidence))
            elif _CALLS_KEY.fullmatch(key) and row.get(f"{name}/errors") == count:
                self._errors_in_a_row[name] += int(count)
            elif _CALLS_KEY.fullmatch(key):
                del self._errors_in_a_row[name]
        for name, errors in self._errors_in_a_row.items():
            if errors >= _CALLS_IN_VAIN:
                alarms.append(Alarm("tool-failing", name, f"its last {errors} calls all failed"))
        return alarms
