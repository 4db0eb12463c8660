"""The failure's own shapes: a 151,936-row head beside a 32,000-row draft head, at TP 2."""

import asyncio
import shutil

import pytest
import torch
from torch.nn.functional import pad

from draft import Draft, VocabMap
from sglang_bridge.errors import EngineError
from tests.support.tiny import Tiny, perturb
from weight_sync import Verdict, WeightSync

pytestmark = pytest.mark.contract

VOCAB_SIZE, DRAFT_VOCAB_SIZE = 151_936, 32_000


@pytest.fixture(scope="module")
def wide(qwen3, tmp_path_factory):
    """The tiny Qwen3 and its draft, padded with rows that never win."""
    folder = tmp_path_factory.mktemp("wide")
    model, draft = qwen3.load(), qwen3.load_draft()
    model.resize_token_embeddings(VOCAB_SIZE, mean_resizing=False)
    model.lm_head.weight.data[draft.config.vocab_size :] = 0
    model.save_pretrained(shutil.copytree(qwen3.model, folder / "model"))

    added = DRAFT_VOCAB_SIZE - len(draft.vocab)
    # The added rows come first, so that rank 1 holds the ones that matter.
    ids = torch.cat([torch.arange(VOCAB_SIZE - added, VOCAB_SIZE), draft.vocab.token_ids])
    head = pad(draft.weights["lm_head.weight"], (0, 0, added, 0))
    sizes = {"vocab_size": VOCAB_SIZE, "draft_vocab_size": DRAFT_VOCAB_SIZE}
    config, weights = (
        draft.config.model_copy(update=sizes),
        {**draft.weights, "lm_head.weight": head},
    )
    Draft(config, weights, VocabMap(ids, VOCAB_SIZE)).save(folder / "draft")
    return Tiny(folder / "model", folder / "draft")


def test_the_targets_head_kills_stock_sglang(wide, start_engine):
    engine = start_engine(wide, tensor_parallel=2, plugin=False)
    with pytest.raises(EngineError, match="did not answer"):
        engine.push_stock({"lm_head.weight": wide.load().lm_head.weight})
    assert "org_vocab_size=32000" in engine.log.read_text()


def test_with_the_plugin_the_engine_lives_and_accepts_drafts(wide, start_engine):
    engine, policy = start_engine(wide, tensor_parallel=2), perturb(wide.load(), 0.002)
    draft_before = engine.weight_digests()["draft"]

    engine.push_stock({"lm_head.weight": policy.lm_head.weight})
    assert engine.weight_digests()["draft"] == draft_before
    (report,) = asyncio.run(WeightSync([engine.url]).sync(target=policy, draft=wide.load_draft()))

    assert report.verdict is Verdict.VERIFIED
    assert engine.accept_length() > 2
