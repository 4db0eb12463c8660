"""The installed command, with its own Ray instance and freshly imported engines."""

import asyncio
import ipaddress
import os
import signal
import subprocess
import time

import psutil
import pytest
import yaml
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from sglang_bridge.client import EngineClient
from specroll.cli import app, serve
from tests.support import published
from tests.support.runs import (
    BREAK_EVEN,
    SPECROLL,
    metric_keys,
    read_lines,
    wandb_history,
    write_config,
)


def start(*arguments, stderr=subprocess.PIPE):
    return subprocess.Popen(
        [SPECROLL, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
        # The tests' own wandb service would outlive a killed driver, and keep its run open.
        env={name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"},
        start_new_session=True,
        # A test run in the background would pass on its ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def messages(stderr):
    """Without the progress lines, which only a slow run has."""
    return [line for line in stderr.splitlines() if not line.startswith("... ")]


def listening_addresses(processes):
    sockets = [s for process in processes for s in process.net_connections("tcp")]
    addresses = (s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN)
    return {ipaddress.ip_address(address.removeprefix("::ffff:")) for address in addresses}


@pytest.mark.essential
def test_train_runs_the_whole_loop(llama, tmp_path, leftovers, start_engine, monkeypatch):
    monkeypatch.delenv("SPECROLL_ADMIN_KEY")
    out = tmp_path / "run"
    driver = start("train", write_config(tmp_path, llama), "--out", out, "--set", "engine.count=2")
    stdout, stderr = driver.communicate()

    assert driver.returncode == 0, stderr
    assert not leftovers.remaining()
    assert [line[:8] for line in stdout.splitlines()] == ["step 1/2", "step 2/2"]
    notes = ["wandb is", "Starting Ray", "The model's chat template", "No draft", "Done."]
    assert [line[: len(n)] for line, n in zip(messages(stderr), notes, strict=True)] == notes
    rows = read_lines(out / "metrics.jsonl")
    assert wandb_history(out) == rows
    for row in rows:
        assert set(row) - BREAK_EVEN == metric_keys(2) | {"train/grad_norm"}
        assert (row["sync/verified_engines"], row["tools/valid_call_rate"]) == (2, 1.0)
        assert row["spec/accept_length_min"] > 1.5
        assert row["train/logprob_gap"] < 1e-4
    assert {"engine-0.log", "engine-1.log", "raylet.out"} <= {p.name for p in out.rglob("*")}

    assert "No draft was given" in (out / "logs" / "progress.log").read_text()
    report = (out / "report.html").read_text()
    assert all(words in report for words in ("Accept length", "Net time saved", "run finished"))

    policy = out / "checkpoints" / "000002" / "policy"
    before = llama.load().state_dict()
    after = AutoModelForCausalLM.from_pretrained(policy).state_dict()
    assert not any(after[name].equal(tensor) for name, tensor in before.items())
    results = {"model": policy, "draft": out / "draft"}
    assert start_engine(llama, plugin=False, **results).accept_length() > 1.5


@pytest.mark.own_engine
@pytest.mark.parametrize("ending", ["ctrl-c", "kill", "kill -9"])
def test_an_ended_driver_leaves_nothing_behind(qwen3, tmp_path, leftovers, ending):
    settings = ["--set", "steps=1000", "--set", f"draft.path={qwen3.draft}"]
    driver = start("train", write_config(tmp_path, qwen3), "--out", tmp_path / "run", *settings)
    assert driver.stdout.readline().startswith("step 1/"), driver.communicate()
    assert "raylet" in {process.name() for process in leftovers.processes()}
    assert len(leftovers.engine_processes()) >= 3  # server, scheduler and detokenizer
    assert leftovers.files()
    assert {address.is_loopback for address in listening_addresses(leftovers.processes())} == {True}

    if ending == "kill -9":
        driver.kill()
    else:
        if ending == "ctrl-c":
            os.killpg(driver.pid, signal.SIGINT)  # as a terminal does
        else:
            driver.terminate()
        stderr = driver.communicate()[1]
        assert (driver.returncode, messages(stderr)[3:]) == (130, ["specroll: interrupted."])
        assert list((tmp_path / "run").glob("checkpoints/0*/policy/model.safetensors"))
    assert not leftovers.remaining()
    before = read_lines(tmp_path / "run" / "metrics.jsonl")
    assert before

    if ending == "kill -9":
        steps = len(before) + 1
        driver = start("train", "--resume", "--out", tmp_path / "run", "--set", f"steps={steps}")
        stdout, stderr = driver.communicate()
        assert (driver.returncode, "step 1/" in stdout) == (0, False), stderr
        rows = read_lines(tmp_path / "run" / "metrics.jsonl")
        assert ([row["rollout/step"] for row in rows], rows[0]) == (list(range(steps)), before[0])
        assert wandb_history(tmp_path / "run") == rows


@pytest.mark.own_engine
def test_ctrl_c_while_an_engine_starts_leaves_nothing_behind(qwen3, tmp_path, leftovers):
    driver = start("train", write_config(tmp_path, qwen3), "--out", tmp_path / "run")
    while not (tmp_path / "run" / "logs" / "engine-0.log").exists():
        assert driver.poll() is None, driver.communicate()
        time.sleep(0.05)
    os.killpg(driver.pid, signal.SIGINT)
    assert driver.wait() == 130
    assert not leftovers.remaining()


@pytest.mark.own_engine
def test_serve_repairs_its_draft_and_runs_until_sigterm(qwen3, leftovers, tmp_path, monkeypatch):
    config, tensors = published.parts(qwen3)
    ids = tensors["t2d"].nonzero()[:, 0]  # which SGLang would read as offsets
    draft = published.write(tmp_path / "draft", config, tensors | {"d2t": ids})
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    flags = ["--", "--weight-version", "mine", "--tp", "2"]
    server = start(
        *("serve", "--model", qwen3.model, "--draft", draft, "--port", 0, *flags), stderr=None
    )
    greedy = {"max_new_tokens": 16, "temperature": 0}
    word, url = server.stdout.readline().split()
    reply = asyncio.run(EngineClient(url).generate(qwen3.prompts()[0], **greedy))
    assert (word, reply.weight_version) == ("ready", "mine")
    assert reply.counts.accept_length > 2
    (copy,) = tmp_path.glob("specroll-draft-*")

    server.terminate()
    assert server.wait() == 0
    assert not leftovers.remaining()
    assert not copy.exists()


@pytest.mark.parametrize(
    ("flags", "is_refused"),
    [
        ([], True),
        (["--speculative-algorithm", "eagle3"], True),
        (["--speculative-algorithm", "STANDALONE"], False),
        (["--speculative-algo=EAGLE"], False),
    ],
)
def test_serve_checks_a_draft_unless_it_is_of_another_algorithm(
    qwen3, monkeypatch, flags, is_refused
):
    def interrupted_start(spec, *_):
        served.append(spec.draft)
        raise KeyboardInterrupt

    served, model = [], str(qwen3.model)
    monkeypatch.setattr(serve, "EngineProcess", interrupted_start)
    result = CliRunner().invoke(
        app, ["serve", "--model", model, "--draft", model, "--port", "0", "--", *flags]
    )
    assert (result.exit_code, served) == ((2, []) if is_refused else (0, [qwen3.model]))
    assert ("Cannot use the draft" in result.stderr) == is_refused


@pytest.mark.sglang("takes_proposals")
@pytest.mark.parametrize(
    ("words", "samples", "looks_up"),
    [
        ("", True, True),
        ("--set draft.lookup=false", True, False),
        ("--set engine.rejection_sampling=false", False, True),
        ("-- --speculative-eagle-topk=2", False, True),
        ("-- --enable-deterministic", False, True),
        ("-- --speculative-algorithm STANDALONE", False, True),
    ],
)
def test_serve_drafts_as_a_session_does(qwen3, monkeypatch, words, samples, looks_up):
    def interrupted_start(spec, *_):
        served.update(spec.speculation)
        raise KeyboardInterrupt

    served, given = {}, ["--model", str(qwen3.model), "--draft", str(qwen3.draft), "--port", "0"]
    monkeypatch.setattr(serve, "EngineProcess", interrupted_start)
    assert CliRunner().invoke(app, ["serve", *given, *words.split()]).exit_code == 0
    assert ("speculative_use_rejection_sampling" in served) == samples
    assert ("speculative_ngram_max_trie_depth" not in served) == looks_up


def test_serve_refuses_a_setting_that_it_would_ignore(qwen3):
    given = ["--model", str(qwen3.model), "--port", "0", "--set", "engine.count=2"]
    result = CliRunner().invoke(app, ["serve", *given])
    assert (result.exit_code, "no setting engine.count" in result.stderr) == (2, True)


def test_serve_refuses_a_flag_that_would_hide_the_engine():
    result = CliRunner().invoke(app, ["serve", "--model", "m", "--port", "0", "--", "--port=9"])
    assert (result.exit_code, "--port is specroll's to set" in result.stderr) == (2, True)


def test_lossy_flags_are_refused_at_the_start():
    flag = "--speculative-accept-threshold-acc=0.5"
    for command in (
        ["serve", "--model", "m", "--port", "0", "--", flag],
        ["train", "--dry-run", "--set", f"engine.flags=[{flag}]"],
    ):
        result = CliRunner().invoke(app, command)
        assert (result.exit_code, "changes what is sampled" in result.stderr) == (2, True)


@pytest.mark.own_engine
@pytest.mark.gpu
def test_the_quickstart_runs_on_a_gpu(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    driver = start("train", "--out", tmp_path, "--set", "steps=2", "--set", "engine.device=cuda")
    stderr = driver.communicate()[1]
    assert driver.returncode == 0, stderr
    last = read_lines(tmp_path / "metrics.jsonl")[-1]
    assert (last["sync/verified_engines"], last["health/alarms"]) == (1, 0)
    assert last["spec/accept_length"] > 2


def test_a_dry_run_prints_the_config_and_writes_nothing(tmp_path):
    arguments = ["train", "--dry-run", "--set", "steps=9", "--out", str(tmp_path / "run")]
    result = CliRunner().invoke(app, arguments)
    assert (result.exit_code, yaml.safe_load(result.stdout)["steps"]) == (0, 9)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["absent.yaml"], "Cannot read the config"),
        (["--set", "data.prompts=absent.jsonl"], "Cannot read the prompts"),
        (["--set", "task.reward=absent.py:score"], "Cannot load absent.py:score"),
        (["--set", "model=/no/such/folder"], "neither a folder nor a hub model"),
        (["--out", __file__], "never overwritten"),
    ],
)
def test_bad_input_exits_with_2_and_a_message(arguments, reason, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, ["train", *arguments])
    assert result.exit_code == 2
    assert reason in result.stderr
    assert not list(tmp_path.iterdir())
