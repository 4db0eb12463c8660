"""A session, `specroll train` and `specroll draft train` with a policy under FSDP2."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from draft import Draft
from specroll import Session, grpo, load_config
from specroll.draft_tools.train import train_draft
from specroll.trainer.batch import Batch
from specroll.trainer.packing import HuggingFacePacker
from tests.support import task
from tests.support.engines import sync
from tests.support.episodes import PROMPTS, flat, play
from tests.support.runs import SPECROLL, read_lines, write_config
from tests.support.tiny import Tiny, parameters
from tests.support.trainers import on_ranks


def step_and_save(config, groups, start, folder):
    grpo.MAX_LOGITS = 0 if dist.is_initialized() else grpo.MAX_LOGITS
    learner = grpo.Learner(config, PROMPTS)
    if start:
        learner.read(start)
    place = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    learner.backward(Batch(groups, HuggingFacePacker(learner.policy, False), 1.0, *place))
    metrics = learner.step()
    learner.write(folder)
    return metrics["train/grad_norm"]


def test_sharded_steps_and_checkpoints_are_those_of_one_process(tiny, shared_engine, tmp_path):
    config = load_config(write_config(tmp_path, tiny), ["train.micro_batch=3"])
    groups = play(shared_engine(tiny))
    for number, episode in enumerate(flat(groups)):
        episode.reward = number % 3
    one, two, one_more, two_more = (tmp_path / name for name in "abcd")

    norm = step_and_save(config, groups, None, one)
    assert on_ranks(2, step_and_save, config, groups, None, two) == [pytest.approx(norm, 1e-3)] * 2
    # Each goes on from the other's checkpoint.
    step_and_save(config, groups, two, one_more)
    on_ranks(2, step_and_save, config, groups, one, two_more)

    alone, sharded = (Tiny(folder / "policy", None).load() for folder in (one_more, two_more))
    assert sharded.config.architectures == alone.config.architectures
    torch.testing.assert_close(parameters(sharded), parameters(alone), atol=5e-5, rtol=0)
    assert not alone.lm_head.weight.allclose(tiny.load().lm_head.weight, atol=1.5e-4)
    states = [torch.load(f / "trainer.pt")["optimizer"]["state"] for f in (one_more, two_more)]
    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-2)


def iterate_twice(config, url, out):
    learner = grpo.Learner(config, PROMPTS)
    task_parts = {"tools": [task.add], "reward": task.reward}
    with Session(config, policy=learner.policy, engines=[url], out=out, **task_parts) as session:
        return [grpo.iterate(session, learner) for _ in range(2)]


# The least gap shows that bfloat16 is in use. Rounding in float32 has no such floor.
@pytest.mark.parametrize(("dtype", "gaps"), [("float32", (0, 1e-4)), ("bfloat16", (5e-5, 0.05))])
def test_a_session_distils_trains_and_verifies_under_fsdp2(engine, tmp_path, dtype, gaps):
    settings = [f"train.fsdp_dtype={dtype}", "train.gradient_checkpointing=true"]
    config = load_config(write_config(tmp_path, engine.tiny), settings)
    rows, others = on_ranks(2, iterate_twice, config, engine.url, tmp_path / "run")
    assert rows == others
    for row in rows:
        assert (row["sync/verified_engines"], row["draft/updates"]) == (1, 2)
        assert gaps[0] < row["train/logprob_gap"] < gaps[1]
        assert row["spec/expected_accept_length"] > 1.5
    assert not read_lines(tmp_path / "run" / "events.jsonl")


def test_ranks_distil_one_draft_from_their_shares(engine, tmp_path):
    episodes = flat(play(engine, 2 * PROMPTS))[:19]  # which two ranks cannot share evenly
    (saved := tmp_path / "saved.jsonl").write_text("".join(f"{e.to_json()}\n" for e in episodes))
    config = load_config(write_config(tmp_path, engine.tiny), ["train.micro_batch=4"])
    on_ranks(2, train_draft, config, tmp_path / "draft", None, saved, None)

    sync(engine, draft=Draft.load(tmp_path / "draft"))
    assert engine.accept_length() > 1.5


@pytest.mark.own_engine
def test_both_commands_run_under_torchrun(qwen3, tmp_path):
    def torchrun(*arguments):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command = [*launcher, *loopback, "--no-python", SPECROLL, *arguments]
        subprocess.run([*command, "--set", "train.fsdp_dtype=bfloat16"], check=True, timeout=280)

    config, draft, run = write_config(tmp_path, qwen3), tmp_path / "draft", tmp_path / "run"
    inputs = ["--model", qwen3.model, "--prompts", tmp_path / "prompts.jsonl"]
    sizes = ["draft.vocab_size=96", "draft.distill_episodes=16", "draft.distill_updates=100"]
    sizes += ["draft.distill_learning_rate=5e-3", "rollout.max_response_tokens=32"]
    torchrun("draft", "train", *inputs, "--out", draft, *(f"--set={size}" for size in sizes))
    torchrun("train", config, "--out", run, "--set", f"draft.path={draft}")

    rows = read_lines(run / "metrics.jsonl")
    assert [row["sync/verified_engines"] for row in rows] == [1, 1]
    assert all(row["spec/accept_length"] > 1.5 for row in rows)
    assert all(1e-4 < row["train/logprob_gap"] < 0.05 for row in rows)  # the rounding of bf16
