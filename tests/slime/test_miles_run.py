"""`specroll slime-run` before a command of miles."""

import base64
import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from specroll.slime.launch.command import SlimeCommand
from specroll.slime.launch.miles import is_miles
from specroll.slime.launch.planner import make_plan
from specroll.slime.settings import HOOKS, INIT, ROLLOUT, TRAIN_STEP
from tests.slime.test_slime_run import TOOLS, dry_run
from tests.support.runs import SPECROLL


@pytest.fixture
def miles_command(slime_command):
    script = Path("train.py")
    script.write_text(f"if False:\n    import miles.utils\n{script.read_text()}")
    return slime_command


def inline(text):
    return f"base64:{base64.b64encode(text.encode()).decode()}"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("python3 /root/miles/train.py", True),
        ("python3 -m miles.train", True),
        ("python3 elsewhere.py --fully-async", True),
        ("python3 /home/miles/slime/train.py", False),
        ("python3 miles/train.py", False),
    ],
)
def test_miles_is_known_by_its_scripts_imports_or_else_by_its_words(
    tmp_path, monkeypatch, words, expected
):
    monkeypatch.chdir(tmp_path)
    Path("miles").mkdir()
    Path("miles/train.py").write_text("from slime.utils.arguments import parse_args\n")
    assert is_miles(SlimeCommand.parse(words.split())) == expected


def test_an_inline_config_stays_inline_and_names_the_hooks_that_fully_async_would_refuse(
    miles_command,
):
    config, words = miles_command(f"--fully-async --custom-config-path {inline('turns: 3')}")
    done = subprocess.run(
        [SPECROLL, "slime-run", config, "--", *words], input=b"", capture_output=True
    )
    command = SlimeCommand.parse(["train.py", *json.loads(done.stdout)])
    assert (command.get("fully_async"), command.get(ROLLOUT)) == (True, None)
    assert command.get(TRAIN_STEP) == HOOKS[TRAIN_STEP]
    merged = yaml.safe_load(base64.b64decode(command.get("custom_config_path")[len("base64:") :]))
    assert merged["turns"] == 3
    assert merged[ROLLOUT] == merged["eval_function_path"] == HOOKS[ROLLOUT]


def test_a_rollout_class_stays_in_its_flag_so_that_it_can_add_flags(miles_command):
    plan = make_plan(*miles_command("--rollout-function-path my.Rollout"))
    assert plan.command.values(ROLLOUT) == [plan.settings.chain.rollout_function] == ["my.Rollout"]
    assert plan.command.get(ROLLOUT) == HOOKS[ROLLOUT]


@pytest.mark.parametrize("flags", ["--eval-num-gpus 1", "--eval-function-path my.E --save-hf hf"])
def test_an_evaluation_of_snapshots_is_left_to_miles(miles_command, flags):
    plan = make_plan(*miles_command(flags))
    assert plan.command.get("eval_function_path") in (None, "my.E")
    assert any("left to miles" in note for note in plan.notes)


@pytest.mark.parametrize(
    "flags",
    ["--train-backend fsdp", "--skip-actor-forward-only", "--lora-rank 8", "--ft-components train"],
)
def test_a_trainer_that_takes_no_hooks_is_promised_no_training_or_proof(miles_command, flags):
    assert not {INIT, TRAIN_STEP} & set(make_plan(*miles_command(flags)).command.names())
    name, shown = flags.split()[0], dry_run(*miles_command(flags)).stdout
    assert re.search(f"Draft: only monitored and restored, because .*{name}", shown)
    assert re.search(f"Target: not verified, because .*{name}", shown)
    refused = dry_run(*miles_command(flags, **TOOLS))
    assert (refused.exit_code, name in refused.stderr) == (2, True)


@pytest.mark.parametrize(
    ("flags", "settings", "reason"),
    [
        ("--custom-config-path base64:?", {}, "Cannot read the base64: config"),
        ("--fully-async", {"chain": {"rollout_function": "my.f"}}, "--fully-async chooses"),
        ("--recompute-logprobs-via-prefill", TOOLS, "cannot work with --recompute-logprobs"),
        ("--eval-num-gpus 2", TOOLS, "cannot work with --eval-num-gpus"),
    ],
)
def test_what_cannot_work_on_miles_is_named(miles_command, flags, settings, reason):
    result = dry_run(*miles_command(flags, **settings))
    assert (result.exit_code, reason in result.stderr) == (2, True), result.output


def test_with_the_bridge_a_proof_is_promised_only_on_a_condition(miles_command):
    shown = dry_run(*miles_command("--megatron-to-hf-mode bridge --use-miles-router")).stdout
    assert re.search("Framework: miles.*Target: verified .* only if", shown, re.DOTALL)
