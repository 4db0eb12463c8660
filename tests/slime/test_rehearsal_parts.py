"""What a rehearsal does before and after it runs slime."""

import json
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
from specroll.rehearsal.run import prepare
from specroll.slime.launch.plan import DRAFT, make_plan

IMAGE = {"slime": "0.3.1", "Megatron-LM": "0.16", "sglang": "0.5.15.post1", "numpy": "1.26.4"}


def test_nothing_of_the_users_is_written_to_or_contacted(slime_command, tmp_path):
    Path("own.yaml").write_text("save_hf: /mine/hf\nown_key: 7\n")
    flags = """--save /mine --load /mine --ref-load /mine --dump-details /mine --wandb-dir /mine
        --use-wandb --wandb-key mine --update-weight-disk-dir /mine --megatron-config-path /mine
        --rollout-external-engine-addrs mine:1 --sglang-router-ip mine --rm-url http://mine/score
        --custom-config-path own.yaml --prompt-data p.jsonl --eval-prompt-data a a.jsonl"""
    plan = make_plan(*slime_command(flags, out="/mine/out"))
    prepare(plan, tmp_path / "rehearsal")
    config = yaml.safe_load(Path(plan.command.get("custom_config_path")).read_text())
    assert "mine" not in f"{plan.command.words()} {config}"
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


@pytest.mark.parametrize(
    ("found", "obstacle", "caveat"),
    [
        ({}, None, None),
        ({"slime": None}, "finds no slime", None),
        ({"Megatron-LM": None}, "Put a checkout of Megatron-LM on PYTHONPATH", None),
        ({"sglang": "0.5.23"}, "slime 0.3.1 cannot run with sglang 0.5.23", None),
        ({"numpy": "2.3.5"}, "cannot run with numpy 2.3.5", None),
        ({"slime": "0.4.0", "sglang": "0.5.23"}, None, "With slime 0.4.0 and sglang 0.5.23"),
        ({"Megatron-LM": "0.16 without slime's patches"}, None, "without slime's patches"),
    ],
)
def test_other_versions_are_named(found, obstacle, caveat):
    versions = IMAGE | found
    if obstacle:
        assert obstacle in installed.obstacle(versions)
    else:
        assert installed.obstacle(versions) is None
        assert caveat in installed.caveat(versions) if caveat else not installed.caveat(versions)


def test_without_slime_a_rehearsal_says_what_it_needs(slime_command, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    config, words = slime_command()
    result = CliRunner().invoke(app, ["slime-run", str(config), "--rehearse", "--", *words])
    assert (result.exit_code, "finds no slime" in result.stderr) == (2, True)


def test_its_processes_bind_to_loopback_and_refuse_other_hosts():
    """The refusals are shown by audit events alone, so no packet leaves even if they fail."""
    code = """if True:
        import socket, sys
        from specroll.rehearsal.cpu import install
        install()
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
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.split() == ["127.0.0.1", "allowed", "refused", "refused"], done.stderr


def test_a_failed_launch_is_reported_with_its_last_error(tmp_path):
    (log := tmp_path / "run.log").write_bytes(
        b"ValueError: early\n\xff\n\x1b[36m(RolloutManager pid=1)\x1b[0m KeyError: 'label'\nbye\n"
    )
    assert str(verdict.failure_of("The run", 1, log)).endswith("Its last error: KeyError: 'label'")
    crash = "(Engine pid=1) Scheduler hit an exception:\n(Engine pid=1) NotImplementedError\n"
    log.write_text(f"OSError: survived\n{crash}Exception: Server process terminated.\n")
    assert str(verdict.failure_of("The run", 1, log)).endswith("error: NotImplementedError")
