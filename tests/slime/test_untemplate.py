import pytest

from rollout.chat.chat_template import ChatTemplate
from specroll.slime.untemplate import messages_in
from tests.support.tiny import CHAT_TEMPLATE

DEFAULT_SYSTEM = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nToday is {{ day }}.<|im_end|>\n"
    "{% endif %}" + CHAT_TEMPLATE
)


def chat_of(tiny, template, day="2 Jan 2027"):
    return ChatTemplate(tiny.model, {"chat_template": template, "day": day})


def conversation(*roles):
    return [{"role": role, "content": f"Line {n}.\n(a+b)*"} for n, role in enumerate(roles)]


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, DEFAULT_SYSTEM, CHAT_TEMPLATE + "<think>"])
def test_the_messages_come_back_from_their_text(qwen3, template):
    chat = chat_of(qwen3, template)
    for roles in (["user"], ["system", "user"], ["system", "user", "assistant", "user"]):
        messages = conversation(*roles)
        assert messages_in(chat, chat.render(messages, ())) == messages


def test_a_template_with_the_date_is_recognised_on_a_later_day(qwen3):
    text = chat_of(qwen3, DEFAULT_SYSTEM, "31 Dec 2026").render(conversation("user"), ())
    assert messages_in(chat_of(qwen3, DEFAULT_SYSTEM), text) == conversation("user")


def test_other_text_gives_none(qwen3):
    chat = chat_of(qwen3, CHAT_TEMPLATE)
    assert messages_in(chat, "What is 1 plus 2?") is None
    assert messages_in(chat, chat.render(conversation("user"), ()) + "It is") is None
