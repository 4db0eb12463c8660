"""Writes JSON numbers within bounds as grammar nodes."""

import math

from rollout.grammar.nodes import Chars, Form, Maybe, Repeated, any_of

_DIGIT = Chars(((0x30, 0x39),))
_FRACTION = (".", Repeated(_DIGIT, 1))
_EXPONENT = (any_of("eE"), Maybe(any_of("+-")), Repeated(_DIGIT, 1))
_MAX_BOUND = 10**20


def _digits(low: int, high: int) -> Chars:
    return Chars(((0x30 + low, 0x30 + high),))


def _between(low: str, high: str) -> Form:
    """Returns the strings of digits from `low` to `high`, which are equally long."""
    if low == high:
        return low
    if not low.strip("0") and not high.strip("9"):
        return (_DIGIT,) * len(low)
    first, last, rest = int(low[0]), int(high[0]), len(low) - 1
    if first == last:
        return (low[0], _between(low[1:], high[1:]))
    options: list[Form] = [(low[0], _between(low[1:], "9" * rest))]
    if last - first > 1:
        options.append((_digits(first + 1, last - 1), *(_DIGIT,) * rest))
    return any_of([*options, (high[0], _between("0" * rest, high[1:]))])


def _naturals(low: int, high: float) -> Form:
    widest = len(str(low if high == math.inf else int(high)))
    options = []
    least = low
    for width in range(len(str(low)), widest + 1):
        options.append(_between(str(least), str(int(min(high, 10**width - 1)))))
        least = 10**width
    if high == math.inf:
        options.append((_digits(1, 9), Repeated(_DIGIT, widest)))
    return any_of(options)


def _clamped(low: float, high: float) -> tuple[float, float]:
    """Loosens bounds that would take too many digits."""
    return (
        -math.inf if low < -_MAX_BOUND else min(low, _MAX_BOUND),
        math.inf if high > _MAX_BOUND else max(high, -_MAX_BOUND),
    )


def integers(low: float, high: float) -> Form | None:
    """Returns the integers between two whole or infinite bounds, or None if there are none."""
    if low > high:
        return None
    low, high = _clamped(low, high)
    options: list[Form] = []
    if high >= 0:
        options.append(_naturals(int(max(low, 0)), high))
    if low < 0:
        options.append(("-", _naturals(int(max(-high, 1)), -low)))
    return any_of(options)


def decimals(low: float, high: float) -> Form | None:
    """Returns the numbers whose whole part fits the bounds, and any in scientific notation."""
    if low > high:
        return None
    low, high = _clamped(low, high)
    options: list[Form] = []
    for sign, least, most in (("", low, high), ("-", -high, -low)):
        if most > 0 or (most == 0 and not sign):
            start = math.floor(max(least, 0))
            options.append((sign, _naturals(start, most), Maybe(_FRACTION)))
            # Python writes a very large or very small number so.
            if least < 1e-4 or most >= 1e16:
                whole = _naturals(0, math.inf) if most == math.inf else _naturals(0, 9)
                options.append((sign, whole, Maybe(_FRACTION), _EXPONENT))
    return any_of(options)
