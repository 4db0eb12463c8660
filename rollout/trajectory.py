"""The record of one episode."""

import json
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from draft.masks import TokenMasks
from rollout.grammar.constraint import Constraint
from rollout.prompts import Prompt
from rollout.tools import ToolCall
from sglang_bridge.client import Generation
from sglang_bridge.counts import AcceptCounts


class Status(StrEnum):
    COMPLETED = "completed"
    TRUNCATED = "truncated"
    FAILED = "failed"
    """Through no fault of the policy's, so it has no reward."""


@dataclass(frozen=True)
class Span:
    """Tokens `start:stop` of the response, which one engine sampled from one policy."""

    start: int
    stop: int
    weight_version: str
    engine: str


@dataclass(eq=False)
class Turn:
    """One reply of the model. It takes several requests if an engine aborts one."""

    constraint: Constraint | None
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    masks: list[bytes] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    replies: list[tuple[str, Generation]] = field(default_factory=list)
    """Each with its engine."""

    def extend(self, reply: Generation, masks: list[bytes], engine: str, turn_start: int) -> None:
        offset, start = turn_start + len(self.tokens), 0
        for version, stop in reply.versions:
            if (stop := min(stop, len(reply.tokens))) > start:
                self.spans.append(Span(offset + start, offset + stop, version, engine))
                start = stop
        self.tokens += reply.tokens
        self.log_probs += reply.log_probs
        self.masks += masks
        self.replies.append((engine, reply))


@dataclass(eq=False)
class Trajectory:
    """`loss_mask` and `rollout_log_probs` cover the response only, as in slime."""

    prompt: Prompt
    tokens: list[int]
    loss_mask: list[int] = field(default_factory=list)
    rollout_log_probs: list[float] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    response: str = ""
    """The text of all turns, tool results included."""
    answer: str = ""
    """The text of the model's last turn, without its reasoning."""
    status: Status = Status.TRUNCATED
    reward: float | None = None
    error: Exception | None = None
    """Why it failed."""
    faults: list[tuple[str, Exception]] = field(default_factory=list, repr=False)
    """Each request that was retried, with its engine."""
    turns: list[Turn] = field(default_factory=list, repr=False)
    unfinished: Turn | None = field(default=None, repr=False)
    """Where it goes on from, if it was told to stop."""
    tool_s: float = 0.0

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
        return [position for position, is_sampled in enumerate(self.loss_mask, start) if is_sampled]

    @property
    def masks(self) -> TokenMasks:
        """What the grammar allowed at each sampled position."""
        return TokenMasks.from_bytes([mask for turn in self.turns for mask in turn.masks])

    @property
    def spans(self) -> list[Span]:
        return [span for turn in self.turns for span in turn.spans]

    @property
    def weight_versions(self) -> list[str]:
        return [span.weight_version for span in self.spans]

    @property
    def counts(self) -> AcceptCounts:
        return AcceptCounts.total(r.counts for turn in self.turns for _, r in turn.replies)

    def add_sampled(self, turn: Turn) -> None:
        self.turns.append(turn)
        self.tokens += turn.tokens
        self.loss_mask += [1] * len(turn.tokens)
        self.rollout_log_probs += turn.log_probs

    def add_given(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self.loss_mask += [0] * len(tokens)
        self.rollout_log_probs += [0.0] * len(tokens)

    def to_json(self) -> str:
        record = {
            "prompt": self.prompt.content,
            "label": self.label,
            "metadata": self.prompt.metadata,
            "response": self.response,
            "answer": self.answer,
            "status": self.status,
            "error": self.error,
            "reward": self.reward,
            "tool_calls": [asdict(call) for call in self.tool_calls],
            "weight_versions": self.weight_versions,
            "spans": [asdict(span) for span in self.spans],
            "grammars": [turn.constraint and asdict(turn.constraint) for turn in self.turns],
            "response_length": self.response_length,
            "tokens": self.tokens,
            "loss_mask": self.loss_mask,
            "rollout_log_probs": self.rollout_log_probs,
        }
        return json.dumps(record, default=str)  # a label can be any object
