import pytest

from rollout.chat_template import ChatTemplate
from tests.support.tiny import MARKERS, Tiny, make_tokenizer, new_model


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    """Its reasoning and call markers are single tokens; those of `qwen3` take several.

    It is taught for longer, because under a parser nothing forces it to end its reasoning.
    """
    return Tiny.cached(
        tmp_path_factory.mktemp("thinker"), "qwen3", tied=False, added=MARKERS, settling_steps=100
    )


@pytest.fixture(scope="session")
def make_chat(tmp_path_factory):
    def make(added=(), template=None, **options):
        folder, tokenizer = tmp_path_factory.mktemp("chat"), make_tokenizer(added)
        tokenizer.chat_template = template or tokenizer.chat_template
        tokenizer.save_pretrained(folder)
        new_model("qwen3", tied=True, vocab_size=len(tokenizer)).config.save_pretrained(folder)
        return ChatTemplate(folder, options)

    return make


@pytest.fixture(scope="session", params=[(), MARKERS], ids=["long-markers", "one-token-markers"])
def chat(request, make_chat):
    return make_chat(request.param)
