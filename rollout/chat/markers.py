"""Reads from a chat template how its model marks reasoning."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from rollout.chat.rendering import (
    ANSWER,
    ASKING,
    THINKING,
    THOUGHT,
    TRIAL_NAME,
    TRIAL_TOOL,
    Renderer,
    calling,
)
from rollout.data.prompts import Message
from rollout.errors import TaskError


@dataclass(frozen=True)
class Markers:
    """The text around a model's reasoning. gpt-oss also opens each other message with a header."""

    start: str
    end: str
    answer: str = ""
    aside: str = ""
    """What opens a remark to the user, before a call. It ends as reasoning does."""
    skip: str = ""
    """What stands in place of the block in a turn without reasoning."""


_THINK = Markers("<think>", "</think>")
# These add what a template may not show, such as an aside. Each is used only on its own evidence.
_KNOWN = (
    Markers(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>",
        aside="<|channel|>commentary<|message|>",
    ),
    Markers(
        "to=self<|message|>",
        "<|eom|><|start|>assistant",
        answer="to=user<|message|>",
        aside="to=commentary<|message|>",
    ),
    Markers(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|><|open|>response<|sep|>",
        skip="<|open|>response<|sep|>",
    ),
    Markers("<mm:think>", "</mm:think>", skip="</mm:think>"),
    Markers("<|channel>thought", "<channel|>"),
    Markers("<seed:think>", "</seed:think>"),
    Markers("[THINK]", "[/THINK]"),
    _THINK,
)
_REPLY = {"role": "assistant", "content": ANSWER}
_TAG = re.compile(r"<[^<>\s'\"]+>|\[/?[A-Z_]+\]|◁[^▷]+▷")
_NAMES_REASONING = re.compile(r"(think|thought|reason)(ing|s)?\W+$", re.IGNORECASE)
_ADVICE = "Set rollout.reasoning_markers to the two texts around the model's reasoning."


def _around_thought(renderer: Renderer, reply: Message) -> Markers | None:
    """Returns the markers that the template writes around a reply's reasoning, if it writes any."""
    try:
        text, is_continued = renderer.written({**reply, **THINKING})
        plain, is_plain_continued = renderer.written(reply)
    except TaskError:
        return None
    before, thought, after = text.partition(THOUGHT)
    if not thought:
        return None
    prompt = renderer.render([ASKING], [TRIAL_TOOL]) if is_continued else ""
    opening, after, plain = (prompt + before).rstrip(), after.strip(), plain.strip()
    for known in _KNOWN:
        if opening.endswith(known.start) and after.startswith(known.end):
            return known
    start = before.strip() if is_continued else ""
    if not start and (tags := list(_TAG.finditer(opening))):  # the prompt has it
        start = opening[tags[-1].start() :]
    header = plain.partition(ANSWER)[0].strip() if ANSWER in plain else ""
    end = after.removesuffix(plain).strip()
    if start and end and is_plain_continued and after.endswith(plain):
        return Markers(start, end, answer=header)
    end = after.partition(ANSWER)[0].strip() if ANSWER in after else header
    if start and end:
        return Markers(start, end, skip=end if header == end else "")
    raise TaskError(f"The chat template's reasoning has unclear markers: {text!r:.200}. {_ADVICE}")


def _drops_what_precedes(renderer: Renderer, tag: str) -> bool:
    """Returns whether the template takes the text before `tag` out of an earlier answer."""
    with suppress(TaskError):
        earlier = {**_REPLY, "content": f"{THOUGHT}{tag}{ANSWER}"}
        text = renderer.render([ASKING, earlier, ASKING], [TRIAL_TOOL])
        return ANSWER in text and THOUGHT not in text
    return False


def _closings(tag: str) -> list[str]:
    """Returns the ways in which a tag's counterpart is spelt."""
    worded = re.sub("begin|start", "end", re.sub("BEGIN|START", "END", tag))
    return [one for one in (worded, re.sub(r"^\W+", r"\g<0>/", tag)) if one != tag]


def _named_in_source(renderer: Renderer, added: Collection[str]) -> Markers | None:
    """Returns the markers of a template that writes no reasoning, but opens, drops or names it."""
    prompt = ""
    with suppress(TaskError):
        prompt = renderer.render([ASKING], [TRIAL_TOOL]).rstrip()
    tags = list(dict.fromkeys(_TAG.findall(text := renderer.source + prompt)))
    for known in _KNOWN:
        if known.start in text or known.end in tags:
            return known
    ends = [tag for tag in tags if _drops_what_precedes(renderer, tag)]
    for start in (*tags, *added):
        is_named = start in tags and "/" not in start and _NAMES_REASONING.search(start)
        for end in _closings(start):
            if end in ends or (is_named and (end in tags or end in added)):
                return Markers(start, end)
    ends += [tag for tag in tags if prompt.endswith(tag) and _NAMES_REASONING.search(tag)]
    if ends:
        raise TaskError(f"The chat template has only one reasoning marker, {ends[0]}. {_ADVICE}")
    return None


def markers_of(renderer: Renderer, added: Collection[str]) -> Markers:
    """Returns a template's markers, or raises `TaskError` if it has some that cannot be read.

    `added` are the tokenizer's added tokens. A template that knows nothing of reasoning gets
    `<think>`, which prompts for RL ask such models to write.
    """
    switched_on = {**renderer.options, "enable_thinking": True, "thinking": True}
    for one in (renderer, Renderer(renderer.tokenizer, switched_on)):
        for reply in (_REPLY, calling([(TRIAL_NAME, {"text": "-"}, None)])):
            if markers := _around_thought(one, reply):
                return markers
    return _named_in_source(renderer, added) or _THINK
