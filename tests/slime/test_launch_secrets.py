"""No key in a slime command or its config reaches the terminal, or a file that others can read."""

import base64
import json
import shlex
import stat
from pathlib import Path

import pytest
from typer.testing import CliRunner

from specroll.cli import app
from specroll.slime.launch.command import SlimeCommand
from specroll.slime.launch.planner import make_plan
from specroll.slime.launch.run import show
from specroll.slime.run_folder import new_run_folder
from tests.slime.test_slime_run import dry_run

KEY = "made0up1key"
VARIABLES = {"PYTHONPATH": "/root/Megatron-LM", "WANDB_API_KEY": KEY, "SERPER": KEY, "DEBUG": "1"}
RUNTIME = json.dumps({"env_vars": VARIABLES | {"lower_case": KEY}, "working_dir": "/root/slime"})


@pytest.mark.parametrize(
    ("before", "flags"),
    [
        (["ray", "job", "submit", f"--runtime-env-json={RUNTIME}", "--"], []),
        (["ray", "job", "submit", "--runtime-env-json", RUNTIME[:-1], "--"], []),
        (["ray", "job", "submit", "--headers", f'{{"Authorization": "{KEY}"}}', "--"], []),
        (["ray", "job", "submit", f"--address=http://me:{KEY}@127.0.0.1:1", "--"], []),
        (["env", f"SEARCH_SERVICE={KEY}"], []),
        ([], ["--train-env-vars", json.dumps(VARIABLES)]),
        ([], ["--judge-options", json.dumps({"models": [{"token": KEY}]})]),
        ([], [f"--wandb-key={KEY}", "--sglang-admin-api-key", KEY, "--sandbox-key", KEY]),
        ([], ["--rm-url", f"http://127.0.0.1:1/score?code={KEY}"]),
        ([], ["--prompt-data", f"http://127.0.0.1:1/p.jsonl?X-Signature={KEY}"]),
        ([], ["--eval-config", f"base64:{KEY}"]),
        (["env", f"serper={KEY}"], []),
        ([], ["--train-env-vars", json.dumps({"serper": KEY})]),
        ([], ["--judge-api-keys", KEY, KEY, "--api-key-2", KEY, "--hf-tokens", KEY]),
        ([], ["--judges", json.dumps([{"key": KEY, "judgeKey": KEY, "headers": {"X-Id": KEY}}])]),
        ([], ["--judge", f"retries=1,key={KEY}", "--rm-header", f"X-Id: {KEY}"]),
        ([], ["--custom-rm-path", f"me:{KEY}@judge"]),
    ],
)
def test_a_dry_run_prints_none(slime_command, before, flags):
    config, words = slime_command(shlex.join(flags))
    result = dry_run(config, before + words)
    assert (result.exit_code, KEY in result.output, "HIDDEN" in result.stdout) == (0, False, True)


@pytest.mark.parametrize(
    "flag", ["--hf-checkpoint", "--sglang-speculative-draft-model-path", "--sglang-config"]
)
def test_an_error_does_not_repeat_the_key_in_an_address(slime_command, flag):
    result = dry_run(*slime_command(f"{flag} http://127.0.0.1:1/a?token={KEY}"))
    assert (result.exit_code, KEY in result.output) == (2, False)


def test_what_is_no_secret_is_still_shown():
    plain = "--input-key prompt --eval-reward-key score --rollout-stop-token-ids 7 --lr=1e-6"
    plain += """ --apply-chat-template-kwargs '{"thinking":false}' --dump '{rollout_id}.pt'"""
    plain += """ --sglang-speculative-num-draft-tokens 4 --multimodal-keys '{"image":"images"}'"""
    plain += " --moe-layer-freq '[0,1]' --prompt-data 'p.jsonl@[0:9]' --rm-url http://judge:80/a"
    words = ["ray", "job", "submit", f"--runtime-env-json={RUNTIME}", "--", "train.py"]
    shown = str(SlimeCommand.parse(words + shlex.split(plain)))
    assert shown.endswith(plain)
    assert all(part in shown for part in ("/root/Megatron-LM", "/root/slime", '"DEBUG": "1"'))


@pytest.mark.parametrize(
    "text", [f"judge: {KEY}: x", f"judge: *{KEY}", f"judge: !{KEY}", f"a: {KEY}\na: {KEY}"]
)
@pytest.mark.parametrize("is_inline", [False, True])
def test_an_error_in_a_config_names_its_line_and_does_not_quote_it(slime_command, text, is_inline):
    Path("own.yaml").write_text(text)
    payload = base64.b64encode(text.encode()).decode()
    source = f"base64:{payload}" if is_inline else "own.yaml"
    result = dry_run(*slime_command(f"--custom-config-path {source}"))
    assert (result.exit_code, "line " in result.stderr) == (2, True)
    assert (KEY in result.output, payload in result.output) == (False, False)


def test_a_variable_in_place_of_the_program_is_not_repeated(slime_command):
    config, words = slime_command()
    result = CliRunner().invoke(app, ["slime-run", str(config), "--", f"HF_TOKEN={KEY}", *words])
    assert (result.exit_code, KEY in result.output) == (2, False)


def test_only_its_owner_can_read_the_copy_of_a_custom_config(slime_command):
    Path("own.yaml").write_text(f"judge: {KEY}")
    for _ in range(2):
        assert dry_run(*slime_command("--save run --custom-config-path own.yaml")).exit_code == 0
        (copy,) = Path("cache").rglob("config.yaml")
        assert (KEY in copy.read_text(), stat.S_IMODE(copy.stat().st_mode)) == (True, 0o600)
        copy.chmod(0o644)  # as an older specroll left it


def test_a_key_in_a_file_is_not_merged_into_an_inline_config(slime_command):
    config, words = slime_command("--custom-config-path base64:")
    assert make_plan(config, words).has_inline_config
    config.write_text(f"{config.read_text()}judge: {KEY}")
    assert not make_plan(config, words).has_inline_config


def test_nor_does_one_in_an_mcp_servers_command_get_out(slime_command, capfd):
    tools = [f"mcp+stdio:env SERPER={KEY} server --port 1"]
    plan = make_plan(*slime_command("--custom-config-path base64:", tools=tools))
    show(plan)
    new_run_folder(plan.command.namespace(), plan.settings).close()
    assert "Tools: env SERPER=HIDDEN server --port 1," in (shown := capfd.readouterr().out)
    assert (KEY in shown, plan.has_inline_config) == (False, False)
    files = Path("cache").rglob("config.yaml")
    found = {KEY in file.read_text(): stat.S_IMODE(file.stat().st_mode) for file in files}
    assert (found.keys(), found[True]) == ({True, False}, 0o600)
