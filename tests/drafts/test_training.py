import asyncio
from dataclasses import replace

import pytest
import torch

from draft import Draft
from draft.features import FeatureBuffer
from draft.masks import TokenMasks
from draft.target import Target
from draft.trainer import DraftTrainer
from sglang_bridge.probe import Probe
from tests.support.tiny import features_of

LAYERS = (2, 4, 5)


def test_the_trainer_predicts_every_verify_step_of_the_engine(tiny, start_engine, tmp_path):
    torch.manual_seed(0)
    draft, target = tiny.load_draft(), Target(tiny.load())
    # A noisy draft makes narrow choices, which any difference in the forward pass would flip.
    weights = {name: t + 0.04 * torch.randn_like(t) for name, t in draft.weights.items()}
    draft = replace(draft, weights=weights)
    draft.save(tmp_path / "draft")
    engine, probe = start_engine(tiny, draft=tmp_path / "draft"), Probe(tiny.prompts(8), 40)
    trainer = DraftTrainer(draft, target, steps=3, temperature=1.0)

    replies, accepts = asyncio.run(probe.replies(engine.client, 3)), []
    for prompt, reply in zip(probe.prompts, replies, strict=True):
        features = features_of(target, LAYERS, prompt + reply, len(prompt))
        accepts += trainer.expected_accepts(features, probe.new_tokens)

    measured = asyncio.run(probe.measure(engine.client)).histogram
    assert tuple(torch.tensor(accepts).bincount().tolist()) == measured
    assert sum(steps > 0 for steps in measured) >= 3


def test_the_draft_learns_what_the_grammar_forces(qwen3):
    target, trained = Target(qwen3.load()), qwen3.load_draft()
    forced, prompt = int(trained.vocab.token_ids[40]), qwen3.prompts()[0]
    free = features_of(target, LAYERS, prompt + [forced] * 12, len(prompt))
    only_forced = torch.zeros(12, 11, dtype=torch.int32)
    only_forced[:, forced // 32] = torch.tensor(1, dtype=torch.int32) << forced % 32

    def accepts_after_training(features):
        draft = Draft.untrained(trained.config, trained.vocab, target.head)
        trainer = DraftTrainer(draft, target, steps=3, temperature=1.0)
        for _ in range(30):
            trainer.update([features], 5e-3)
        return trainer.expected_accepts(features, 9)

    masked = replace(free, masks=TokenMasks.from_bitmasks(only_forced))
    assert accepts_after_training(masked) == [3, 3]
    assert not any(accepts_after_training(free))


def test_a_published_draft_does_not_change_with_more_training(qwen3):
    target = Target(qwen3.load())
    trainer = DraftTrainer(qwen3.load_draft(), target, steps=3, temperature=1.0)
    first = trainer.publish()
    trainer.update([features_of(target, LAYERS, qwen3.prompts()[0])], 1e-3)
    second = trainer.publish()
    assert second.version == first.version + 1
    assert first.weights["fc.weight"].equal(qwen3.load_draft().weights["fc.weight"])
    assert not first.weights["fc.weight"].equal(second.weights["fc.weight"])


@pytest.mark.parametrize("recompute", [False, True])
def test_watching_gives_the_layer_inputs_and_changes_no_gradient(tiny, recompute):
    model, tokens, passes = tiny.load().train(), torch.tensor(tiny.prompts()[:1]), []
    if recompute:
        model.gradient_checkpointing_enable()

    def gradients():
        model.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        return [parameter.grad.clone() for parameter in model.parameters()]

    plain = gradients()
    with Target(model).watch(LAYERS, passes.append):
        torch.testing.assert_close(gradients(), plain, rtol=0, atol=0)

    states = model.eval()(tokens, output_hidden_states=True).hidden_states
    (seen,) = passes
    torch.testing.assert_close(seen.aux, torch.cat([states[k][0] for k in LAYERS], -1))
    torch.testing.assert_close(seen.final, states[-1][0])


def test_the_buffer_drops_the_oldest_features(qwen3):
    one = features_of(Target(qwen3.load()), LAYERS, qwen3.prompts()[0])
    items, buffer = [replace(one) for _ in range(5)], FeatureBuffer(int(2.5 * one.nbytes))
    buffer.extend(items)
    assert list(buffer.items) == items[-2:]
