"""A seed gives the same episodes, whatever the draft."""

import asyncio
import json
import time
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from sglang_bridge import versions
from sglang_bridge.client import EngineClient
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.errors import EngineError
from specroll import load_config
from specroll.cli import app
from tests.speed.test_trees import TREE
from tests.support import patches
from tests.support.engines import sync
from tests.support.episodes import PROMPTS, flat, play
from tests.support.families import mtp_checkpoint
from tests.support.runs import read_lines, write_config
from tests.support.sampling import sampling_p_value
from tests.support.trainers import started
from tests.survival.test_resume import train_on

LIMITS = [
    {},
    {"top_p": 0.9},
    {"top_k": 3},
    {"top_p": 0.8, "top_k": 5},
    {"temperature": 0},
    {"temperature": 0.7},
]


@pytest.fixture
def plain(qwen3, shared_engine):
    return shared_engine(qwen3, draft=None, reproducible=True)


@pytest.fixture
def chain(qwen3, shared_engine):
    return shared_engine(qwen3, reproducible=True)


def seeded(engine, *, together=True):
    """Replies to requests that differ in their seeds and their limits."""

    async def replies():
        common = {"temperature": 1.5, "max_new_tokens": 32, "ignore_eos": True}
        calls = [
            engine.client.generate(prompt, sampling_seed=seed, **common | LIMITS[seed % 6])
            for seed, prompt in enumerate(engine.tiny.prompts(12))
        ]
        return await asyncio.gather(*calls) if together else [await call for call in calls]

    return asyncio.run(replies())


def tokens_of(replies):
    return [reply.tokens for reply in replies]


def accept_length(replies):
    return AcceptCounts.total(reply.counts for reply in replies).accept_length


def assert_same_replies(engine, plain, **options):
    replies, wanted = seeded(engine, **options), seeded(plain)
    assert tokens_of(replies) == tokens_of(wanted)
    for reply, own in zip(replies, wanted, strict=True):
        assert reply.log_probs == pytest.approx(own.log_probs, abs=1e-3)
    return replies


@pytest.mark.contract
def test_a_chain_a_tree_and_a_broken_draft_emit_what_no_draft_does(
    qwen3, shared_engine, plain, chain
):
    assert accept_length(assert_same_replies(shared_engine(qwen3, **TREE), plain)) > 1.5
    sound = accept_length(assert_same_replies(chain, plain, together=False))
    draft = qwen3.load_draft()
    head = torch.randn_like(draft.weights["lm_head.weight"])
    sync(chain, draft=replace(draft, weights={**draft.weights, "lm_head.weight": head}))
    assert accept_length(assert_same_replies(chain, plain)) < 1.2 < 1.5 < sound


@pytest.mark.contract
@pytest.mark.parametrize(
    "options",
    [
        {"tensor_parallel": 2},
        {"adaptive_steps": True},
        {"extra_flags": ("--chunked-prefill-size", "16"), "setup": patches.retract_often},
        {"setup": patches.verify_as_on_a_gpu},
        {"setup": patches.verify_as_on_a_gpu, **TREE},
    ],
    ids=["tp2", "adaptive", "chunked and retracted", "as on a GPU", "a tree as on a GPU"],
)
def test_so_do_engines_of_other_kinds(qwen3, start_engine, plain, options):
    assert_same_replies(start_engine(qwen3, reproducible=True, **options), plain)


def test_deterministic_inference_turns_it_on(qwen3, start_engine, plain):
    flags, setup = ("--enable-deterministic-inference",), patches.allow_deterministic_inference
    assert_same_replies(start_engine(qwen3, extra_flags=flags, setup=setup), plain)


def test_an_engine_that_cannot_be_reproducible_does_not_start(qwen3, start_engine):
    flags = ("--speculative-use-rejection-sampling",)
    with pytest.raises(EngineError, match="cannot be reproducible"):
        start_engine(qwen3, reproducible=True, extra_flags=flags)


@pytest.mark.contract
def test_mtp_layers_emit_what_no_draft_does(start_engine, tmp_path):
    tiny = mtp_checkpoint(tmp_path / "model", "glm4_moe")
    engine = start_engine(tiny, mtp=True, reproducible=True)
    assert accept_length(assert_same_replies(engine, start_engine(tiny, reproducible=True))) >= 1


@pytest.mark.sglang("takes_proposals")
@pytest.mark.parametrize("shape", [{}, TREE], ids=["chain", "tree"])
def test_a_draft_accepts_more_under_the_targets_noise(qwen3, start_engine, shape):
    options = {"reproducible": True, "lookup": False, **shape}
    coupled = start_engine(qwen3, **options)
    greedy = start_engine(qwen3, setup=patches.lose_a_hook_of_the_proposal, **options)
    assert [engine.handshake().draft.rule for engine in (coupled, greedy)] == ["coupled", "greedy"]
    replies = assert_same_replies(coupled, greedy)
    assert accept_length(replies) > 1.03 * accept_length(seeded(greedy))


def test_requests_without_a_seed_differ_and_sample_the_policy(qwen3, chain):
    sampling = {"temperature": 2.0, "max_new_tokens": 24, "ignore_eos": True}
    replies = chain.generate(qwen3.prompts(1) * 4, **sampling)
    assert len({tuple(reply.tokens) for reply in replies}) == 4
    assert sampling_p_value(chain, 1.0, is_seeded=True) > 0.001


@pytest.mark.parametrize("limits", [{}, {"top_p": 0.9, "top_k": 20}])
def test_episodes_with_grammars_repeat_and_each_has_its_own_seed(plain, chain, limits):
    if limits and not versions.installed().returns_sampling_masks:
        pytest.skip("this SGLang lacks returns_sampling_masks")
    first, again, other = (
        flat(play(engine, seed=seed, temperature=1.3, **limits))
        for engine, seed in ((plain, 3), (chain, 3), (chain, 4))
    )
    assert tokens_of(first) == tokens_of(again) != tokens_of(other)
    assert [list(map(set, e.supports)) for e in first] == [
        list(map(set, e.supports)) for e in again
    ]
    assert len({json.loads(episode.to_json())["seed"] for episode in first + other}) == 24


def test_an_episode_goes_on_with_its_noise_after_aborts_and_on_another_engine(
    plain, chain, monkeypatch
):
    wanted, sample, urls = tokens_of(flat(play(plain, seed=0))), EngineClient.sample, []

    async def interrupted(client, prompt, *, max_new_tokens, **sampling):
        urls.append(client.url)
        if len(urls) == 20:
            raise EngineError("It has gone.")
        reply = await sample(client, prompt, max_new_tokens=min(9, max_new_tokens), **sampling)
        return replace(reply, aborted=True)

    monkeypatch.setattr(EngineClient, "sample", interrupted)
    episodes = flat(play(chain, seed=0, others=[plain.url]))
    assert tokens_of(episodes) == wanted
    assert any(len({span.engine for span in episode.spans}) == 2 for episode in episodes)


def test_no_two_rollouts_of_a_session_share_seeds_and_an_evaluation_moves_none(
    chain, join, tmp_path
):
    def seeds(session):
        return [episode.seed for episode in session.rollout(PROMPTS[:1]).trajectories]

    with join(chain, "engine.reproducible=true") as session:
        first, second = seeds(session), seeds(session)
    with join(chain, "engine.reproducible=true", resume=True) as session:
        session.load(pytest.fail)
        session.evaluate(PROMPTS[:1])
        assert seeds(session) == first
    assert len({*first, *second}) == 8


def test_a_reproducible_session_refuses_an_engine_that_is_not(qwen3, shared_engine, join):
    with pytest.raises(EngineError, match="serve --reproducible"):
        join(shared_engine(qwen3), "engine.reproducible=true")


@pytest.mark.soak
def test_a_run_repeats_without_its_draft_and_after_a_kill(qwen3, plain, chain, tmp_path):
    def config(*more):
        settings = ["steps=5", "seed=7", "engine.reproducible=true", "rollout.temperature=1.3"]
        return load_config(write_config(tmp_path, qwen3), [*settings, *more])

    whole, killed, marker = tmp_path / "whole", tmp_path / "killed", tmp_path / "started"
    with started(train_on, plain.url, config("draft.kind=none"), whole, marker) as driver:
        driver.join()
    drafted = config(f"draft.path={qwen3.draft}")
    with started(train_on, chain.url, drafted, killed, marker) as driver:  # ends with SIGKILL
        while not (killed / "trajectories" / "000002.jsonl").exists():
            assert driver.is_alive()
            time.sleep(0.01)
    with started(train_on, chain.url, drafted, killed, marker) as driver:
        driver.join()

    def episodes(run):
        files = sorted(run.glob("trajectories/*.jsonl"))
        return [(e["seed"], e["tokens"], e["reward"]) for file in files for e in read_lines(file)]

    assert episodes(whole) == episodes(killed)
    assert len({seed for seed, _, _ in episodes(whole)}) == 40
    assert any(row["train/grad_norm"] > 0 for row in read_lines(whole / "metrics.jsonl"))


def doctor(engine):
    result = CliRunner().invoke(app, ["doctor", engine.url, "--json"])
    return json.loads(result.stdout)["engines"][0]


def test_doctor_samples_each_token_again_without_the_draft(chain):
    report = doctor(chain)
    assert (report["reproducible"], report["findings"]) == (True, [])
    assert report["same_without_draft"] == report["seeded_tokens"] == 96


def test_doctor_finds_verification_that_samples_otherwise(qwen3, start_engine):
    report = doctor(start_engine(qwen3, reproducible=True, setup=patches.sample_greedily))
    assert [finding["name"] for finding in report["findings"]] == ["draft-changes-samples"]
