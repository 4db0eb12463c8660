"""The record of one episode."""

import json
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from draft.masks import TokenMasks
from rollout.prompts import Prompt
from sglang_bridge.client import Generation
from sglang_bridge.counts import AcceptCounts


class Status(StrEnum):
    COMPLETED = "completed"
    TRUNCATED = "truncated"


@dataclass(frozen=True)
class ToolCall:
    """A call that was cut off has no name, arguments or result."""

    name: str | None = None
    arguments: Any = None
    result: str | None = None
    valid: bool = False
    """Whether it named a tool and met its schema. A valid call can still raise."""


@dataclass(eq=False)
class Trajectory:
    """`loss_mask` and `rollout_log_probs` cover the response only, as in slime."""

    prompt: Prompt
    engine: str
    tokens: list[int]
    loss_mask: list[int] = field(default_factory=list)
    rollout_log_probs: list[float] = field(default_factory=list)
    weight_versions: list[str] = field(default_factory=list)
    grammars: list[str | None] = field(default_factory=list)
    """The structural tag of each turn."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    response: str = ""
    """The text of all turns, tool results included."""
    answer: str = ""
    """The text of the model's last turn."""
    status: Status = Status.TRUNCATED
    reward: float = 0.0
    _masks: list[TokenMasks] = field(default_factory=list, repr=False)
    _counts: list[AcceptCounts] = field(default_factory=list, repr=False)

    @property
    def label(self) -> Any:
        return self.prompt.label

    @property
    def response_length(self) -> int:
        return len(self.loss_mask)

    @property
    def prompt_tokens(self) -> list[int]:
        return self.tokens[: len(self.tokens) - self.response_length]

    @property
    def sampled_positions(self) -> list[int]:
        """Where in `tokens` the policy chose the token."""
        start = len(self.tokens) - self.response_length
        return [position for position, own in enumerate(self.loss_mask, start) if own]

    @property
    def masks(self) -> TokenMasks:
        """What the grammar allowed at each sampled position."""
        return TokenMasks.concat(self._masks)

    @property
    def counts(self) -> AcceptCounts:
        return AcceptCounts.total(self._counts)

    def add_sampled(self, turn: Generation, grammar: str | None, masks: TokenMasks) -> None:
        self.tokens += turn.tokens
        self.loss_mask += [1] * len(turn.tokens)
        self.rollout_log_probs += turn.log_probs
        self.weight_versions.append(turn.weight_version)
        self.grammars.append(grammar)
        self._masks.append(masks)
        self._counts.append(turn.counts)

    def add_given(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self.loss_mask += [0] * len(tokens)
        self.rollout_log_probs += [0.0] * len(tokens)

    def to_json(self) -> str:
        record = {
            "prompt": self.prompt.content,
            "label": self.label,
            "response": self.response,
            "status": self.status,
            "reward": self.reward,
            "tool_calls": [asdict(call) for call in self.tool_calls],
            "weight_versions": self.weight_versions,
            "grammars": self.grammars,
            "response_length": self.response_length,
            "tokens": self.tokens,
            "loss_mask": self.loss_mask,
            "rollout_log_probs": self.rollout_log_probs,
        }
        return json.dumps(record, default=str)  # a label can be any object
