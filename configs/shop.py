"""A stateful task with several user turns: a customer orders, and the model fills the basket."""

from random import Random
from typing import Annotated, Literal, get_args

from pydantic import Field

from specroll import Environment

Item = Literal["apples", "pears", "plums", "eggs", "lemons", "onions", "carrots", "rolls"]
COUNTS = {"a couple of": 2, "three": 3, "four": 4, "five": 5, "half a dozen": 6, "a dozen": 12}
FIRST = ("I would like {}.", "Please give me {}.", "Can I have {}?")
LATER = ("I also need {}.", "And {}, please.", "Oh, and {}.")


def orders():
    """Returns 128 rows. The prompt is the customer's first wish, and the metadata has the rest."""
    random, rows = Random(0), []
    for _ in range(128):
        words = dict(
            zip(random.sample(get_args(Item), 2), random.sample([*COUNTS], 2), strict=True)
        )
        first, later = (f"{count} {item}" for item, count in words.items())
        wanted = {item: COUNTS[count] for item, count in words.items()}
        metadata = {"later": [random.choice(LATER).format(later)], "wanted": wanted}
        rows.append({"prompt": random.choice(FIRST).format(first), "metadata": metadata})
    return rows


class Shop(Environment):
    def reset(self, prompt):
        self.basket, self.tools = {}, [self.add]
        self.later, self.wanted = list(prompt.metadata["later"]), prompt.metadata["wanted"]

    def add(self, item: Item, count: Annotated[int, Field(ge=1, le=20)]) -> str:
        """Put goods into the customer's basket."""
        self.basket[item] = self.basket.get(item, 0) + count
        return "ok"

    def step(self, episode):
        return self.later.pop(0) if self.later else None

    def reward(self, episode):
        right = sum(self.basket.get(item) == count for item, count in self.wanted.items())
        lines = len(self.basket.keys() | self.wanted.keys())
        return {"reward": right / lines, "whole_order": self.basket == self.wanted}
