"""`specroll slime-run`, with a script that prints what slime would be given."""

import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from draft import Draft
from specroll import ConfigError
from specroll.cli import app
from specroll.slime.deployment import policy_router
from specroll.slime.framework import PLAIN_ROLLOUT, rollout_function
from specroll.slime.launch import checks
from specroll.slime.launch.command import SlimeCommand
from specroll.slime.launch.plan import ALGORITHM, DRAFT
from specroll.slime.launch.planner import make_plan
from specroll.slime.settings import FULLY_ASYNC_ROLLOUT, GENERATE, HOOKS, ROLLOUT
from tests.support import task
from tests.support.runs import SPECROLL

TOOLS = {"tools": [f"{task.__file__}:add"]}
MTP = "--sglang-speculative-algorithm EAGLE"
STRAW = "--rollout-data-transport straw"
DISK = "--update-weight-transport disk"
MTP_CHAIN = "--sglang-speculative-num-steps 3 --sglang-speculative-eagle-topk 1"
TWO_BATCHES = "--sglang-enable-two-batch-overlap"
DP_ATTENTION = "--sglang-dp-size 2 --sglang-enable-dp-attention"
DETERMINISTIC = "--sglang-enable-deterministic-inference"
FULLY_ASYNC = "slime.rollout.fully_async_rollout.generate_rollout_fully_async"


def dry_run(config, words):
    return CliRunner().invoke(app, ["slime-run", str(config), "--dry-run", "--", *words])


@pytest.mark.sglang("takes_proposals")
@pytest.mark.parametrize(
    ("flags", "settings", "samples", "looks_up"),
    [
        ("", {}, True, True),
        ("", {"engine": {"rejection_sampling": False}}, False, True),
        (DETERMINISTIC, {}, False, True),
        ("--sglang-speculative-eagle-topk 2", {}, False, True),
        (f"{MTP} --sglang-speculative-eagle-topk 1", {"draft": {}}, True, True),
        (f"{MTP} --sglang-speculative-eagle-topk 1", {"draft": {"lookup": False}}, True, False),
    ],
)
def test_chains_get_rejection_sampling_and_lookup_where_sglang_would_start(
    slime_command, flags, settings, samples, looks_up
):
    command = make_plan(*slime_command(flags, **settings)).command
    assert bool(command.get("sglang_speculative_use_rejection_sampling")) == samples
    assert (command.get("sglang_speculative_ngram_max_trie_depth") is None) == looks_up


def test_the_command_gets_awkward_paths_whole_and_sets_the_exit_status(
    slime_command, qwen3, tmp_path
):
    (home := tmp_path / "my modèles $HOME").mkdir()
    (home / "tools.py").write_text(f"print('LOADING')\n{Path(task.__file__).read_text()}")
    (home / "c.yaml").write_text("specroll: {tools: [tools.py:add]}\n")
    _, words = slime_command(f"--save {shlex.quote(str(home))} --stop '' 'a b' --lr=-1")

    done = subprocess.run(
        [SPECROLL, "slime-run", home / "c.yaml", "--", *words], input=b"", capture_output=True
    )

    given = json.loads(done.stdout)
    assert (done.returncode, given[: len(words) - 2]) == (7, words[2:]), done.stderr
    command = SlimeCommand.parse(["train.py", *given])
    settings = yaml.safe_load(Path(command.get("custom_config_path")).read_text("ascii"))[
        "specroll"
    ]
    assert (settings["tools"], settings["draft"]["untrained"]) == ([f"{home}/tools.py:add"], True)
    assert Path(command.get(DRAFT)).is_relative_to(home)
    assert Draft.load(command.get(DRAFT), qwen3.model).version == 0
    steps = json.loads(Path(command.get("sglang_speculative_adaptive_config")).read_text())
    assert steps["1"]["candidate_steps"] == [0, 1, 3, 7]


@pytest.mark.parametrize(
    ("flags", "engine"),
    [
        ("--sglang-speculative-eagle-topk 4 --sglang-speculative-num-draft-tokens 9", {}),
        ("", {"draft_topk": 4, "draft_tokens": 9}),
    ],
)
def test_a_tree_is_served_and_its_draft_is_trained(slime_command, flags, engine):
    plan = make_plan(*slime_command(flags, engine=engine))
    shape = ("num_steps", "eagle_topk", "num_draft_tokens", "adaptive")
    assert [plan.command.get(f"sglang_speculative_{name}") for name in shape] == [3, 4, 9, None]
    assert not plan.frozen_because


def test_a_signal_reaches_the_command_which_finds_no_slime_or_rehearsal_imported(slime_command):
    config, words = slime_command()
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-X", "importtime", SPECROLL, "slime-run", config, "--", *words]
    with (log := Path("imports")).open("w") as imports:
        process = subprocess.Popen(command, **pipes | {"stderr": imports})
    with process:
        assert "--custom-config-path" in json.loads(process.stdout.readline())
        process.terminate()
        assert process.wait() == -signal.SIGTERM
    imported = {line.split()[-1] for line in log.read_text().splitlines() if "|" in line}
    assert "specroll.slime.launch.plan" in imported
    assert not {"slime", "sglang", "specroll.rehearsal"} & imported


def test_the_users_functions_are_chained_and_their_config_keeps_its_keys(slime_command):
    Path("own.yaml").write_text("tis: 1e-5\nday: 2026-01-02\ncustom_megatron_init_path: my.init\n")
    plan = make_plan(
        *slime_command(
            "--rollout-function-path first.f --rollout-function-path=my.rollout "
            "--eval-function-path my.evaluate --custom-generate-function-path my.generate "
            "--custom-megatron-before-log-prob-hook-path my.score --custom-config-path own.yaml "
            "--custom-megatron-before-train-step-hook-path my.step",
            **TOOLS,
        )
    )
    assert plan.settings.chain.model_dump() == {
        "rollout_function": "my.rollout",
        "eval_function": "my.evaluate",
        "init": "my.init",
        "before_log_prob": "my.score",
        "before_train_step": "my.step",
        "post_process_rewards": None,
    }
    assert {hook: plan.command.get(hook) for hook in HOOKS} == HOOKS | {GENERATE: "my.generate"}
    assert plan.command.get("eval_function_path") == HOOKS[ROLLOUT]
    theirs = yaml.safe_load(Path("own.yaml").read_text())
    assert [plan.command.config[key] for key in ("tis", "day")] == [theirs["tis"], theirs["day"]]


@pytest.mark.parametrize(
    ("flags", "chained"),
    [
        ("--flush-cache-interval 4", None),
        ("--flush-cache-interval 0 --rollout-function-path slime." + PLAIN_ROLLOUT, None),
        (f"--flush-cache-interval 4 --rollout-function-path {FULLY_ASYNC}", FULLY_ASYNC),
        (f"--rollout-function-path {FULLY_ASYNC} --eval-function-path my.evaluate", FULLY_ASYNC),
    ],
)
def test_a_fully_asynchronous_rollout_stays_so_under_a_name_that_slime_looks_for(
    slime_command, flags, chained
):
    plan = make_plan(*slime_command(f"{flags} --eval-interval 5"))
    args, chain = plan.command.namespace(), plan.settings.chain
    assert (checks.check(plan), chain.rollout_function) == (True, chained)
    assert args.rollout_function_path == FULLY_ASYNC_ROLLOUT
    assert args.eval_function_path == HOOKS[ROLLOUT]
    assert rollout_function(args, chain, evaluation=False) == FULLY_ASYNC
    assert rollout_function(args, chain, evaluation=True) != FULLY_ASYNC


def test_merging_a_merged_command_changes_nothing(slime_command):
    config, words = slime_command(
        "--custom-megatron-init-path my.init --apply-chat-template", **TOOLS
    )
    once = shlex.split(dry_run(config, words).stdout.splitlines()[-1])
    config.write_text("")
    twice = shlex.split(dry_run(config, once).stdout.splitlines()[-1])
    assert (sorted(twice), "--apply-chat-template" in once) == (sorted(once), False)


@pytest.mark.parametrize(
    "flags",
    [
        "--custom-generate-function-path my.generate",
        "--rollout-function-path my.rollout",
        "--eval-config sets.yaml",
    ],
)
def test_slime_keeps_templating_where_a_sample_may_use_no_tool(slime_command, flags):
    plan = make_plan(*slime_command(f"{flags} --apply-chat-template", **TOOLS))
    assert plan.command.get("apply_chat_template") is True


def test_without_save_the_metrics_still_get_a_folder(slime_command, tmp_path):
    out = make_plan(*slime_command()).settings.out
    assert Path(out).parent == tmp_path / "cache" / "specroll" / "runs"
    assert f"metrics and events, in {Path(out).parent}" in dry_run(*slime_command()).stdout
    assert make_plan(*slime_command("--save run")).settings.out is None


def test_the_commands_own_engine_flags_stand_however_they_are_spelt(slime_command, qwen3):
    flags = (
        f"--sglang-speculative-algo EAGLE3 --sglang-speculative-draft-model {qwen3.draft} "
        "--sglang-speculative-num-steps=5 --sglang-cuda-graph-bs 1 2 4"
    )
    command = make_plan(*slime_command(flags, draft={})).command
    assert command.get("sglang_speculative_num_draft_tokens") == 6
    assert "sglang_cuda_graph_max_bs_decode" not in command.names()
    assert (command.words().count("EAGLE3"), command.get(DRAFT)) == (1, str(qwen3.draft))


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ("--sglang-max-running-requests 20", [1, 2, 4, 8, 12, 16, 20]),
        ("--sglang-cuda-graph-max-bs 8", [1, 2, 4, 8]),
        ("--sglang-cuda-graph-bs 1 2", None),
        (TWO_BATCHES, None),
    ],
)
def test_adaptive_steps_capture_graphs_at_few_batch_sizes(slime_command, flags, sizes):
    assert make_plan(*slime_command(flags)).command.get("sglang_cuda_graph_bs_decode") == sizes


def test_flags_go_after_the_script_of_a_submitted_job(slime_command):
    config, (_, *words) = slime_command("--save run")
    submit = ["ray", "job", "submit", '--runtime-env-json={"a": "x.py"}', "--", "python3", "-u"]
    command = make_plan(config, submit + words).command
    assert command.words()[: len(submit + words)] == submit + words
    assert (command.program, command.get(ALGORITHM)) == (["python3", "-u", "train.py"], "EAGLE3")


@pytest.mark.parametrize(
    ("flags", "settings", "expected"),
    [
        ("", {}, "Draft: trained online, from /.*Target: verified against the trainer's"),
        ("", {"draft": {}}, "from an untrained one.*as many tokens as pay"),
        ("--release-train", {}, "only monitored and restored, because .* --release-train"),
        ("--prefill-num-servers 1", {}, "only monitored, because prefill and decode"),
        ("--release-train", {"draft": {}}, "do not speculate, because .* --release-train"),
        ("", {"draft": {"kind": "none"}}, "do not speculate, .*Target: verified"),
        (
            "--sglang-speculative-algorithm NGRAM --sglang-data-parallel-size 8",
            {"draft": {}},
            "only monitored, because .* NGRAM,.*not verified, because some ranks do not answer",
        ),
        (MTP, {"draft": {}}, "MTP layers, which slime neither loads nor trains"),
        (
            f"{MTP} --mtp-num-layers 1 --enable-mtp-training",
            {"draft": {"kind": "mtp"}},
            "MTP layers, trained by slime, and compared",
        ),
        ("--sglang-dp-size 2 --sglang-enable-dp-attention", {}, "online.*Target: verified"),
        ("--sglang-quantization fp8", {}, "only in part verified.* itself quantises to fp8"),
        ("--sglang-enable-eplb", {}, "only in part verified.* the experts"),
        (STRAW, TOOLS, "Tools: add"),
        ("--update-weight-transport p2p --use-score-centering", {}, "online.*Target: verified"),
        ("--debug-train-only", {}, "starts no engines"),
        ("--debug-rollout-only", {}, "starts no trainer"),
        (f"--rollout-function-path {FULLY_ASYNC}", {}, "trained online"),
        ("--rollout-stop x --use-rollout-routing-replay", TOOLS, "Tools: add"),
        ("--wandb-key hunter2", {}, "--wandb-key HIDDEN"),
        ("--num-layers 36", {}, "Warning: --num-layers is 36, but .* has 8"),
        (
            "--custom-rm-path tests.slime.nothing.f",
            {},
            "Warning: The module of tests.slime.nothing",
        ),
        ("--prompt-data gone.jsonl@[:2]", {}, "Warning: The prompt file gone.jsonl"),
        (f"{DISK} --colocate --release-train", {}, "Target: verified"),
        (f"{DISK} --colocate --no-offload-train", {}, "Target: verified"),
        ("", {}, "as many tokens as pay.*What the draft learns is lost.*--save-interval"),
        ("--save-interval 5", {}, "Kept: .*run/specroll/runs, and the draft, whenever slime saves"),
        (DP_ATTENTION, {"draft": {}}, "as many tokens as pay.*num-steps 3"),
        (f"{MTP} {MTP_CHAIN}", {"draft": {}}, "as many tokens as pay"),
        (TWO_BATCHES, {}, "always 3 draft steps, because .* --sglang-enable-two-batch-overlap"),
        (TWO_BATCHES, {"draft": {}}, "do not speculate, .* cannot pause drafting.* to eagle3"),
        (TWO_BATCHES, {"draft": {"kind": "eagle3"}}, "untrained one.* that slows rollouts down"),
        ("", {"engine": {"adaptive_steps": False}}, "always 3 .*adaptive_steps is false"),
        (DETERMINISTIC, {"draft": {}}, "do not speculate, .* what a seed samples"),
        ("--sglang-enable-mixed-chunk", {"draft": {}}, "do not speculate, .* refuse to start"),
        (DETERMINISTIC, {}, "draft only as many tokens as pay"),
        ("", {"engine": {"reproducible": True}}, DETERMINISTIC),
        (
            f"{DETERMINISTIC} --sglang-speculative-use-rejection-sampling",
            {},
            "always 3 draft steps.*Warning: What a seed samples",
        ),
    ],
)
def test_a_dry_run_says_what_the_run_gets_and_why(slime_command, flags, settings, expected):
    result = dry_run(*slime_command(f"--save run {flags}", **settings))
    assert result.exit_code == 0, result.output
    assert re.search(expected, result.stdout, re.DOTALL), result.stdout
    assert ("Warning" in result.stdout, Path("run").exists()) == ("Warning" in expected, False)


@pytest.mark.parametrize(
    ("flags", "settings", "reason"),
    [
        ("--sglang-pp-size 2", {}, "No engine with --sglang-pp-size can be verified"),
        (f"{DISK} --colocate", {}, "would get zeros. Add --release-train"),
        (f"{DISK} --offload-train", {}, "would get zeros. Remove --offload-train"),
        ("--rollout-num-gpus-per-engine 3", {}, "cannot be split between 3 ranks"),
        ("--use-score-centering", TOOLS, "cannot work with --use-score-centering"),
        (f"{STRAW} --flush-cache-interval 2", TOOLS, "straw, a fully asynchronous rollout"),
        ("--sglang-dp 2", {}, "cannot be synced with --sglang-dp-size"),
        ("--prefill-num-servers 1", TOOLS, "router drops the grammar"),
        ("--release-train", {"draft": {"kind": "eagle3"}}, "cannot learn one, .* --release-train"),
        (MTP, {"draft": {"kind": "none"}}, "draft.kind is none, .* Remove one of them"),
        ("", {"draft": {"kind": "mtp"}}, "no MTP layers"),
        ("--sglang-speculative-algorithm EAGLE", {}, "Remove one of them"),
        ("--sglang-speculative-num-steps 4", {"engine": {"draft_steps": 2}}, "Remove one of them"),
        ("--rollout-function-path a.b", {"chain": {"rollout_function": "c.d"}}, "Remove one"),
        ("--sglang-speculative-accept-threshold-acc 0.5", {}, "changes what is sampled"),
        ("--custom-config-path gone.yaml", {}, "Cannot read gone.yaml"),
        ("--custom-config-path train.py", {}, "train.py, which the command names"),
        (f"--rollout-function-path {FULLY_ASYNC} --eval-interval 5", {}, "--eval-function-path"),
        ("", {"tools": ["gone.py:f"]}, "Cannot load gone.py:f"),
        ("", TOOLS | {"rollout": {"tool_choice": "subtract"}}, "subtract"),
    ],
)
def test_what_cannot_work_stops_before_the_command_starts(slime_command, flags, settings, reason):
    result = dry_run(*slime_command(flags, **settings))
    assert (result.exit_code, result.stdout) == (2, "")
    assert re.search(reason, result.stderr), result.stderr


@pytest.mark.parametrize(
    "words", [[], ["bash", "run-qwen3-4B.sh"], ["sh", "-c", "python3 train.py --colocate"]]
)
def test_a_command_whose_flags_cannot_be_seen_is_refused(words):
    with pytest.raises(ConfigError, match="slime-run CONFIG -- python3 train"):
        SlimeCommand.parse(words)


FAKE = "SGLANG_SIMULATE_ACC_LEN"


@pytest.mark.parametrize(
    "before",
    [
        f"env {FAKE}=3",
        f"""ray job submit --runtime-env-json='{{"env_vars": {{"{FAKE}": "3"}}}}' --""",
        "ray job submit --runtime-env env.yaml --",
    ],
)
def test_a_variable_that_fakes_acceptance_is_refused(slime_command, before):
    config, words = slime_command()
    Path("env.yaml").write_text(f"env_vars: {{{FAKE}: '3'}}")
    result = dry_run(config, shlex.split(before) + words)
    assert (result.exit_code, f"{FAKE} changes what is sampled" in result.stderr) == (2, True)


def test_a_lossy_threshold_in_an_engines_overrides_is_refused(slime_command):
    group = {"num_gpus": 1, "overrides": {"speculative-accept-threshold-single": 0.5}}
    Path("engines.yaml").write_text(yaml.safe_dump({"sglang": [{"server_groups": [group]}]}))
    with pytest.raises(ConfigError, match=r"single 0.5 changes what is sampled.* --sglang-config"):
        make_plan(*slime_command("--sglang-config engines.yaml"))


def test_a_drafts_own_code_runs_only_if_slime_is_given_that_draft(slime_command, qwen3):
    file = shutil.copytree(qwen3.draft, Path("own")) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"auto_map": {"AutoConfig": "a.B"}}))
    with pytest.raises(ConfigError, match="would run the code"):
        make_plan(*slime_command(draft={"path": "own"}))
    plan = make_plan(*slime_command("--sglang-speculative-draft-model-path own", draft={}))
    assert Path(plan.command.get(DRAFT)).samefile("own")


def test_a_draft_that_does_not_fit_is_a_finding(slime_command, qwen3):
    model = qwen3.load().config
    model.vocab_size = 300
    model.save_pretrained("other")
    result = dry_run(*slime_command("--hf-checkpoint other"))
    assert (result.exit_code, result.stdout, "error:" in result.stderr) == (1, "", True)


def test_with_several_models_the_policys_engines_are_the_ones_served(slime_command):
    group = {"worker_type": "regular", "num_gpus": 1}
    judge = {"name": "judge", "model_path": "/judge", "server_groups": [group]}
    models = {"sglang": [judge, {"name": "actor", "server_groups": [dict(group)]}]}
    (file := Path("engines.yaml")).write_text(yaml.safe_dump(models))
    assert (
        "`judge` with the policy's draft"
        in dry_run(*slime_command(f"--sglang-config {file}")).stderr
    )

    group["overrides"] = {"speculative_algorithm": None, "dp_size": 2}
    file.write_text(yaml.safe_dump(models))
    assert dry_run(*slime_command(f"--sglang-config {file}")).exit_code == 0
    args = make_plan(*slime_command(f"--sglang-config {file}")).command.namespace()
    args.sglang_router_ip, args.sglang_router_port = "127.0.0.1", 1
    args.sglang_model_routers = {"judge": ("127.0.0.1", 1), "actor": ("::1", 2)}
    assert policy_router(args) == "http://[::1]:2"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--save --lr 1", "--save needs one path, and has 0"),
        ("--prompt-data my prompts.jsonl", "--prompt-data needs one path, and has 2"),
        ("--custom-config-path own.yaml", "A key in own.yaml is not text"),
    ],
)
def test_a_slip_in_a_launch_script_is_named(slime_command, flags, cause):
    Path("own.yaml").write_text("on: 1")
    result = dry_run(*slime_command(flags))
    assert (result.exit_code, cause in result.stderr) == (2, True), result.output
