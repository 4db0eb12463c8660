import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cosine_similarity, cross_entropy, pad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from draft import Draft, Features, TokenMasks, VocabMap
from draft.accept import REJECTION
from draft.capture.hf import HuggingFaceTarget
from draft.drafting import Drafting, LossConfig
from draft.eagle3 import model, unroll
from draft.eagle3.loss import CROSS_ENTROPY_WEIGHT, NETWORK_WEIGHT, Eagle3Objective
from draft.eagle3.model import Branches
from draft.features import FeatureBuffer
from draft.training.trainer import _ANCHORS_PER_SEQUENCE, DraftTrainer
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.probe import Probe
from specroll_core.lookup import find
from specroll_core.proposal import GATE_TENSOR, Vocabulary, propose
from tests.support.engines import sync
from tests.support.predictions import predicted_histogram
from tests.support.tiny import LOSS_CONFIG, distill, features_of, make_tokenizer, with_new_map
from weight_sync import Verdict

LAYERS = (2, 4, 5)
MIXED = LossConfig(Drafting(rule=REJECTION, lookup=True), 1.0)
SCALED = {"factor": 8.0, "original_max_position_embeddings": 128}
YARN = {"rope_type": "yarn", **SCALED}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}


VARIANTS = {
    "plain": {},
    "EAGLE3.1": {"fc_norm": True, "norm_output": True, "bias": True, "rope_scaling": YARN},
    "narrow": {
        "hidden_size": 32,
        "norm_before_fc": True,
        "aux_layers": (0, 3, 6, 7),
        "rope_scaling": LLAMA3,
    },
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_trainer_predicts_every_verify_step_of_the_engine(
    qwen3, engine, start_engine, tmp_path, variant
):
    torch.manual_seed(0)
    draft, target = qwen3.load_draft(), HuggingFaceTarget(qwen3.load())
    if options := VARIANTS[variant]:
        draft = distill(target.model, make_tokenizer(), updates=60, **options)
    probe = Probe(qwen3.prompts(8), 40)
    # With the tokens that the last verify step sees beyond the end.
    replies = [r.tokens for r in asyncio.run(replace(probe, new_tokens=43).run(engine.client))]
    # A noisy draft makes narrow choices, which any difference in the forward pass would flip.
    # How much noise that takes depends on the CPU that trained the fixtures.
    for _ in range(20):
        weights = {name: t + 0.02 * torch.randn_like(t) for name, t in draft.weights.items()}
        draft = replace(draft, weights=weights)
        predicted = predicted_histogram(qwen3, draft, Drafting(), probe.prompts, replies, 40)
        if all(predicted):
            break
    draft.save(tmp_path / "draft")
    serving = start_engine(qwen3, draft=tmp_path / "draft")

    measured = AcceptCounts.total(
        r.counts for r in asyncio.run(probe.run(serving.client))
    ).histogram
    assert predicted == measured
    assert sum(steps > 0 for steps in measured) >= 3
    assert sync(serving, draft=with_new_map(draft))[0].verdict is Verdict.VERIFIED


def test_the_draft_learns_what_the_grammar_forces(qwen3):
    target, trained = HuggingFaceTarget(qwen3.load()), qwen3.load_draft()
    forced, prompt = int(trained.vocab.token_ids[40]), qwen3.prompts()[0]
    free = features_of(target, LAYERS, prompt + [forced] * 12, len(prompt))
    only_forced = torch.zeros(12, 11, dtype=torch.int32)
    only_forced[:, forced // 32] = torch.tensor(1, dtype=torch.int32) << forced % 32

    def accepts_after_training(features):
        draft = Draft.untrained(trained.config, trained.vocab, target.head)
        trainer = DraftTrainer(draft, target, LOSS_CONFIG)
        for _ in range(30):
            trainer.update([features], 5e-3)
        replay = trainer.snapshot(1).replay(target, LOSS_CONFIG)
        return replay.accept_histogram(features, features.anchors[:8])

    masked = replace(free, masks=TokenMasks(only_forced, torch.arange(len(only_forced))))
    assert accepts_after_training(masked) == [0, 0, 0, 2]
    assert accepts_after_training(free) == [8, 0, 0, 0]


def gradients_on(draft, target, features, loss_config=LOSS_CONFIG):
    model = draft.network(target.head.device, copy=True)
    loss, weight = Eagle3Objective(model, draft.vocab, target, loss_config).backward(
        features, features.anchors
    )
    return loss / weight, {name: gradient / weight for name, gradient in gradients_of(model)}


def gradients_of(model):
    return [(name, p.grad) for name, p in model.named_parameters() if p.grad is not None]


@pytest.mark.parametrize("drafting", [Drafting(1), Drafting(1, rule=REJECTION, lookup=True)])
def test_the_teacher_is_the_policy_at_its_temperature(qwen3, drafting):
    """One step, where autograd can check the loss on the whole vocabulary."""
    target, draft = HuggingFaceTarget(qwen3.load()), qwen3.load_draft()
    outside = int((~draft.vocab.t2d).nonzero()[0])
    tokens = torch.tensor([*qwen3.prompts()[0], outside] * 2)
    features = features_of(target, LAYERS, tokens)
    loss, gradients = gradients_on(draft, target, features, LossConfig(drafting, 0.6))

    model, size = draft.network(torch.device("cpu"), copy=True), draft.config.vocab_size
    anchors, read = torch.arange(len(tokens) - 2), target.embedding[tokens[1:-1]]
    _, states = model(Branches.at(model.context(features.aux[:-2], read, anchors), anchors), read)
    is_possible = draft.vocab.t2d.index_fill(0, tokens, True)
    logits = target.model(tokens[None]).logits[0, 1:-1].detach()
    policy = (logits / 0.6).masked_fill(~is_possible, -torch.inf).softmax(-1)
    if drafting.lookup:
        contexts = pad(tokens.int(), (len(tokens), 0), value=-1).unfold(0, len(tokens), 1)
        vocabulary = Vocabulary(draft.vocab.token_ids, draft.vocab.rows_of(torch.arange(size)))
        mix = (vocabulary, find(contexts[2:-1]), model.lookup_gate, torch.zeros_like(policy))
        own = model.lm_head(states) / 0.6
        proposal, alone = propose(own, *mix), cross_entropy(own, policy[:, draft.vocab.token_ids])
        entropies = -(policy * proposal.where(proposal > 0, 1).log()).sum(1)
        distances = (policy - proposal).relu().sum(1)
        expected = (distances + CROSS_ENTROPY_WEIGHT * entropies).mean() + NETWORK_WEIGHT * alone
    else:
        expected = cross_entropy(model.lm_head(states), policy[:, draft.vocab.token_ids])
    expected.backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients, dict(gradients_of(model)))
    assert (GATE_TENSOR in gradients) == drafting.lookup


def random_features(length, vocab):
    generator = torch.Generator().manual_seed(0)
    tokens = vocab.token_ids[torch.randint(len(vocab), (length,), generator=generator)]
    aux, final = torch.randn(length, 256, generator=generator).split([192, 64], 1)
    return Features(
        tokens, aux, torch.arange(8, length), final[8:], TokenMasks.unconstrained(length - 8)
    )


def test_chunks_and_blocks_change_no_gradient(qwen3, monkeypatch):
    target, draft = HuggingFaceTarget(qwen3.load()), qwen3.load_draft()
    features = random_features(200, draft.vocab)
    whole = gradients_on(draft, target, features, MIXED)
    monkeypatch.setattr(unroll, "_BRANCHES_PER_CHUNK", {"cpu": 23})
    monkeypatch.setattr(unroll, "_CONTEXT_BLOCK", 37)
    torch.testing.assert_close(gradients_on(draft, target, features, MIXED), whole)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bfloat16_gives_nearly_the_float32_gradient(qwen3, device):
    draft = qwen3.load_draft()
    features = random_features(64, draft.vocab)
    loss, exact = gradients_on(draft, HuggingFaceTarget(qwen3.load()), features)
    # It is the default on a GPU.
    loss_config = LOSS_CONFIG if device == "cuda" else replace(LOSS_CONFIG, dtype=torch.bfloat16)
    rough_loss, rough = gradients_on(
        draft, HuggingFaceTarget(qwen3.load().to(device)), features, loss_config
    )
    assert 0 < abs(rough_loss.cpu() / loss - 1) < 0.02
    for name, gradient in exact.items():
        assert cosine_similarity(gradient.flatten(), rough[name].cpu().flatten(), 0) > 0.98


def test_attention_never_goes_to_cudnn(qwen3, monkeypatch):
    attend, allowed = model.scaled_dot_product_attention, []

    def noting(*args, **kwargs):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*args, **kwargs)

    monkeypatch.setattr(model, "scaled_dot_product_attention", noting)
    draft = qwen3.load_draft()
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
        gradients_on(draft, HuggingFaceTarget(qwen3.load()), random_features(64, draft.vocab))
        assert torch.backends.cuda.cudnn_sdp_enabled()  # the caller's choice is left alone
    assert set(allowed) == {False}


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not op.is_view:
                self.elements = max(self.elements, tensor.numel())
        return result


def test_a_16k_response_trains_without_a_square_or_a_full_vocabulary(qwen3, monkeypatch):
    monkeypatch.setitem(_ANCHORS_PER_SEQUENCE, "cpu", 1024)
    length, vocab_size, small = 16_384, 151_936, qwen3.load_draft()
    matrix = torch.randn(vocab_size, 64, generator=torch.Generator().manual_seed(0))
    config = small.config.model_copy(update={"vocab_size": vocab_size})
    draft = Draft(config, small.weights, VocabMap(small.vocab.token_ids, vocab_size))
    trainer = DraftTrainer(draft, SimpleNamespace(embedding=matrix, head=matrix), MIXED)
    features = random_features(length, draft.vocab)
    with LargestTensor() as largest:
        first = trainer.update([features], 1e-3)
    assert length < largest.elements < length**2 / 25
    assert trainer.update([features], 1e-3) < first


@pytest.mark.parametrize("recompute", [False, True])
def test_watching_gives_the_layer_inputs_and_changes_no_gradient(tiny, recompute):
    model, tokens, passes = tiny.load().train(), torch.tensor(tiny.prompts()[:1]), []
    if recompute:
        model.gradient_checkpointing_enable()

    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.1

    def gradients():
        torch.manual_seed(0)
        model.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        return [torch.get_rng_state(), *(p.grad.clone() for p in model.parameters())]

    plain = gradients()
    with HuggingFaceTarget(model).capture(LAYERS, passes.append):
        torch.testing.assert_close(gradients(), plain, rtol=0, atol=0)

    torch.manual_seed(0)
    states = model(tokens, output_hidden_states=True, use_cache=False).hidden_states
    (seen,) = passes
    torch.testing.assert_close(seen.aux, torch.cat([states[k][0] for k in LAYERS], -1))
    torch.testing.assert_close(seen.final, states[-1][0])


def test_the_buffer_drops_the_oldest_features(qwen3):
    one = features_of(HuggingFaceTarget(qwen3.load()), LAYERS, qwen3.prompts()[0])
    items, buffer = [replace(one) for _ in range(9)], FeatureBuffer(int(4.5 * one.nbytes))
    assert all(map(buffer.add, items))
    assert list(buffer.items) == items[-4:]

    tight = FeatureBuffer(3 * one.nbytes)
    tight.add(one)
    (cut,) = tight.items
    assert cut.nbytes < one.nbytes
    assert cut.aux.equal(one.aux[cut.positions])
