import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from draft import Draft, DraftError, OnlineDraft, OnlineSettings, VocabMap
from draft.capture.hf import HuggingFaceTarget
from draft.training import schedule
from draft.training.schedule import DraftUse
from draft.training.trainer import DraftTrainer, Score
from tests.support.engines import sync
from tests.support.tiny import LOSS_CONFIG, conversations, features_of, make_tokenizer
from tests.support.trainers import on_ranks

UNHURRIED = {"time_share": 1e9, "max_updates": 8, "learning_rate": 3e-3, "good_acceptance": 1}


@pytest.fixture(scope="module")
def target(qwen3):
    return HuggingFaceTarget(qwen3.load())


def traffic_of(target, count=32):
    tokenizer = make_tokenizer()
    rows = conversations(tokenizer, count, random.Random(5))["input_ids"]
    return [features_of(target, (2, 4, 5), row[row != tokenizer.pad_token_id]) for row in rows]


@pytest.fixture(scope="module")
def traffic(target):
    return traffic_of(target)


@pytest.fixture
def weak(qwen3, target):
    trained = qwen3.load_draft()
    return Draft.untrained(trained.config, trained.vocab, target.head)


def online(draft, target, group=None, **settings):
    return OnlineDraft(draft, target, OnlineSettings(**UNHURRIED | settings), group=group)


def play(learner, features):
    learner.observe(features)
    return learner.update()


def test_a_better_candidate_is_published_as_a_new_value(weak, target, traffic):
    learner, before = online(weak, target), {name: t.clone() for name, t in weak.weights.items()}
    first, served = play(learner, traffic[:8]), learner.current
    frozen = served.weights["fc.weight"].clone()
    second = play(learner, traffic[8:16])

    assert (first.published, second.published, learner.current.version) == (True, True, 2)
    assert second.accept_length > first.accept_length
    assert served.weights["fc.weight"].equal(frozen)
    torch.testing.assert_close(weak.weights, before, rtol=0, atol=0)
    assert learner.update().updates == 0  # with nothing new to judge by


def test_a_worse_candidate_is_not_published(qwen3, target, traffic):
    learner = online(good := qwen3.load_draft(), target, learning_rate=0.5)
    done = play(learner, traffic[:8])
    assert (done.updates, done.published, learner.current) == (8, False, good)
    assert done.accept_length > 2
    torch.testing.assert_close(learner._trainer.snapshot(0).weights, good.weights, rtol=0, atol=0)


def test_held_out_sequences_are_not_trained_on(weak, target, traffic, monkeypatch):
    trained, scored = set(), set()
    update, score = DraftTrainer.update, DraftTrainer.score
    monkeypatch.setattr(
        DraftTrainer, "update", lambda t, s, *a: trained.update(s) or update(t, s, *a)
    )
    monkeypatch.setattr(DraftTrainer, "score", lambda t, s, *a: scored.update(s) or score(t, s, *a))
    play(online(weak, target), traffic[:8])
    assert (trained, scored) == (set(traffic[:6]), set(traffic[6:8]))


def test_the_other_samples_of_a_held_out_prompt_are_not_trained_on(
    weak, target, traffic, monkeypatch
):
    trained = set()
    monkeypatch.setattr(DraftTrainer, "update", lambda t, s, *a: trained.update(s) or 1.0)
    groups = [
        [replace(item, tokens=torch.cat([torch.tensor([n]), item.tokens[1:]])) for item in some]
        for n, some in enumerate([traffic[:4], traffic[4:8]])
    ]
    play(online(weak, target), groups[0] + groups[1])
    assert trained == set(groups[0])


def test_a_good_draft_is_left_alone(qwen3, target, traffic):
    done = play(online(qwen3.load_draft(), target, good_acceptance=0.4), traffic[:8])
    assert (done.updates, done.published) == (0, False)
    assert done.loss > 0


@pytest.fixture
def clock(monkeypatch):
    """Time stands still, except that an update takes a second."""
    clock = SimpleNamespace(now=0.0)

    def one_second(*_):
        clock.now += 1
        return 1.0

    monkeypatch.setattr(schedule, "monotonic", lambda: clock.now)
    monkeypatch.setattr(DraftTrainer, "update", one_second)
    return clock


@pytest.fixture
def train_for(weak, target, traffic, clock, monkeypatch):
    """Returns each iteration's seconds of upkeep, where `gain` is the share that an update adds.

    A score takes half a second, and capturing and delivering take one.
    """
    learners, noises = {}, random.Random(0)

    def run(rounds, *, gain=0.0, noise=0.0, step_s=100, peak_rate=None, **use):
        if not learners:
            learners.update(online=OnlineDraft(weak, target, peak_rate=peak_rate), is_due=True)
        learner = learners["online"]

        def score(trainer, sequences, draft=None):
            clock.now += 0.5
            trained = 1 + gain * (clock.now - started - 1) + noises.gauss(0, noise)
            return Score(1.0, 2.0 if draft else 2.0 * trained, {})

        monkeypatch.setattr(DraftTrainer, "score", score)
        use = {"seconds": 60, "verify_steps": 1000, "accepted": 1000, "first_accepted": 550} | use
        spent = []
        for _ in range(rounds):
            started = clock.now = clock.now + step_s
            upkeep_s = float(learners["is_due"])
            learner.observe(traffic[:2] if learners["is_due"] else [])
            done = learner.update()
            assert bool(done.updates) == learners["is_due"]
            spent.append(done.seconds + upkeep_s)
            learners["is_due"] = learner.review(DraftUse(**use, upkeep_s=upkeep_s))
        return spent

    return run


@pytest.mark.parametrize("step_s", [40, 200])
def test_training_that_pays_takes_its_share_of_the_time(train_for, step_s):
    train_for(2, gain=0.01, step_s=step_s)
    rounds_s = sum(train_for(12, gain=0.01, step_s=step_s)) - 12
    assert rounds_s == pytest.approx(0.1 * 12 * step_s, abs=1)


@pytest.mark.parametrize(
    "case",
    [
        {"gain": 0},
        {"gain": 0.0001},
        {"noise": 0.01},
        {"gain": 0.01, "seconds": 0.5},  # tools and prefill take the time, or engines don't draft
        {"gain": 0.002, "accepted": 100},  # engines draft few tokens
        {"gain": 0.01, "iterations_left": 0},
        {"gain": 0, "peak_rate": 1e-3},
    ],
    ids=str,
)
def test_training_that_does_not_pay_takes_under_2_percent(train_for, case):
    spent = train_for(200, **case)
    assert 0.009 < sum(spent) / (200 * 100) < 0.02
    assert spent.count(0) > 150


def test_a_small_gain_pays_where_engines_draft_in_full(train_for):
    assert train_for(30, gain=0.002)[-5:] == [11] * 5


def test_training_resumes_as_soon_as_the_draft_slips(train_for):
    while not train_for(1)[0] > 4:  # until just after a trial
        pass
    assert train_for(1) == [0]
    assert train_for(3, first_accepted=300, gain=0.01) == [0, 11, 11]


def test_an_untrained_draft_is_lent_a_whole_round(train_for):
    assert train_for(4, peak_rate=1e-3) == [3, 11, 6, 0]


def test_without_reviews_the_rollouts_time_sets_the_price(
    weak, target, traffic, clock, monkeypatch
):
    monkeypatch.setattr(DraftTrainer, "score", lambda t, s, d=None: Score(1.0, 2 if d else 2.1, {}))
    spent = {}
    for rollout_s in (0.01, 60):
        learner = OnlineDraft(weak, target)
        for _ in range(6):
            clock.now += 100
            learner.observe(traffic[:2])
            spent[rollout_s] = learner.update(rollout_s=rollout_s).seconds
    assert spent[0.01] <= 2 < spent[60] == 10


def test_a_new_drafts_learning_rate_rises_and_then_falls_across_a_resume(
    weak, target, traffic, tmp_path, monkeypatch
):
    rates = []
    monkeypatch.setattr(DraftTrainer, "update", lambda t, s, rate: rates.append(rate) or 1.0)
    settings = OnlineSettings(**UNHURRIED | {"max_updates": 1000, "learning_rate": 1e-4})
    for _ in range(2):
        learner = OnlineDraft(weak, target, settings, peak_rate=1e-3)
        learner.resume(tmp_path)
        play(learner, traffic[:2])
        learner.current = weak
        learner.save(tmp_path)
    assert rates[0] < 1e-4 == rates[-1]
    assert rates[15:] == sorted(rates[15:], reverse=True)
    assert rates[15] == pytest.approx(1e-3, rel=0.01)


def test_a_frozen_draft_is_not_trained_on_idle_hardware_either(weak, target, traffic):
    learner = online(weak, target, time_share=0)
    learner.observe(traffic[:2])
    assert learner.update(until=lambda: False).updates == 0


def test_training_on_idle_hardware_needs_no_budget(weak, target, traffic, clock):
    learner = OnlineDraft(weak, target)
    for end in (20, 40):
        learner.observe(traffic[:2])
        assert learner.update(until=lambda end=end: clock.now >= end).updates == 20


def test_what_is_not_finite_is_dropped_and_counted(weak, qwen3, traffic):
    target = HuggingFaceTarget(qwen3.load())
    learner, head = online(weak, target), target.head.clone()
    target.head.fill_(torch.nan)
    done = play(learner, [replace(traffic[0], aux=traffic[0].aux * torch.inf), *traffic[1:8]])
    assert (done.dropped, done.updates, done.published) == (9, 0, False)

    target.head.copy_(head)
    assert play(learner, traffic[:8]).published


def test_a_resumed_draft_trains_as_if_it_had_never_stopped(weak, target, traffic, tmp_path):
    straight = online(weak, target, buffer_mb=1)
    play(straight, traffic[:8])
    straight.save(tmp_path)
    resumed, fresh = (online(Draft.load(tmp_path), target, buffer_mb=1) for _ in range(2))
    assert resumed.resume(tmp_path)
    for learner in (straight, resumed, fresh):
        play(learner, traffic[8:])  # which pushes the earlier features out of the buffer

    torch.testing.assert_close(resumed.current.weights, straight.current.weights, rtol=0, atol=0)
    assert not fresh.current.weights["fc.weight"].equal(straight.current.weights["fc.weight"])
    (tmp_path / "training" / "state.safetensors").write_bytes(b"junk")
    with pytest.raises(DraftError, match="Cannot resume"):
        online(weak, target).resume(tmp_path)


def test_a_remap_carries_rows_and_moments_along(weak, target, traffic):
    trainer = DraftTrainer(weak, target, LOSS_CONFIG)
    trainer.update(traffic[:4], 1e-3)
    before = {name: tensor.clone() for name, tensor in trainer.state().items()}
    newcomer = (~weak.vocab.t2d).nonzero()[-1]
    trainer.remap(VocabMap(torch.cat([weak.vocab.token_ids[1:], newcomer]), 333))

    after = trainer.state()
    for kind in ("weights", "exp_avg", "exp_avg_sq"):
        assert after[f"{kind}.lm_head.weight"][:-1].equal(before[f"{kind}.lm_head.weight"][1:])
    assert after["weights.lm_head.weight"][-1:].equal(target.head[newcomer])
    assert not after["exp_avg.lm_head.weight"][-1].any()
    assert after["exp_avg_sq.lm_head.weight"][-1].all()


def test_the_vocabulary_follows_the_policy_into_a_running_engine(
    qwen3, target, traffic, start_engine, tmp_path
):
    trained = qwen3.load_draft()
    counts = torch.cat([features.tokens for features in traffic]).bincount(minlength=333)
    counts[counts.argsort(descending=True)[:16]] = -1  # it lacks the commonest tokens
    draft = Draft.untrained(trained.config, VocabMap.most_frequent(counts, 96), target.head)
    draft.save(tmp_path / "draft")
    engine, reached = start_engine(qwen3, draft=tmp_path / "draft"), {}
    for min_coverage in (0, 0.98):
        learner = online(draft, target, min_coverage=min_coverage, max_updates=20)
        remapped = sum(
            play(learner, traffic[start : start + 16]).remapped_tokens for start in (0, 16)
        )
        sync(engine, draft=learner.current)
        reached[min_coverage] = (remapped, engine.accept_length())

    assert reached[0][0] == 0 < 16 <= reached[0.98][0]
    assert reached[0.98][1] > 1.3 * reached[0][1]


def train_on_a_rank(tiny, draft):
    target, rank = HuggingFaceTarget(tiny.load()), dist.get_rank()
    traffic = traffic_of(target, 8)
    trainer = DraftTrainer(draft, target, LOSS_CONFIG, group=dist.group.WORLD)
    loss = trainer.update([traffic[:1], traffic[1:4]][rank], 1e-3)

    learner = online(draft, target, group=dist.group.WORLD)
    rounds = [play(learner, data) for data in (traffic[rank::2], traffic if rank else [])]
    return (
        loss,
        trainer.state()["exp_avg.fc.weight"],
        [r.published for r in rounds],
        learner.current.weights,
    )


def test_data_parallel_ranks_take_the_step_of_one_process_and_stay_equal(qwen3, weak, target):
    first, second = on_ranks(2, train_on_a_rank, qwen3, weak)

    alone = DraftTrainer(weak, target, LOSS_CONFIG)
    assert first[0] == pytest.approx(alone.update(traffic_of(target, 8)[:4], 1e-3), rel=1e-5)
    torch.testing.assert_close(first[1], alone.state()["exp_avg.fc.weight"])
    assert first[2] == [True, True]
    torch.testing.assert_close(first, second, rtol=0, atol=0)
