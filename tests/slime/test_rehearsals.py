"""slime's unmodified scripts, through `specroll slime-run --rehearse`, on its image's versions.

`make test-slime` runs these. With `-s`, each prints its cost.
"""

import os
from pathlib import Path

import pytest

from specroll.rehearsal.process import CpuRunner
from specroll.rehearsal.run import prepare
from specroll.slime.launch.planner import make_plan
from specroll.slime.settings import HOOKS
from tests.slime.rehearsing import FIXED_STEPS, TOOLS, USER, Rehearser
from tests.support.runs import read_lines

slime = pytest.importorskip("slime", reason="needs a checkout of slime on PYTHONPATH")

pytestmark = [pytest.mark.slime, pytest.mark.timeout(1200)]

SLIME = Path(slime.__file__).parents[1]
# slime 0.4.0 has only train.py.
OVERLAPS = (SLIME / "train_async.py").exists()
ASYNC_SCRIPT = "train_async.py" if OVERLAPS else "train.py"
PINNED = {"adaptive_steps": False, "reproducible": True}


@pytest.fixture
def rehearse(request):
    return Rehearser(request, SLIME, os.environ["MEGATRON"])


def test_colocated_with_the_users_own_hooks_and_a_resume(rehearse, tmp_path):
    (tmp_path / "own.yaml").write_text("own_key: 7\n")
    run = rehearse(
        f"""--colocate --check-weight-update-equal --use-kl-loss --eval-interval 20 --log-passrate
        --eval-prompt-data mine PROMPTS --custom-config-path {tmp_path}/own.yaml
        --rollout-function-path {USER}.rollout --custom-megatron-init-path {USER}.init
        --custom-megatron-before-train-step-hook-path {USER}.before_train_step
        --use-wandb --wandb-project p --wandb-group g --disable-wandb-random-suffix""",
        FIXED_STEPS,
    )
    run.assert_passed()
    assert (run.events, run.column("sync/agreeing_engines")) == ([], [1] * 4)
    assert run.column("sync/target_verified_at") == [None, 0, 0, None]
    assert run.column("sync/verified_engines") == [None, 1, None, None]
    assert min(run.column("spec/accept_length")) > 1.5
    assert {call["own_key"] for call in run.called("rollout")} == {7}
    assert (len(run.called("init")), len(run.called("before_train_step"))) == (2, 4)
    assert run.logged("eval/mine")


def test_apart_and_asynchronous_at_tp_2_with_tools_and_stops(rehearse):
    run = rehearse(
        f"""--rollout-num-gpus 4 --tensor-model-parallel-size 4 --sequence-parallel
        --custom-generate-function-path {USER}.generate --rollout-stop never "</tool_call>"
        --rollout-stop-token-ids 0""",
        TOOLS | {"rehearsal": {"trainer_ranks": 2, "iterations": 5}},
        script=ASYNC_SCRIPT,
    )
    run.assert_passed()
    assert set(run.column("draft/lag")) <= ({None, 3, 4} if OVERLAPS else {None, 2, 3})
    assert len(run.called("generate")) == len(run.called("reward")) == 24
    with_calls = [call["response"] for call in run.called("reward") if call["calls"] == [True]]
    assert with_calls
    assert all("</tool_call><|im_end|>\n<|im_start|>tool\n" in text for text in with_calls)
    assert run.logged("train/train_rollout_logprob_abs_diff")[0] < 0.1


def test_an_agent_with_several_sequences_at_dp_2(rehearse):
    settings = {"agent": "tests.support.agents:brief", "rehearsal": {"trainer_ranks": 2}}
    run = rehearse("--colocate", settings | FIXED_STEPS)
    run.assert_passed()
    assert len(run.called("reward")) == sum(run.column("rollout/episodes"))
    assert max(run.column("rollout/turns")) > 1
    assert run.logged("train/train_rollout_logprob_abs_diff")[0] < 0.1


def test_fully_asynchronous_with_tools_and_its_own_evaluation(rehearse):
    run = rehearse(
        f"""--rollout-num-gpus 4 --eval-interval 20 --eval-prompt-data mine PROMPTS
        --rollout-function-path slime.rollout.fully_async_rollout.generate_rollout_fully_async
        --eval-function-path {USER}.evaluate""",
        # Seeded, since random text is so hard to draft that some samples raise `draft-unsuited`.
        TOOLS | {"engine": PINNED, "rehearsal": {"iterations": 5}},
        script=ASYNC_SCRIPT,
    )
    run.assert_passed()
    versions = run.column("sync/draft_version")
    assert versions[4] > versions[0]
    assert [call["status"] for call in run.called("evaluate")] == [200]
    assert (run.events, run.rows[1]["sync/agreeing_engines"]) == ([], 1)


def test_two_engines_and_dp_2_learn_a_draft_from_nothing(rehearse):
    layout = {"trainer_ranks": 2, "engines": 2, "iterations": 6}
    run = rehearse("--colocate", {"draft": {}, "rehearsal": layout})
    run.assert_passed()
    assert (run.events, set(run.column("sync/agreeing_engines"))) == ([], {2})
    first, *_, last = filter(None, run.column("spec/accept_length"))
    assert last > first + 0.5
    assert run.rows[0]["spec/off_share"] > 0.3


def test_a_killed_engine_comes_back_with_the_trained_draft(rehearse):
    run = rehearse(
        f"""--rollout-num-gpus 4 --use-fault-tolerance --rollout-health-check-interval 1
        --rollout-health-check-timeout 10 --rollout-function-path {USER}.kill_an_engine""",
        FIXED_STEPS | {"rehearsal": {"engines": 2, "iterations": 4}},
    )
    run.assert_passed()
    assert run.column("sync/agreeing_engines")[2:] == [2, 2, 2]
    assert run.rows[3]["sync/draft_version"] > run.rows[0]["sync/draft_version"]
    assert all(event["repaired"] for event in run.events)


def test_an_moe_model_replays_the_routing_of_its_tool_calls(rehearse):
    run = rehearse(
        """--colocate --use-rollout-routing-replay --num-experts 128 --moe-router-topk 8
        --moe-ffn-hidden-size 768 --moe-grouped-gemm --moe-token-dispatcher-type alltoall
        --moe-permute-fusion --moe-router-dtype fp32 --expert-model-parallel-size 8""",
        TOOLS,
        model={
            "model_type": "qwen3_moe",
            "architectures": ["Qwen3MoeForCausalLM"],
            "norm_topk_prob": True,
        },
    )
    run.assert_passed()
    samples = run.called("reward")
    assert [sample["routed"] for sample in samples] == [sample["tokens"] - 1 for sample in samples]
    assert [True] in [sample["calls"] for sample in samples]


def test_an_fp8_engine_with_dp_attention_is_verified_through_slimes_quantiser(rehearse):
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    run = rehearse(
        "--rollout-num-gpus 4 --sglang-dp-size 4 --sglang-enable-dp-attention",
        FIXED_STEPS,
        model={"quantization_config": fp8},
    )
    run.assert_passed()
    assert "2 ranks of DP attention" in run.output
    assert (run.events, run.column("sync/agreeing_engines")) == ([], [1] * 4)
    assert min(run.column("spec/accept_length")) > 1.5


def test_a_tree_is_served_predicted_and_trained(rehearse):
    # Frozen, since the prediction reads an embedding that is one step newer than the engine's was.
    run = rehearse(
        """--colocate --sglang-speculative-eagle-topk 2 --sglang-speculative-num-draft-tokens 6
        --freeze-params-name-list embedding"""
    )
    run.assert_passed()
    assert (run.events, run.column("sync/agreeing_engines")) == ([], [1] * 4)
    assert min(run.column("spec/accept_length")) > 1.5
    row = run.rows[2]
    assert row["draft/loss"] > 0
    assert row["spec/expected_accept_length"] == pytest.approx(row["spec/compared_accept_length"])


def test_the_target_and_the_mtp_layers_are_verified(rehearse):
    run = rehearse(
        """--colocate --add-qkv-bias --mtp-num-layers 1 --enable-mtp-training
        --sglang-speculative-algorithm EAGLE --sglang-speculative-num-steps 3
        --sglang-speculative-eagle-topk 1 --sglang-speculative-num-draft-tokens 4""",
        FIXED_STEPS | {"draft": {}},  # or timings would decide whether drafting is said to pay
        model={
            "model_type": "mimo",
            "architectures": ["MiMoForCausalLM"],
            "num_nextn_predict_layers": 1,
            "auto_map": {"AutoConfig": "configuration.MiMoConfig"},
        },
    )
    run.assert_passed()
    assert (run.rows[1]["sync/target_verified_at"], run.events) == (0, [])
    assert run.column("sync/mtp_verified_at") == [None, 0, 1, None]


def test_a_policy_of_zeros_is_named_at_once_and_trains_no_draft(rehearse):
    run = rehearse(
        "--colocate --update-weight-transport disk --update-weight-disk-dir /nowhere",
        FIXED_STEPS | {"monitor": {"on_alarm": "warn"}},
    )
    assert (run.status, "FAILED: target-differs in iteration 0" in run.output) == (1, True)
    assert [event["name"] for event in run.events[:2]] == ["target-differs", "log-probs-differ"]
    assert {event["name"] for event in run.events[2:]} == {"target-differs"}  # after the resume
    assert set(run.column("sync/agreeing_engines")) == {0}
    assert not any(run.column("sync/verified_engines"))
    assert min(run.column("health/open_alarms")) > 0
    assert (set(run.column("draft/updates")), set(run.column("sync/draft_version"))) == (
        {None},
        {0},
    )


def test_wrong_samples_stop_the_run_after_a_save_that_resumes(rehearse, tmp_path):
    flags = f"--colocate --rollout-function-path {USER}.make_an_engine_lossy"
    plan = make_plan(*rehearse.command(flags, FIXED_STEPS))
    shrinker = prepare(plan, folder := tmp_path / "rehearsal")
    runner, log = CpuRunner(plan.command, os.environ), folder / "run.log"
    assert runner.run(plan.command, log, shrinker.real_dtype) == 1
    stopped = shrinker.checkpoints / "specroll" / "stopped"
    assert f"Iteration 0 is saved, for --load {stopped}" in log.read_text(errors="replace")
    assert not list(shrinker.checkpoints.glob("iter_*"))
    assert (stopped / "specroll" / "draft_0000000").is_dir()
    assert (stopped / "rollout" / "global_dataset_state_dict_0.pt").is_file()

    plan.command.set("load", stopped)
    assert runner.run(plan.command, folder / "resume.log", shrinker.real_dtype) == 0
    rows = read_lines(max(shrinker.runs.glob("*/metrics.jsonl")))
    assert [row["rollout/step"] for row in rows] == [1, 2]
    assert rows[1]["train/logprob_gap"] < 0.1


@pytest.mark.parametrize("plugins", ["none", "specroll"])
def test_slimes_first_push_kills_an_eagle3_engine_unless_the_plugin_is_on(
    rehearse, tmp_path, plugins
):
    plan = make_plan(*rehearse.command("--colocate --vocab-size 1024", model={"vocab_size": 1024}))
    shrinker = prepare(plan, folder := tmp_path / "rehearsal")
    plan.command.remove(*HOOKS, "custom_config_path", "save", "save_interval")
    plan.command.set("num_rollout", 1)
    runner = CpuRunner(plan.command, os.environ | {"SGLANG_PLUGINS": plugins})
    status = runner.run(plan.command, log := folder / "run.log", shrinker.real_dtype)
    has_crashed = "llama_eagle3.py" in log.read_text(errors="replace")
    assert (status, has_crashed) == ((0, False) if plugins == "specroll" else (1, True))
