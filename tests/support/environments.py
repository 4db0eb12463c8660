"""Environments for the tiny models' task."""

import time
from pathlib import Path
from uuid import uuid4

from specroll import Environment
from tests.support.task import Digit


class Tally(Environment):
    """Keeps its episode's sums, and asks once more. A file in `folder` says whether it is open."""

    def __init__(self, folder=None, delay_s=0):
        self.sums, self.steps, self.tools = [], 0, [self.add]
        self.file, self.delay_s = folder and Path(folder, uuid4().hex), delay_s

    def reset(self, prompt):
        if self.file:
            self.file.touch()

    def add(self, a: Digit, b: Digit) -> int:
        """Add two digits."""
        time.sleep(self.delay_s)
        self.sums.append(a + b)
        return a + b

    async def step(self, episode):
        self.steps += 1
        return "Again <|im_end|>" if self.steps == 1 else None

    def reward(self, episode):
        return {"reward": -len(episode.response) / 100, "sums": len(self.sums), "steps": self.steps}

    def close(self):
        if self.file:
            self.file.rename(self.file.with_suffix(".closed"))


def states(folder):
    """The numbers of environments that are open, and that are closed."""
    suffixes = [file.suffix for file in Path(folder).iterdir()]
    return suffixes.count(""), suffixes.count(".closed")
