"""Chooses the episodes that wandb and the report show, and puts them into one form."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollout import Trajectory

_SHOWN = 8


def _as_messages(content: Any) -> list[tuple[str, str]]:
    if isinstance(content, list | tuple) and all(isinstance(one, Mapping) for one in content):
        return [(str(one.get("role")), str(one.get("content"))) for one in content]
    return [("user", str(content))]


@dataclass(frozen=True)
class EpisodeRow:
    """An episode as people read it."""

    prompt: Any
    """Text, or a list of messages."""
    response: str
    label: str
    status: str
    reward: float | None
    scores: Mapping[str, float] = field(default_factory=dict)
    messages: Sequence[Mapping[str, Any]] = ()
    error: str | None = None

    @classmethod
    def of(cls, episode: Trajectory) -> "EpisodeRow":
        outcome = (str(episode.label), episode.status.value, episode.reward, episode.scores)
        error = str(episode.error) if episode.error else None
        return cls(episode.prompt.content, episode.response, *outcome, episode.messages, error)

    @classmethod
    def of_record(cls, record: Mapping[str, Any]) -> "EpisodeRow":
        """Reads a saved trajectory. An early one may have no messages or scores."""
        reward, scores = record.get("reward"), record.get("scores")
        return cls(
            record.get("prompt", ""),
            str(record.get("response", "")),
            str(record.get("label")),
            str(record.get("status", "")),
            reward if isinstance(reward, int | float) else None,
            scores if isinstance(scores, Mapping) else {},
            record.get("messages") or (),
            record.get("error"),
        )

    @property
    def conversation(self) -> list[tuple[str, str]]:
        """Each message's role and text."""
        if self.messages:
            return _as_messages(self.messages)
        return [*_as_messages(self.prompt), ("assistant", self.response)]

    @property
    def question(self) -> str:
        """The user's last words before the episode, which a system message would hide."""
        asked = [text for role, text in _as_messages(self.prompt) if role == "user"]
        return asked[-1] if asked else self.conversation[0][1]

    def as_columns(self) -> dict[str, Any]:
        """Returns a row of wandb's table."""
        return {
            "prompt": self.question,
            "response": self.response,
            "label": self.label,
            "status": self.status,
            "error": self.error or "",
            "reward": self.reward,
            "scores": ", ".join(f"{name} {value:.3g}" for name, value in self.scores.items()),
            "conversation": "\n\n".join(f"{role}: {text}" for role, text in self.conversation),
        }


def varied(episodes: Sequence[EpisodeRow]) -> list[EpisodeRow]:
    """Returns a few episodes from the failed to the best, of as many prompts as possible."""
    ranked = sorted(episodes, key=lambda episode: (not episode.error, episode.reward or 0.0))
    count, left = min(_SHOWN, len(ranked)), dict(enumerate(ranked))
    uses: defaultdict[str, int] = defaultdict(int)
    places = [(len(ranked) - 1) * n // max(1, count - 1) for n in range(count)]
    chosen = []
    if ranked and ranked[0].error:  # one is shown even if its prompt is shown anyway
        chosen.append(places.pop(0))
        del left[0]
    for place in places[-1:] + places[:-1]:
        index = min(left, key=lambda at: (uses[left[at].question], abs(at - place)))
        uses[left.pop(index).question] += 1
        chosen.append(index)
    return [ranked[index] for index in sorted(chosen)]
