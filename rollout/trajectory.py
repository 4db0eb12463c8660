"""Defines `Trajectory`, the record of one episode, and the turns that it consists of."""

import json
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field
from enum import StrEnum
from typing import Any

import xxhash

from rollout.data.prompts import Message, Prompt
from rollout.grammar.constraint import Constraint
from rollout.seeds import random_seed
from rollout.tools import ToolCall
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.generation import Generation
from sglang_bridge.secrets import masked
from specroll_core.masks import TokenMasks


class Status(StrEnum):
    """How an episode ended."""

    COMPLETED = "completed"
    """The model ended its last turn with a stop token."""
    TRUNCATED = "truncated"
    """A limit on tokens or turns ended the episode. It is still scored."""
    FAILED = "failed"
    """An error ended the episode, so it has no reward."""


@dataclass(frozen=True)
class Span:
    """Tokens `start:stop` of the response, which one engine sampled from one weight version."""

    start: int
    stop: int
    weight_version: str
    engine: str


@dataclass(frozen=True)
class Routing:
    """The experts that an MoE model routed the episode's tokens `start:stop` to."""

    start: int
    stop: int
    encoded: str = field(repr=False)
    """SGLang's base64 of int32 [tokens, layers, top-k], which may go on beyond `stop`."""


@dataclass(eq=False)
class Turn:
    """One reply of the model. It takes several requests if an engine aborts one."""

    constraint: Constraint | None
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    masks: list[bytes] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    replies: list[tuple[str, Generation]] = field(default_factory=list)
    """The reply to each request, paired with its engine's URL."""
    routing: list[Routing] = field(default_factory=list)
    """The routed experts, if they were asked for. Each piece begins where the last one ends."""

    def extend(self, reply: Generation, masks: list[bytes], engine: str, turn_start: int) -> None:
        """Appends a reply and its masks. `turn_start` is this turn's offset in the response."""
        offset, start = turn_start + len(self.tokens), 0
        for version, end in reply.versions:
            stop = min(end, len(reply.tokens))
            if stop > start:
                self.spans.append(Span(offset + start, offset + stop, version, engine))
                start = stop
        self.tokens += reply.tokens
        self.log_probs += reply.log_probs
        self.masks += masks
        self.replies.append((engine, reply))


def sequences_of(episodes: Iterable["Trajectory"]) -> list["Trajectory"]:
    return [sequence for episode in episodes for sequence in episode.sequences]


def _stored(constraint: Constraint | None, written: set[str] | None) -> dict[str, Any] | None:
    if constraint is None:
        return None
    record = asdict(constraint) | {"id": xxhash.xxh3_64_hexdigest(constraint.grammar.encode())}
    if written is not None:
        if record["id"] in written:
            del record["grammar"]
        written.add(record["id"])
    return record


@dataclass(eq=False)
class Trajectory:
    """The record of one episode: its tokens, tool calls, outcome and reward.

    `loss_mask` and `rollout_log_probs` cover the response only, as in slime.
    """

    prompt: Prompt
    """The episode's own copy of the prompt that it started from."""
    tokens: list[int]
    """The token ids of the prompt, followed by those of the response."""
    _: KW_ONLY
    loss_mask: list[int] = field(default_factory=list)
    """For each response token, 1 if the policy sampled it, and otherwise 0."""
    rollout_log_probs: list[float] = field(default_factory=list)
    """The engine's log-prob of each response token, after the grammar's mask. 0 if not sampled."""
    messages: list[Message] = field(default_factory=list, repr=False)
    """The conversation without the preamble. The model's turns are its raw text, calls included."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """The calls of all turns, in order."""
    response: str = ""
    """The text of all turns, tool results included."""
    answer: str = ""
    """The text of the model's last turn, without its reasoning."""
    status: Status = Status.TRUNCATED
    """How the episode ended."""
    reward: float | None = None
    """The score. None if the episode failed, or if there is no reward function."""
    scores: dict[str, float] = field(default_factory=dict)
    """The named scores that the reward returned besides `reward`."""
    error: Exception | None = None
    """The reason why the episode failed, if it did."""
    faults: list[tuple[str, Exception]] = field(default_factory=list, repr=False)
    """The engine's URL and the error, for each failed request that counted as an engine failure."""
    turns: list[Turn] = field(default_factory=list, repr=False)
    """The model's turns."""
    unfinished: Turn | None = field(default=None, repr=False)
    """The partial turn to resume from, if the episode was told to stop."""
    tool_s: float = 0.0
    """The seconds spent waiting for tools and the environment."""
    branches: list["Trajectory"] = field(default_factory=list, repr=False)
    """An agent's further sequences, one for each history that did not continue an earlier one."""
    group: int | None = None
    """The number of its group, which is unique in its rollout, and in its file of a run."""
    seed: int = field(default_factory=random_seed)
    """What a reproducible engine samples it from. Each further turn adds 1."""

    @property
    def sequences(self) -> list["Trajectory"]:
        """The trajectory itself and its `branches`, which together hold each sampled token once."""
        return [self, *self.branches]

    @property
    def label(self) -> Any:
        """The prompt's label."""
        return self.prompt.label

    @property
    def response_length(self) -> int:
        """The number of tokens after the prompt, tool results included."""
        return len(self.loss_mask)

    @property
    def prompt_tokens(self) -> list[int]:
        """The token ids before the response."""
        return self.tokens[: len(self.tokens) - self.response_length]

    @property
    def sampled_positions(self) -> list[int]:
        """The indices in `tokens` of the tokens that the policy sampled."""
        start = len(self.tokens) - self.response_length
        return [position for position, is_sampled in enumerate(self.loss_mask, start) if is_sampled]

    @property
    def masks(self) -> TokenMasks:
        """The tokens that the grammar allowed at each sampled position."""
        return TokenMasks.from_bytes([mask for turn in self.turns for mask in turn.masks])

    @property
    def supports(self) -> list[Sequence[int]]:
        """The token ids that top-p and top-k left at each sampled position. Empty without those."""
        return [ids for turn in self.turns for _, reply in turn.replies for ids in reply.supports]

    @property
    def spans(self) -> list[Span]:
        """The sampled ranges of the response, each with its weight version and engine."""
        return [span for turn in self.turns for span in turn.spans]

    @property
    def weight_versions(self) -> list[str]:
        """The weight version of each of `spans`."""
        return [span.weight_version for span in self.spans]

    @property
    def counts(self) -> AcceptCounts:
        """The accept counts of speculative decoding, summed over all replies."""
        return AcceptCounts.total(r.counts for turn in self.turns for _, r in turn.replies)

    def fail(self, error: Exception) -> None:
        """Marks the episode as failed, so that it has no reward and is not trained on.

        Secrets in the text of `error` are masked, and a cause that has any is dropped.
        """
        error.args = tuple(masked(part) if isinstance(part, str) else part for part in error.args)
        printed = "".join(traceback.format_exception(error))
        if masked(printed) != printed:
            error.__cause__ = error.__context__ = None
        self.status, self.error, self.reward = Status.FAILED, error.with_traceback(None), None

    def share_outcome(self) -> None:
        """Gives the branches what belongs to the whole episode, for a trainer that sees them."""
        for branch in self.branches:
            branch.status, branch.reward, branch.scores = self.status, self.reward, self.scores
            branch.group = self.group

    def add_sampled(self, turn: Turn) -> None:
        """Appends a turn that the policy sampled, with a loss mask of 1."""
        self.turns.append(turn)
        self.tokens += turn.tokens
        self.loss_mask += [1] * len(turn.tokens)
        self.rollout_log_probs += turn.log_probs

    def add_given(self, tokens: list[int]) -> None:
        """Appends tokens that were not sampled, such as tool results, with a loss mask of 0."""
        self.tokens += tokens
        self.loss_mask += [0] * len(tokens)
        self.rollout_log_probs += [0.0] * len(tokens)

    def _sequence_record(self, written: set[str] | None) -> dict[str, Any]:
        record = {
            "response": self.response,
            "messages": self.messages,
            "weight_versions": self.weight_versions,
            "spans": [asdict(span) for span in self.spans],
            "grammars": [_stored(turn.constraint, written) for turn in self.turns],
            "response_length": self.response_length,
            "tokens": self.tokens,
            "loss_mask": self.loss_mask,
            "rollout_log_probs": self.rollout_log_probs,
        }
        if supports := self.supports:
            record["supports"] = list(map(list, supports))
        return record

    def to_json(self, written: set[str] | None = None) -> str:
        """Returns one line of JSON, as stored in a run's `trajectories/` folder.

        Args:
            written: The ids of the grammars that earlier lines of the same file hold. Those are
                left out, and any others are added to this set.
        """
        record = {
            "prompt": self.prompt.content,
            "label": self.label,
            "metadata": self.prompt.metadata,
            "seed": self.seed,
            "group": self.group,
            "answer": self.answer,
            "status": self.status,
            "error": self.error,
            "reward": self.reward,
            "scores": self.scores,
            "tool_calls": [asdict(call) for call in self.tool_calls],
            **self._sequence_record(written),
        }
        if self.branches:
            record["branches"] = [branch._sequence_record(written) for branch in self.branches]
        return json.dumps(record, default=str)  # a label can be any object
