"""A tiny model of a random language, whose every token is uncertain and whose draft is strong."""

import torch

from draft.accept import REJECTION
from draft.capture.hf import HuggingFaceTarget
from draft.drafting import Drafting, LossConfig
from draft.eagle3.config import DraftConfig
from draft.kinds import DEFAULT
from draft.training.trainer import DraftTrainer
from specroll.trainer.distill import DistillSample, learning_rates, untrained_for
from tests.support.tiny import Tiny, features_of, new_model

SAMPLED = LossConfig(Drafting(rule=REJECTION), temperature=1.0)


def build(folder):
    model = new_model("llama", tied=False).eval()
    model.lm_head.weight.data *= 12
    model.model.embed_tokens.weight.data *= 8  # so that the last token matters most
    sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": 48, "eos_token_id": None}
    texts = model.generate(torch.randint(3, 333, (96, 1)), **sampling)
    target, config = HuggingFaceTarget(model), DraftConfig.for_target(model.config.to_dict(), 320)
    pool = [features_of(target, target.layers_for(config), text) for text in texts]
    episodes = [DistillSample(f.tokens.tolist(), f.sampled, f.masks) for f in pool]
    trainer = DraftTrainer(
        untrained_for(DEFAULT, episodes, config, target.head, 0), target, SAMPLED
    )
    for rate in learning_rates(1e-2, 200):
        trainer.update(trainer.choose(pool), rate)
    trainer.snapshot(1).save(folder / "draft")
    return Tiny(Tiny.untrained(folder / "model", model).model, folder / "draft")
