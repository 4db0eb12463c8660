"""Replays a turn through its grammar, which audits the engine and recovers the masks it used."""

from collections.abc import Sequence

import xgrammar

from draft.masks import TokenMasks
from rollout.chat import Chat
from rollout.errors import RolloutError


class Grammars:
    """Set up as in SGLang's xgrammar backend, so that both get the same masks."""

    def __init__(self, chat: Chat) -> None:
        self._vocab_size = chat.vocab_size
        self._compiler = xgrammar.GrammarCompiler(
            xgrammar.TokenizerInfo.from_huggingface(
                chat.tokenizer, vocab_size=chat.vocab_size, stop_token_ids=sorted(chat.stop_tokens)
            )
        )

    def replay(self, structural_tag: str | None, tokens: Sequence[int]) -> TokenMasks:
        if structural_tag is None:
            return TokenMasks.unconstrained(len(tokens), self._vocab_size)
        matcher = xgrammar.GrammarMatcher(self._compiler.compile_structural_tag(structural_tag))
        bitmasks = xgrammar.allocate_token_bitmask(len(tokens), self._vocab_size)
        for position, token in enumerate(tokens):
            matcher.fill_next_token_bitmask(bitmasks, position)
            if not matcher.accept_token(token):
                raise RolloutError(
                    f"An engine broke the tool-call grammar at token {position} of a turn. Give "
                    "the engine's own URL, as sglang-router drops the grammar, and run it with "
                    "the xgrammar backend."
                )
        return TokenMasks.from_bitmasks(bitmasks)
