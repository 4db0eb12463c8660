"""Compiles a turn's grammar for an engine, and audits the engine's reply against it."""

from collections.abc import Sequence
from dataclasses import dataclass
from threading import Lock
from typing import Any, Literal

from rollout.chat.chat_template import ChatTemplate
from rollout.errors import ConstraintError, TaskError
from rollout.grammar.cursor import Cursor, allows, everything
from rollout.grammar.llguidance_backend import LlGuidance
from rollout.grammar.nodes import Form
from rollout.grammar.xgrammar_backend import XGrammar

Backend = Literal["xgrammar", "llguidance"]
_Library = XGrammar | LlGuidance

_SHARED_MASK_BYTES = 256 * 2**20
# A token that is the only one allowed has probability 1, whatever the dtype.
_FORCED_LOG_PROB = -1e-6


@dataclass(frozen=True)
class Constraint:
    """A turn's grammar, as it is sent to an engine.

    It is plain data, from which any process with the tokenizer computes the same masks.
    """

    backend: Backend
    grammar: str
    stop_tokens: tuple[int, ...]
    marker: tuple[int, ...] = ()
    """The tokens that end reasoning. The engine's parser starts the grammar after them."""
    barred: tuple[int, ...] = ()
    """A sequence that reasoning must not contain. The parser masks the token that completes it."""

    @property
    def request(self) -> dict[str, Any]:
        """The keyword arguments that apply this constraint in `EngineClient.sample`."""
        field = "structural_tag" if self.backend == "xgrammar" else "ebnf"
        return {field: self.grammar, "require_reasoning": bool(self.marker)}


class Grammars:
    """Compiles grammars and computes their masks for one tokenizer. Threads may share it."""

    def __init__(self, chat: ChatTemplate) -> None:
        self._chat = chat
        self.vocab_size = chat.vocab_size
        self._libraries: dict[tuple[Backend, tuple[int, ...]], _Library] = {}
        self._loading = Lock()
        self._everything = everything(chat.vocab_size)
        self._masks: dict[bytes, bytes] = {}

    def _library(self, backend: Backend, stop_tokens: tuple[int, ...]) -> _Library:
        key = (backend, stop_tokens)
        with self._loading:
            if key not in self._libraries:
                kind = XGrammar if backend == "xgrammar" else LlGuidance
                self._libraries[key] = kind(self._chat.tokenizer, self.vocab_size, stop_tokens)
            return self._libraries[key]

    def constraint(
        self,
        form: Form,
        backend: Backend,
        stop_tokens: Sequence[int],
        marker: Sequence[int] = (),
        barred: Sequence[int] = (),
    ) -> Constraint:
        """Writes `form` as a constraint for `backend`. Raises `TaskError` if it won't compile."""
        library = self._library(backend, tuple(stop_tokens))
        try:
            grammar = library.write(form)
            library.matcher(grammar)
        except RuntimeError as error:
            raise TaskError(
                f"{backend} cannot enforce a tool's or the answer's schema. Simplify it, such as "
                f"by removing large counts from patterns: {str(error).strip():.300}"
            ) from None
        return Constraint(backend, grammar, tuple(stop_tokens), tuple(marker), tuple(barred))

    def cursor(self, constraint: Constraint) -> Cursor:
        """Returns a new cursor at the start of a turn under `constraint`."""
        stops = constraint.stop_tokens
        matcher = self._library(constraint.backend, stops).matcher(constraint.grammar)
        return Cursor(matcher, constraint.marker, constraint.barred, stops, self.vocab_size)

    def _shared(self, mask: bytes) -> bytes:
        """Returns the cached copy of `mask`.

        Episodes pass through the same few states, so each mask is kept in memory once.
        """
        if len(self._masks) * len(mask) > _SHARED_MASK_BYTES:
            self._masks.clear()
        return self._masks.setdefault(mask, mask)

    def audit(
        self,
        constraint: Constraint | None,
        tokens: Sequence[int],
        log_probs: Sequence[float] = (),
        earlier: Sequence[int] = (),
    ) -> list[bytes]:
        """Checks that `tokens` were sampled under `constraint`, and returns the mask of each.

        `earlier` holds the tokens of the same turn that precede them. Raises `ConstraintError` if a
        token is outside its mask, or if a forced token has a log-prob below 0. A model can obey a
        grammar that never arrived, and then only the log-probs of forced tokens show it.
        """
        if constraint is None or not tokens:
            return [self._everything] * len(tokens)
        cursor = self.cursor(constraint)
        cursor.commit(earlier)
        masks = [self._shared(cursor.mask())]
        for token in tokens[:-1]:
            cursor.advance(token)
            mask = cursor.mask()
            # Free text repeats one mask, and comparing it is quicker than hashing it.
            masks.append(masks[-1] if mask == masks[-1] else self._shared(mask))
        for position, (mask, token) in enumerate(zip(masks, tokens, strict=True), len(earlier)):
            if not allows(mask, token):
                raise ConstraintError(f"token {position} of a turn breaks the grammar")
        choices = {mask: int.from_bytes(mask).bit_count() for mask in set(masks)}
        for mask, log_prob in zip(masks, log_probs, strict=False):
            if choices[mask] == 1 and log_prob < _FORCED_LOG_PROB:
                raise ConstraintError(
                    f"a token that the grammar forces has log-prob {log_prob:.2g}"
                )
        return masks
