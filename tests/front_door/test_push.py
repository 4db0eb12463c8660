import shutil
import socket

from typer.testing import CliRunner

from specroll.cli import app
from tests.support.tiny import perturb


def push(*arguments):
    return CliRunner().invoke(app, ["push", *map(str, arguments)])


def test_a_sharded_checkpoint_reaches_the_engines_that_answer(tiny, shared_engine, tmp_path):
    engine, policy = shared_engine(tiny), perturb(tiny.load())
    policy.save_pretrained(tmp_path / "policy", max_shard_size="300KB")
    checkpoints = ["--model", tmp_path / "policy", "--draft", tiny.draft]
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        dead = f"http://127.0.0.1:{unserved.getsockname()[1]}"
        result = push(dead, engine.url, *checkpoints)

    verdicts = [line.split()[:2] for line in result.stdout.splitlines()]
    assert (result.exit_code, verdicts) == (1, [[dead, "failed:"], [engine.url, "verified"]])
    engine.assert_serves(policy)
    assert push(engine.url, *checkpoints).exit_code == 0


def test_bad_input_exits_with_2_and_leaves_the_engine_alone(engine, tmp_path):
    before = engine.weight_digests()
    shutil.copy(engine.tiny.model / "config.json", tmp_path)
    for arguments, reason in [
        ([engine.url], "nothing to push"),
        (["localhost:30000", "--model", tmp_path], "not a URL"),
        ([engine.url, "--model", tmp_path], "Cannot read the checkpoint"),
        ([engine.url, "--draft", engine.tiny.model], "not those of an EAGLE3 draft"),
    ]:
        result = push(*arguments)
        assert (result.exit_code, reason in result.stderr) == (2, True), result.stderr
    assert engine.weight_digests() == before
