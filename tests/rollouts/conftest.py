import pytest
from transformers import Qwen3Config

from rollout.chat.chat_template import ChatTemplate
from tests.support.tiny import MARKERS, Tiny, make_tokenizer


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
    def make(added=(), template=None, eos=2, **options):
        folder, tokenizer = tmp_path_factory.mktemp("chat"), make_tokenizer(added)
        tokenizer.chat_template = template or tokenizer.chat_template
        tokenizer.save_pretrained(folder)
        ends = [tokenizer.convert_tokens_to_ids(e) for e in eos] if isinstance(eos, list) else eos
        Qwen3Config(vocab_size=len(tokenizer), eos_token_id=ends).save_pretrained(folder)
        return ChatTemplate(folder, options)

    return make


@pytest.fixture(scope="session", params=[(), MARKERS], ids=["long-markers", "one-token-markers"])
def chat(request, make_chat):
    return make_chat(request.param)
