"""A turn's grammar and parser, with no engine."""

from functools import cache
from importlib.metadata import version

from rollout import RolloutSettings
from rollout.chat.chat_template import Reasoning
from rollout.grammar.constraint import Grammars
from rollout.grammar.cursor import allows
from rollout.grammar.turn import TurnRules, TurnState
from rollout.grammar.turn_forms import TurnForms
from sglang_bridge.engine_status import ServerInfo

BACKENDS = ("xgrammar", "llguidance")


@cache
def _shared(chat):
    """The grammars of a tokenizer, and the bytes of each of its tokens."""
    from xgrammar import TokenizerInfo

    return Grammars(chat), TokenizerInfo.from_huggingface(chat.tokenizer).decoded_vocab


class Rules:
    def __init__(self, chat, backend, choice, state="absent", tools=(), **settings):
        self.chat, (self.grammars, self.pieces) = chat, _shared(chat)
        self.turn_state = TurnState(choice, Reasoning(state))
        self.forms = TurnForms(chat, RolloutSettings(tool_choice=choice, **settings))
        self.rules = TurnRules(self.forms, self.grammars, dict(tools))
        # The llguidance beside an old SGLang takes only one stop token.
        engine = ServerInfo(
            url="u",
            version=version("sglang") if len(chat.grammar_stops) > 1 else "1.0.1",
            max_req_input_len=99,
            grammar_backend=backend,
            reasoning_parser="qwen3" if settings.get("boundary") == "parser" else None,
        )
        self.constraint = self.rules.constraint(self.turn_state, engine)

    def read(self, text):
        return self.rules.read(self.turn_state, text)

    def accepts(self, text, end=2):
        """By the longest allowed token each time: llguidance allows only some tokenisations."""
        cursor, rest = self.grammars.cursor(self.constraint), text.encode()
        while rest:
            mask = cursor.mask()
            starts = (t for t, piece in enumerate(self.pieces) if piece and rest.startswith(piece))
            if not (fits := [token for token in starts if allows(mask, token)]):
                return False
            token = max(fits, key=lambda token: len(self.pieces[token]))
            cursor.commit([token])
            rest = rest.removeprefix(self.pieces[token])
        return allows(cursor.mask(), end)

    def sample(self, random, limit=300):
        """Returns a random text that the grammar allows, or None if it does not end in time."""
        cursor, tokens = self.grammars.cursor(self.constraint), []
        closers = [
            t for t, piece in enumerate(self.pieces) if piece in (b'"', b"]", b"}", b",", b"\n")
        ]
        while len(tokens) < limit:
            mask = cursor.mask()
            if allows(mask, 2):
                return self.chat.decode(tokens)
            allowed = [token for token in range(self.chat.vocab_size) if allows(mask, token)]
            assert allowed, b"".join(self.pieces[token] for token in tokens)
            closing = [token for token in closers if token in allowed]
            tokens.append(random.choice(closing if closing and random.random() < 0.4 else allowed))
            cursor.commit(tokens[-1:])
        return None
