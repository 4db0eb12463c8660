"""Reads saved trajectories back, with the masks under which they were sampled."""

import json
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError, model_validator

from draft import TokenMasks
from rollout import RolloutError, Status, TaskError
from rollout.chat.chat_template import ChatTemplate
from rollout.grammar.constraint import Constraint, Grammars
from specroll.trainer.distill import DistillSample


class _Line(BaseModel):
    """One saved episode: the fields that it shares with slime's samples, and its grammars."""

    tokens: list[NonNegativeInt]
    response_length: NonNegativeInt
    loss_mask: list[Annotated[int, Field(ge=0, le=1)]] | None = None
    grammars: list[Constraint | None] = []
    status: str | None = None
    branches: list[Any] = []

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        if self.response_length >= len(self.tokens) and self.status != Status.FAILED:
            raise ValueError("`tokens` must hold the prompt and the response")
        if self.loss_mask is not None and len(self.loss_mask) != self.response_length:
            raise ValueError("`loss_mask` must be as long as `response_length`")
        return self


def _episode(line: _Line, vocab_size: int, grammars: Callable[[], Grammars]) -> DistillSample:
    """Builds a sample from a line, and recomputes its masks from each turn's grammar."""
    if max(line.tokens, default=0) >= vocab_size:
        raise ValueError(f"token {max(line.tokens)} is not in this model's vocabulary")
    loss_mask = torch.tensor(
        [1] * line.response_length if line.loss_mask is None else line.loss_mask
    )
    sampled = loss_mask.nonzero()[:, 0] + len(line.tokens) - line.response_length
    if not any(line.grammars):
        return DistillSample(
            line.tokens, sampled, TokenMasks.unconstrained(len(sampled), vocab_size)
        )
    turns = sampled.tensor_split(((sampled.diff() > 1).nonzero()[:, 0] + 1).tolist())
    if len(turns) != len(line.grammars):
        raise ValueError(f"it has {len(turns)} turns, but {len(line.grammars)} grammars")
    masks = [
        mask
        for constraint, turn in zip(line.grammars, turns, strict=True)
        for mask in grammars().audit(constraint, [line.tokens[at] for at in turn.tolist()])
    ]
    return DistillSample(line.tokens, sampled, TokenMasks.from_bytes(masks))


def _files(path: Path) -> list[Path]:
    folder = path / "trajectories" if (path / "trajectories").is_dir() else path
    return sorted(folder.glob("*.jsonl")) if folder.is_dir() else [path]


def _lines(file: Path) -> Iterator[tuple[int, str]]:
    try:
        with file.open(encoding="utf-8-sig") as lines:
            yield from ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    except (OSError, UnicodeError) as error:
        raise TaskError(f"Cannot read {file} as JSONL in UTF-8: {error}.") from None


def _reason(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()
    return "its tokens break its grammar" if isinstance(error, RolloutError) else str(error)


def _with_grammars(record: Any, texts: dict[str, str]) -> Any:
    """Fills in the grammars that a line has only by id, from `texts`, and adds its own to that."""
    if not isinstance(record, dict):
        return record
    for turn in record.get("grammars") or ():
        key = turn.get("id") if isinstance(turn, dict) else None
        if isinstance(key, str):
            if "grammar" not in turn and key not in texts:
                raise ValueError(f"no earlier line has the grammar {key}. Keep the line that does")
            turn["grammar"] = texts.setdefault(key, turn.get("grammar", ""))
    return record


def read_episodes(path: Path, model: Path, vocab_size: int) -> list[DistillSample]:
    """Reads the episodes that have a response from a JSONL file, a folder of them, or a run."""
    grammars = cache(lambda: Grammars(ChatTemplate(model)))
    episodes, texts = [], dict[str, str]()
    for file in _files(path):
        for number, text in _lines(file):
            try:
                first = _Line.model_validate(_with_grammars(json.loads(text), texts))
                others = (_Line.model_validate(_with_grammars(b, texts)) for b in first.branches)
                episodes += [_episode(line, vocab_size, grammars) for line in (first, *others)]
            except (ValueError, RuntimeError) as error:
                raise TaskError(
                    f"{file}, line {number}: {_reason(error)}. Each line is an episode of this "
                    "model, with `tokens`, `response_length` and `loss_mask`."
                ) from None
    if not (episodes := [episode for episode in episodes if len(episode.sampled)]):
        raise TaskError(
            f"{path} has no episode with a response. Give a run folder or a JSONL file."
        )
    return episodes
