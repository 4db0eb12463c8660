"""Rejection sampling: what is sampled, what is accepted, and what the trainer predicts."""

from dataclasses import replace

import pytest
import torch
from scipy.stats import chisquare
from torch.nn.functional import pad

from draft.capture.hf import HuggingFaceTarget
from draft.training.trainer import DraftTrainer
from sglang_bridge.counts import AcceptCounts
from specroll.monitor.trends import RuleWatch
from tests.support import language, patches
from tests.support.episodes import PROMPTS, log_prob_gaps
from tests.support.sampling import sampling_p_value
from tests.support.tiny import features_of

needs_support = pytest.mark.sglang("takes_proposals")


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    return language.build(tmp_path_factory.mktemp("language"))


@pytest.mark.contract
@needs_support
@pytest.mark.parametrize(
    ("setup", "flatter", "temperature", "top_k"),
    [
        (None, 3, 1.0, -1),
        (None, 1, 0.7, 20),
        (patches.resample_from_the_target, 3, 1.0, -1),
        (patches.misreport_the_proposal, 1, 1.0, -1),
    ],
)
def test_it_samples_the_policy_unless_the_residual_or_the_proposal_is_wrong(
    speaker, start_engine, tmp_path, setup, flatter, temperature, top_k
):
    draft = speaker.load_draft()  # made too flat, so that any bias towards it shows
    weights = {**draft.weights, "lm_head.weight": draft.weights["lm_head.weight"] / flatter}
    replace(draft, weights=weights).save(flat := tmp_path / "flat")
    engine = start_engine(speaker, draft=flat, rejection_sampling=True, setup=setup)
    p_value = sampling_p_value(engine, temperature, top_k, requests=40)
    assert p_value < 1e-9 if setup else p_value > 0.001


@pytest.mark.contract
@needs_support
def test_a_strong_draft_gains_from_it_as_the_trainer_predicts(speaker, start_engine):
    target, draft, prompts = HuggingFaceTarget(speaker.load()), speaker.load_draft(), [[5]] * 32
    measured, features = {}, []
    for rule in ("greedy", "rejection"):
        engine = start_engine(speaker, rejection_sampling=rule == "rejection", lookup=False)
        replies = engine.generate(prompts, temperature=1.0, max_new_tokens=48, ignore_eos=True)
        measured[rule] = AcceptCounts.total(reply.counts for reply in replies).accept_length
        layers = target.layers_for(draft.config)
        features += [features_of(target, layers, [5, *reply.tokens]) for reply in replies]
    score = DraftTrainer(draft, target, language.SAMPLED).score(features)
    assert measured["rejection"] > 2 * measured["greedy"]
    predicted = {rule: score.by_rule[rule] for rule in measured}
    assert measured == pytest.approx(predicted, rel=0.1)


@pytest.mark.contract
@needs_support
def test_a_session_uses_it_under_a_grammar_with_adaptive_steps(qwen3, start_engine, join):
    policy = qwen3.load()
    engine = start_engine(qwen3, rejection_sampling=True, adaptive_steps=True)
    with join(engine, policy=policy) as session:
        batch = session.rollout(PROMPTS)
        with session.capture(batch):
            policy(**batch.split(12)[0].inputs)
        row = session.sync()
    assert max(log_prob_gaps(policy, episode)[0].max() for episode in batch.trajectories) < 1e-3
    assert (row["tools/valid_call_rate"], row["sync/verified_engines"]) == (1, 1)
    assert row["draft/accept_length_rejection"] > 2


@pytest.mark.parametrize(
    ("rule", "greedy", "rejection", "words"),
    [
        ("greedy", 1.5, 2.0, "on would raise the accept length from 1.50 to about 2.00"),
        ("rejection", 2.0, 1.5, "off would raise the accept length from 1.50 to about 2.00"),
        ("rejection", 1.5, 2.0, None),
        ("greedy", 1.5, 1.6, None),
    ],
)
def test_a_run_says_when_the_other_rule_is_better(rule, greedy, rejection, words):
    watch, metrics = (
        RuleWatch(),
        {"draft/accept_length_greedy": greedy, "draft/accept_length_rejection": rejection},
    )
    said = [watch.observe(metrics, rule) for _ in range(5)]
    advice = said.pop(2)
    assert said == [None] * 4
    assert words in advice if words else advice is None


def test_block_verification_samples_the_target_and_accepts_as_the_replay_says():
    from sglang_bridge.cpu.sampling import _Nodes, _verify_block

    torch.manual_seed(0)
    count, steps = 6000, 3
    target, draft = torch.randn(2, 3, 3).softmax(-1)  # after each token
    seen, accepted = torch.zeros(3, 3, 3), 0
    for _ in range(count):
        chain = [0]
        for _ in range(steps):
            chain.append(int(draft[chain[-1]].multinomial(1)))
        nodes = _Nodes(target[chain].log(), 1.0, [3, 1, 0])
        tokens = _verify_block(nodes, draft[chain[:-1]], chain[1:])
        accepted += len(tokens) - 1
        while len(tokens) < steps:
            tokens.append(int(target[tokens[-1]].multinomial(1)))
        seen[tuple(tokens[:steps])] += 1
    wanted = torch.einsum("a,ab,bc->abc", target[0], target, target).flatten().double()
    assert chisquare(seen.flatten().double(), wanted / wanted.sum() * count).pvalue > 0.001
    texts = torch.cartesian_prod(*[torch.arange(3)] * steps)
    ratios = (draft / target)[pad(texts[:, :-1], (1, 0)), texts]
    as_blocks = float(wanted.float() @ ratios.cumprod(1).clamp(max=1).cummin(1).values.sum(1))
    one_by_one = float(wanted.float() @ ratios.clamp(max=1).cumprod(1).sum(1))
    assert accepted / count == pytest.approx(as_blocks, abs=0.05)
    assert as_blocks > one_by_one + 0.1
