"""The cursor against an oracle that starts from nothing for every token."""

import random
from dataclasses import replace

import llguidance
import llguidance.hf
import pytest
import xgrammar

from rollout import RolloutError
from rollout.errors import ConstraintError
from rollout.grammar.constraint import Grammars
from rollout.grammar.cursor import allows
from rollout.grammar.schema.json_values import json_form

pytestmark = pytest.mark.contract

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "integer", "minimum": 0, "maximum": 9}},
    "required": ["a"],
    "additionalProperties": False,
}
STOP = 2


class Case:
    def __init__(self, chat, backend, reasoning=True):
        self.chat, self.grammars, self.all = chat, Grammars(chat), set(range(chat.vocab_size))
        self.marker = chat.encode("</think>") if reasoning else []
        self.constraint = self.grammars.constraint(json_form(SCHEMA), backend, [STOP], self.marker)
        if backend == "xgrammar":
            info = xgrammar.TokenizerInfo.from_huggingface(
                chat.tokenizer, vocab_size=chat.vocab_size, stop_token_ids=[STOP]
            )
            self._compiled = xgrammar.GrammarCompiler(info).compile_structural_tag(
                self.constraint.grammar
            )
        else:
            self._tokenizer = llguidance.hf.from_tokenizer(chat.tokenizer, chat.vocab_size)

    def cursor(self, *committed):
        cursor = self.grammars.cursor(self.constraint)
        cursor.commit(committed)
        return cursor

    def masks(self, tokens, after=()):
        """The mask before each token and after the last. One that is not allowed moves nothing."""
        cursor = self.cursor(*after)
        masks = [cursor.mask()]
        for token in tokens:
            assert cursor.advance(token) == allows(masks[-1], token)
            masks.append(cursor.mask())
        return masks

    def sets(self, masks):
        return [{token for token in self.all if allows(mask, token)} for mask in masks]

    def texts(self, mask):
        return {self.chat.decode([token]) for token in self.sets([mask])[0]}

    def oracle(self, history):
        size = len(self.marker)
        starts = [at for at in range(len(history) + 1) if history[at : at + size] == self.marker]
        if not starts:
            return self.all
        said = history[starts[0] + size :]
        if STOP in said:
            return {STOP}
        if self.constraint.backend == "llguidance":
            matcher = llguidance.LLMatcher(self._tokenizer, self.constraint.grammar)
            assert all(map(matcher.consume_token, said))
            return {token for token, bias in enumerate(matcher.compute_logit_bias()) if bias}
        matcher = xgrammar.GrammarMatcher(self._compiled)
        assert all(map(matcher.accept_token, said))
        mask = xgrammar.allocate_token_bitmask(1, len(self.all))
        matcher.fill_next_token_bitmask(mask)
        words = mask[0].tolist()
        return {token for token in self.all if words[token // 32] >> token % 32 & 1}


@pytest.fixture(params=["xgrammar", "llguidance"])
def backend(request):
    return request.param


@pytest.fixture
def case(chat, backend):
    return Case(chat, backend)


def test_positions_after_the_marker_are_constrained_and_the_marker_is_not(case):
    so, brace = case.chat.encode("so"), case.chat.encode('{"')
    masks = case.masks(so + case.marker + brace)
    reasoning = len(so + case.marker)
    assert case.sets(masks[:reasoning]) == [case.all] * reasoning
    assert {text[0] for text in case.texts(masks[reasoning])} == {"{"}
    assert case.texts(masks[-1]) == {"a"}


@pytest.mark.parametrize("barred", [(50,), (50, 51, 52), (50,) * 9 + (52,)])
def test_reasoning_may_hold_all_of_what_is_barred_but_its_last_token(case, barred):
    case.constraint = replace(case.constraint, barred=barred)
    *start, last = barred
    cursor, narrowed = case.cursor(), case.all - {last}
    elsewhere = case.all if start else narrowed
    masks = case.sets(case.masks([40, *start, last, 40]))
    assert masks[1:] == [elsewhere] * len(start) + [narrowed, narrowed, elsewhere]
    with pytest.raises(RolloutError, match="does not allow"):
        cursor.commit(barred)
    cursor.commit(case.marker)
    assert {text[0] for text in case.texts(cursor.mask())} == {"{"}


def test_only_a_stop_token_follows_the_end_of_a_grammar(case):
    *said, last = case.marker + case.chat.encode('{"a": 1}')
    masks = case.masks([last, STOP, 40, STOP], after=said)
    assert case.sets(masks[1:]) == [{STOP}] * 4


def test_only_what_follows_the_marker_is_committed(case):
    thought, start = case.chat.encode('{"a": 1} '), case.cursor(*case.marker).mask()
    cursor = case.cursor(*thought)
    cursor.commit(thought + case.marker)
    assert cursor.mask() == start
    with pytest.raises(RolloutError, match="does not allow"):
        cursor.commit(case.chat.encode("x"))


@pytest.mark.parametrize("reasoning", [True, False])
def test_masks_equal_the_oracle(chat, backend, reasoning):
    case, rng, ends = Case(chat, backend, reasoning), random.Random(0), 0

    def propose(history):
        allowed, luck = case.oracle(history), rng.random()
        if luck < 0.25:
            return rng.choice([-1, rng.randrange(len(case.all))])
        if allowed == case.all:  # the marker goes on, or starts again after part of itself
            done = max(
                n for n in range(len(case.marker)) if not n or history[-n:] == case.marker[:n]
            )
            goes_on = luck < (0.75 if done else 0.4)
            return case.marker[done] if goes_on else rng.choice([*case.marker[:-1], 40])
        return rng.choice(sorted(allowed))

    for _ in range(60):
        cursor, history = case.cursor(), []
        for _ in range(30):
            allowed, token = case.oracle(history), propose(history)
            assert case.sets([cursor.mask()]) == [allowed], history
            assert cursor.advance(token) == (token in allowed)
            if token in allowed:
                history.append(token)
        ends += case.oracle(history) == {STOP}
    assert ends


def test_the_audit_refuses_a_forbidden_token_and_a_forced_one_that_was_uncertain(case):
    tokens = [*case.marker, *case.chat.encode('{"a": 1}'), STOP]
    certain = [0.0] * len(tokens)
    masks = case.grammars.audit(case.constraint, tokens, certain)
    assert case.grammars.audit(case.constraint, tokens[-3:], earlier=tokens[:-3]) == masks[-3:]
    with pytest.raises(ConstraintError, match=f"token {len(tokens) - 1} of a turn breaks"):
        case.grammars.audit(case.constraint, [*tokens[:-1], 40], certain)
    with pytest.raises(ConstraintError, match="forces has log-prob"):
        case.grammars.audit(case.constraint, tokens, [*certain[:-1], -0.001])
