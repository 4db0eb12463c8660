"""The tiny models' task."""

from typing import Annotated

from pydantic import Field

Digit = Annotated[int, Field(ge=0, le=9)]


def add(a: Digit, b: Digit) -> int:
    """Add two digits."""
    return a + b


def reward(episode):
    """Differs within nearly every group, so that a policy step is never zero."""
    return float(episode.label in episode.answer) - len(episode.response) / 100
