import shutil
import socket

import pytest
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from specroll.cli import app
from tests.support.tiny import log_probs, perturb
from weight_sync.sources import target_tensors


def push(*arguments):
    return CliRunner().invoke(app, ["push", *map(str, arguments)])


def test_a_sharded_checkpoint_reaches_the_engines_that_answer(tiny, start_engine, tmp_path):
    engine, policy = start_engine(tiny), perturb(tiny.load())
    policy.save_pretrained(tmp_path / "policy", max_shard_size="300KB")
    checkpoints = ["--model", tmp_path / "policy", "--draft", tiny.draft]
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        dead = f"http://127.0.0.1:{unserved.getsockname()[1]}"
        result = push(dead, engine.url, *checkpoints)

    verdicts = [line.split()[:2] for line in result.stdout.splitlines()]
    assert (result.exit_code, verdicts) == (1, [[dead, "failed:"], [engine.url, "verified"]])
    prompt, reply = tiny.prompts()[0], engine.greedy()[0]
    assert reply.log_probs == pytest.approx(log_probs(policy, prompt, reply.tokens), abs=1e-4)
    assert push(engine.url, *checkpoints).exit_code == 0


def test_a_tied_checkpoint_may_store_its_embedding_twice(llama, tmp_path):
    tensors = load_file(llama.model / "model.safetensors")
    head = {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}
    save_file(tensors | head, tmp_path / "model.safetensors")
    shutil.copy(llama.model / "config.json", tmp_path)
    assert target_tensors(tmp_path).keys() == target_tensors(llama.load()).keys()


def test_bad_input_exits_with_2_and_leaves_the_engine_alone(engine, tmp_path):
    before = engine.holdings()
    shutil.copy(engine.tiny.model / "config.json", tmp_path)
    for arguments, reason in [
        ([engine.url], "nothing to push"),
        (["localhost:30000", "--model", tmp_path], "not a URL"),
        ([engine.url, "--model", tmp_path], "Cannot read the checkpoint"),
        ([engine.url, "--draft", engine.tiny.model], "Cannot read the draft"),
    ]:
        result = push(*arguments)
        assert (result.exit_code, reason in result.stderr) == (2, True), result.stderr
    assert engine.holdings() == before
