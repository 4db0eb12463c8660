"""Estimates how long an engine with no draft would have taken to decode the same tokens."""

from collections import deque
from collections.abc import Hashable, Mapping
from statistics import fmean, median
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

_STALL, _REMEMBERED_STEPS = 3, 5
_MOST_STEPS, _LONGEST_VACANCY = 20_000, 32
_KNOTS = np.array([0, 16, 64, 128, 256, 1024])
"""The numbers of rows between which the cost of a pass is taken to be linear."""
_PRIORS = [0, 0, 1e-2, 3e-3, *[1e-3] * len(_KNOTS)]
"""For each of `_terms`. Of two that the steps cannot tell apart, the lower gets the time."""
_KEPT_AT_A_READING = 0.8


class Seconds(NamedTuple):
    """The time of some decoding, and what it would have been without a draft."""

    spent: float = 0.0
    plain: float = 0.0


class _PlainSteps:
    """Counts the steps that an engine with no draft would have run.

    Those are as many as the longest request has tokens. A new request takes the place of one that
    has ended, as an episode's next turn does, and continues its count.
    """

    def __init__(self) -> None:
        self.count = 0.0
        self._reached: dict[Hashable, float] = {}
        self._vacant: deque[tuple[float, int]] = deque()
        """The counts of requests that have ended, each with the step at which it did."""
        self._step = 0

    def add(self, accepted: Mapping[Hashable, int]) -> None:
        reached, vacant = self._reached, self._vacant
        self._step += 1
        if reached.keys() != accepted.keys():
            ended = [(reached.pop(key), self._step) for key in [*reached] if key not in accepted]
            vacant += ended
            is_new_rollout = not reached and len(accepted) > len(ended)
            while vacant and (is_new_rollout or vacant[0][1] < self._step - _LONGEST_VACANCY):
                vacant.popleft()
            usual = fmean(reached.values()) if reached else self.count
            for key in (key for key in accepted if key not in reached):
                count, since = vacant.pop() if vacant else (usual, self._step)
                reached[key] = count + self._step - since
        self._reached = {key: reached[key] + 1 + count for key, count in accepted.items()}
        self.count = max(self.count, *self._reached.values())


def _terms(sizes: np.ndarray, widths: np.ndarray | int, contexts: np.ndarray) -> np.ndarray:
    """Returns what each pass's time may be a sum of. More rows never make a further one cheaper."""
    rows = np.maximum((sizes * widths)[:, None] - _KNOTS, 0)
    return np.column_stack([np.ones_like(sizes), contexts, contexts * (widths - 1), sizes, rows])


class _RowCosts:
    """Fits the time of the target's pass to its rows and contexts, to tell what drafts add to it.

    An adaptive engine's steps differ in their depth. At a fixed depth and with no timed plain pass,
    only a shrinking batch tells the cost of rows from that of contexts.
    """

    def __init__(self) -> None:
        self._fitted: np.ndarray = np.zeros((0, len(_PRIORS) + 1))
        """A triangle with the same least squares as the earlier steps, less each reading's mean."""

    def plain_s(
        self, sizes: np.ndarray, widths: np.ndarray, contexts: np.ndarray, target_s: np.ndarray
    ) -> np.ndarray:
        """Takes some steps, and returns what each would have taken with one row a request."""
        terms = _terms(sizes, widths, contexts)
        # Divided by the time, so that small batches are fitted as closely as large ones.
        table = np.column_stack([terms, target_s]) / target_s[:, None]
        # Only how a reading's steps differ is kept, or a later slowdown would be charged to rows.
        level = table.mean(axis=0)
        kept = np.vstack([_KEPT_AT_A_READING * self._fitted, table - level])
        self._fitted = np.asarray(np.linalg.qr(kept, mode="r"))
        table = np.vstack([self._fitted, len(table) ** 0.5 * level])
        norms = np.linalg.norm(table, axis=0).clip(min=1e-9)
        table = np.vstack([table / norms, np.diag([*_PRIORS, 0])])
        costs = nnls(table[:, :-1], table[:, -1])[0] / norms[:-1]
        # As a share of the measured time, which follows any change in the machine's speed.
        return np.asarray(target_s * (_terms(sizes, 1, contexts) @ costs) / (terms @ costs))


class SavingsMeter:
    """Adds up one rank's decode steps."""

    def __init__(self) -> None:
        self._rows = _RowCosts()
        self._plain_steps = _PlainSteps()
        self._counted_steps = 0.0
        self._latest_s: deque[float] = deque(maxlen=_REMEMBERED_STEPS)
        self._latest_rows = 0
        self._steps: list[tuple[float, ...]] = []
        self._totals = Seconds()

    def add(
        self,
        accepted: Mapping[Hashable, int],
        seconds: float,
        draft_s: float,
        width: int,
        context: int,
        sampling_s: float = 0.0,
        rows_s: float | None = None,
    ) -> None:
        """Takes a step, with each request's accepted draft tokens.

        `draft_s` is the draft's part of `seconds`, and `sampling_s` that of masks, sampling and
        log-probs. The target verified `width` tokens a request, after `context` tokens in all.
        With one token, its pass would have taken `rows_s` less, if that is known.
        """
        draft_s += sampling_s * (1 - 1 / width)  # a plain step samples one token a request
        size, latest_s = len(accepted), self._latest_s
        if size * width > 2 * self._latest_rows:  # as when a rollout begins, which is no stall
            latest_s.clear()
        self._latest_rows = size * width
        latest_s.append(max(seconds - draft_s, 0.1 * seconds))  # under overlap, clocks can disagree
        kept = min(1, _STALL * median(latest_s) / latest_s[-1])  # a pause is not decoding
        tokens = 1 + sum(accepted.values()) / size
        self._plain_steps.add(accepted)
        self._steps.append((size, width, context, kept * latest_s[-1], kept * seconds, tokens))
        if rows_s is not None:  # only for the fit, so with no time spent and no token
            self._steps.append((size, 1, context, kept * (latest_s[-1] - rows_s), 0, 0))
        if len(self._steps) >= _MOST_STEPS:
            self._settle()

    def add_overhead(self, seconds: float) -> None:
        """Takes other work that only the draft causes."""
        self._totals = Seconds(self._totals.spent + seconds, self._totals.plain)

    def _settle(self) -> None:
        sizes, widths, contexts, target_s, spent_s, tokens = np.array(self._steps).T
        plain_s = self._rows.plain_s(sizes, widths, contexts, target_s)
        # A request's own costs go by its tokens. Those that any step has go by the longest request.
        fewest = sizes <= np.quantile(sizes, 0.05)
        surplus = tokens.sum() - (self._plain_steps.count - self._counted_steps)
        total_s = plain_s @ tokens - surplus * np.median(plain_s[fewest])
        self._totals = Seconds(self._totals.spent + spent_s.sum(), self._totals.plain + total_s)
        self._steps, self._counted_steps = [], self._plain_steps.count

    def take(self) -> Seconds:
        """Returns the times since the last call."""
        if self._steps:
            self._settle()
        totals, self._totals = self._totals, Seconds()
        return totals
