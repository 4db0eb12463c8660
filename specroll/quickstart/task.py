"""The quickstart's task: word problems, a calculator, and a reward for the right number."""

import operator
import re
from typing import Annotated

from pydantic import Field

from specroll import Trajectory

_EXPRESSION = r"^([0-9]{1,6}) ([-+*/]) ([0-9]{1,6})$"
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculator(expression: Annotated[str, Field(pattern=_EXPRESSION)]) -> str:
    """Add, subtract, multiply or divide two whole numbers, written like `12 * 3`."""
    left, symbol, right = expression.split()
    return f"{_OPERATIONS[symbol](int(left), int(right)):.12g}"


def reward(episode: Trajectory) -> float:
    """1 if the episode finished and the last number in its answer is the label."""
    numbers = re.findall(r"-?[0-9]+(?:\.[0-9]+)?", episode.answer)
    finished = episode.status == "completed"
    return float(finished and bool(numbers) and float(numbers[-1]) == float(episode.label))
