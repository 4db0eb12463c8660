"""What a rehearsal does before and after it runs slime."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from draft import Draft
from specroll.cli import app
from specroll.rehearsal import installed, verdict
from specroll.rehearsal.cpu.engine import REAL_DTYPE_VARIABLE
from specroll.rehearsal.process import _write_site
from specroll.rehearsal.run import prepare
from specroll.slime.launch.plan import DRAFT
from specroll.slime.launch.planner import make_plan
from specroll.slime.settings import KEY, flag

IMAGE = {"slime": "0.3.1", "Megatron-LM": "0.16", "sglang": "0.5.15.post1", "numpy": "1.26.4"}
NEXT_IMAGE = {"slime": "0.4.0", "Megatron-LM": "0.20", "sglang": "0.5.21", "numpy": "2.3.5"}
MILES_IMAGE = {"miles": "0.1.0", "Megatron-LM": "0.16", "sglang": "0.5.16", "numpy": "2.3.5"}


def test_nothing_of_the_users_is_written_to_or_contacted(slime_command, tmp_path):
    Path("own.yaml").write_text("save_hf: /mine/hf\nown_key: 7\n")
    flags = """--save /mine --load /mine --ref-load /mine --dump-details /mine --wandb-dir /mine
        --use-wandb --wandb-key mine --update-weight-disk-dir /mine --megatron-config-path /mine
        --rollout-external-engine-addrs mine:1 --sglang-router-ip mine --rm-url http://mine/score
        --rollout-data-dir /mine --eval-hf-dir /mine --dumper-dir /mine --mlflow-tracking-uri mine
        --offload-train-disk-dir /mine --session-server-ip mine --save-trigger-sentinel /mine
        --custom-config-path own.yaml --prompt-data p.jsonl --eval-prompt-data a a.jsonl"""
    plan = make_plan(*slime_command(flags, out="/mine/out"))
    changes = prepare(plan, tmp_path / "rehearsal").changes.lines
    config = yaml.safe_load(Path(plan.command.get("custom_config_path")).read_text())
    assert "mine" not in f"{plan.command.words()} {config} {changes}"
    assert (config["own_key"], plan.command.get("prompt_data")) == (7, "p.jsonl@[:64]")
    assert plan.command.get("eval_prompt_data") == ["a", "a.jsonl@[:2]"]


@pytest.mark.parametrize(
    ("family", "tied", "built"),
    [("llama", True, "llama"), ("qwen3_moe", False, "qwen3_moe"), ("deepseek_v3", False, "qwen3")],
)
def test_the_tiny_model_samples_few_tokens_which_its_draft_knows(
    slime_command,
    qwen3,
    tmp_path,
    family,
    tied,
    built,
):
    AutoTokenizer.from_pretrained(qwen3.model).save_pretrained(real := tmp_path / "real")
    config = json.loads((qwen3.model / "config.json").read_text())
    config |= {"model_type": family, "tie_word_embeddings": tied, "num_hidden_layers": 40}
    (real / "config.json").write_text(json.dumps(config | {"vocab_size": 20000}))
    plan = make_plan(*slime_command(f"--hf-checkpoint {real} --q-lora-rank 1536"))

    folder = prepare(plan, tmp_path / "rehearsal").model

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert (model.config.model_type, model.config.tie_word_embeddings) == (built, tied)
    assert ("q_lora_rank" in plan.command.names()) == (family == built)
    shares = model(torch.tensor(qwen3.prompts(1))).logits[0].softmax(-1)
    draft = Draft.load(plan.command.get(DRAFT), folder)
    assert 0.5 < shares.max(-1).values.min() <= shares.max() < 0.9
    assert shares[:, draft.vocab.token_ids].sum(-1).min() > 0.9


def test_every_flag_that_differs_is_listed(slime_command, tmp_path):
    flags = """--num-layers 36 --context-parallel-size 4 --max-tokens-per-gpu 9216 --lr 1e-6
        --lr-warmup-iters 9 --micro-batch-size 4 --fp8-format e4m3 --eval-interval 20 --seed 7"""
    plan = make_plan(*slime_command(flags))
    before = vars(plan.command.namespace())
    listed = " ".join(prepare(plan, tmp_path / "rehearsal").changes.lines)
    after = vars(plan.command.namespace())
    names = (before.keys() | after.keys()) - {KEY, "custom_config_path"}
    changed = {flag(name) for name in names if before.get(name) != after.get(name)}
    assert set(re.findall(r"(?<= )--[\w-]+", listed)) == changed
    assert {"--lr-warmup-iters", "--max-tokens-per-gpu", "--num-layers"} <= changed
    assert "specroll.monitor.probe_tokens 16" in listed


@pytest.mark.parametrize("ranks", [1, 2])
def test_what_generate_functions_take_as_their_context_is_kept(slime_command, tmp_path, ranks):
    flags = """--use-dynamic-batch-size --max-tokens-per-gpu 9216 --context-parallel-size 4
        --rollout-max-context-len 900 --sglang-context-length 1000"""
    plan = make_plan(*slime_command(flags, rehearsal={"trainer_ranks": ranks}))
    prepare(plan, tmp_path / "rehearsal")
    args = plan.command.namespace()
    assert args.max_tokens_per_gpu * args.context_parallel_size == 4 * 9216
    assert (args.rollout_max_context_len, args.sglang_context_length) == (900, 1000)


def in_a_rehearsal(code, **variables):
    """Runs code in a process with a rehearsal's patches."""
    install = "from specroll.rehearsal.cpu.startup import install; install('sitecustomize.py')"
    words = [sys.executable, "-c", f"{install}\nif True:{code}"]
    return subprocess.run(words, capture_output=True, text=True, env=os.environ | variables)


def test_float32_does_not_hide_a_draft_of_another_dtype(slime_command, qwen3, tmp_path):
    shutil.copytree(qwen3.model, real := tmp_path / "real")
    config = json.loads((real / "config.json").read_text()) | {"dtype": "bfloat16"}
    (real / "config.json").write_text(json.dumps(config))
    plan = make_plan(*slime_command(f"--hf-checkpoint {real} --sglang-dtype bfloat16"))
    shrinker = prepare(plan, tmp_path / "rehearsal")
    code = f"""
        import os
        from sglang.srt.configs.model_config import ModelConfig
        for real_dtype in ("{shrinker.real_dtype}", "auto"):
            os.environ["{REAL_DTYPE_VARIABLE}"] = real_dtype
            for folder in ("{shrinker.model}", "{shrinker.draft}"):
                print("loaded as", ModelConfig(folder, dtype="float32").dtype)
    """
    done = in_a_rehearsal(code, SGLANG_USE_CPU_ENGINE="1")
    assert done.stdout.count("loaded as torch.float32") == 3, done.stderr
    assert "target would run in torch.bfloat16 and the draft in torch.float16" in done.stderr


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    _write_site(ours := tmp_path / "site")
    path = os.pathsep.join(map(str, [ours, tmp_path, Path(__file__).parents[2]]))
    words = [sys.executable, "-c", "import sys; print(sys.modules['apex'])"]
    output = subprocess.check_output(words, text=True, env=os.environ | {"PYTHONPATH": path})
    assert output.split() == ["theirs", "None"]


@pytest.mark.parametrize(
    ("versions", "obstacle", "caveat"),
    [
        (IMAGE, None, None),
        (NEXT_IMAGE, None, None),
        (MILES_IMAGE, None, None),
        (IMAGE | {"slime": None}, "finds no slime", None),
        (MILES_IMAGE | {"miles": None}, "finds no miles", None),
        (IMAGE | {"Megatron-LM": None}, "Put a checkout of Megatron-LM on PYTHONPATH", None),
        (IMAGE | {"sglang": "0.5.23"}, "slime 0.3.1 cannot run with sglang 0.5.23", None),
        (IMAGE | {"numpy": "2.3.5"}, "cannot run with numpy 2.3.5", None),
        (IMAGE | {"slime": "0.5.0"}, None, "With slime 0.5.0, a failure"),
        (NEXT_IMAGE | {"sglang": "0.5.23"}, None, "With sglang 0.5.23, a failure"),
        (IMAGE | {"Megatron-LM": f"0.16{installed.UNPATCHED}"}, None, "0.16 without the image's"),
        (IMAGE | {"sglang": f"0.5.15.post1{installed.UNPATCHED}"}, None, "without the image's"),
    ],
)
def test_other_versions_are_named(versions, obstacle, caveat):
    if obstacle:
        assert obstacle in installed.obstacle(versions)
    else:
        assert installed.obstacle(versions) is None
        assert caveat in installed.caveat(versions) if caveat else not installed.caveat(versions)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "finds no slime"),
        ("--update-weight-transfer-mode broadcast", "finds no miles"),
        ("--lora-rank 8", "not with FSDP or LoRA"),
    ],
)
def test_a_rehearsal_that_cannot_start_says_why(slime_command, monkeypatch, flags, message):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    config, words = slime_command(flags)
    result = CliRunner().invoke(app, ["slime-run", str(config), "--rehearse", "--", *words])
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


def test_its_processes_bind_to_loopback_and_refuse_other_hosts():
    """The refusals are shown by audit events alone, so no packet leaves even if they fail."""
    code = """
        import socket, sys
        with socket.socket() as unbound:
            unbound.bind(("", 0))
            print(unbound.getsockname()[0])
        for event, *arguments in [
            ("socket.connect", None, ("127.0.0.1", 80)),
            ("socket.connect", None, ("192.0.2.1", 80)),
            ("socket.getaddrinfo", "example.invalid", 80, 0, 0, 0),
        ]:
            try:
                print(sys.audit(event, *arguments) or "allowed")
            except OSError:
                print("refused")
    """
    done = in_a_rehearsal(code)
    assert done.stdout.split() == ["127.0.0.1", "allowed", "refused", "refused"], done.stderr


def test_a_failed_launch_is_reported_with_its_last_error(tmp_path):
    (log := tmp_path / "run.log").write_bytes(
        b"(Engine pid=1) ValueError: early\n\xff\n"
        b"\x1b[36m(RolloutManager pid=1)\x1b[0m KeyError: 'label'\nbye\n"
    )
    assert str(verdict.failure_of("The run", 1, log)).endswith("Its last error: KeyError: 'label'")
    crash = "(Engine pid=1) Scheduler hit an exception:\n(Engine pid=1) NotImplementedError\n"
    log.write_text(f"OSError: survived\n{crash}Exception: Server process terminated.\n")
    assert str(verdict.failure_of("The run", 1, log)).endswith("error: NotImplementedError")


def test_an_error_is_reported_with_where_it_was_raised(tmp_path):
    (script := tmp_path / "own.py").write_text(
        "import json\ndef reward(label):\n    return json.loads(label)\nreward(None)\n"
    )
    error = subprocess.run([sys.executable, script], capture_output=True, text=True).stderr
    forwarded = "".join(f"(RolloutManager pid=1) {line}\n" for line in error.splitlines())
    (log := tmp_path / "run.log").write_text(forwarded)
    _, cause, raised, called = str(verdict.failure_of("The run", 1, log)).split("\n    ")
    assert cause.startswith("Its last error: TypeError: the JSON object must be")
    assert re.match(r"Raised at .*json/__init__.py:\d+, in loads", raised)
    assert called == f"Called from {script}:3, in reward: return json.loads(label)"

    teardown = "Exception ignored in atexit callback\nTraceback:\n  File\nOSError: lost\n"
    log.write_text(f"{error}{teardown}(RolloutManager pid=1) ConnectionError: lost\n")
    assert str(verdict.failure_of("The run", 1, log)).endswith(called)

    log.write_text("usage: train.py [-h]\ntrain.py: error: unrecognized arguments: --typo\n")
    assert str(verdict.failure_of("The run", 2, log)).endswith("unrecognized arguments: --typo")
