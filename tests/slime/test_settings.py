from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import yaml
from math_verify import parse, verify

from specroll import ConfigError, load_config
from specroll.monitor.alarms import tolerating
from specroll.slime import hooks
from specroll.slime.conflicts import settings_in
from specroll.slime.draft_store import is_saved_after, resume_folder
from specroll.slime.engines import SlimeEngines
from specroll.slime.launch.planner import make_plan
from specroll.slime.live_counts import LiveCounts
from specroll.slime.rollout_hooks import RolloutHooks, warn_of_losses
from specroll.slime.samples import METADATA_KEY, drop_failed_samples, own_data
from specroll.slime.settings import GENERATE, HOOKS, INIT, ROLLOUT, TRAIN_STEP
from tests.slime.launch import make_args
from tests.support.trainers import on_ranks

CONFIGS = Path(__file__).parents[2] / "configs"
URL = "http://127.0.0.1:1"
calls = []


def record(*arguments, **_):
    calls.append(arguments[1:])


def for_tiny(name, tiny, folder):
    config = yaml.safe_load((CONFIGS / name).read_text())
    config["specroll"]["model"], config["specroll"]["draft"]["path"] = (
        str(tiny.model),
        str(tiny.draft),
    )
    (folder / name).write_text(yaml.safe_dump(config))
    return folder / name


@pytest.mark.parametrize(
    ("used", "settings", "flags", "reason"),
    [
        (HOOKS, {"drafts": {}}, {}, "drafts: no such setting. Choose from .*draft"),
        (HOOKS, {"rollout": {"temperature": 1}}, {}, "--rollout-temperature sets that"),
        (HOOKS, {"chain": {"init": "specroll.slime.init"}}, {}, "would call itself"),
        (
            HOOKS,
            {},
            {"sglang_speculative_algorithm": "EAGLE"},
            "--sglang-speculative-algorithm EAGLE3",
        ),
        (HOOKS, {}, {"sglang_speculative_algorithm": None}, "Add --sglang-speculative-algorithm"),
        (HOOKS, {}, {"sglang_speculative_accept_threshold_acc": 0.0}, "changes what is sampled"),
        (HOOKS, {}, {"release_train": True}, "cannot work with --release-train"),
        (
            HOOKS,
            {},
            {"overlap_moe_expert_parallel_comm": True},
            "--overlap-moe-expert-parallel-comm",
        ),
        (HOOKS, {}, {"sglang_pp_size": 2}, "--sglang-pp-size"),
        ([ROLLOUT, INIT, TRAIN_STEP], {}, {"prefill_num_servers": 1}, "time_share to 0"),
        ([ROLLOUT, GENERATE], {}, {}, "needs --custom-megatron-before-log-prob-hook-path"),
        ([ROLLOUT, TRAIN_STEP], {}, {}, "needs --custom-megatron-init-path"),
        ([ROLLOUT], {"tools": ["a:b"]}, {}, "need --custom-generate-function-path"),
    ],
)
def test_a_setting_that_cannot_work_stops_the_run_and_names_the_flag(
    qwen3, used, settings, flags, reason
):
    with pytest.raises(ConfigError, match=reason):
        hooks.init(make_args(qwen3, URL, used, settings, **flags))


@pytest.mark.parametrize("mode", [{"debug_train_only": True}, {"load_debug_rollout_data": "f"}])
def test_without_engines_the_hooks_only_call_the_users(mode):
    names = ["rollout_function", "init", "before_log_prob", "before_train_step"]
    chain = dict.fromkeys(names, f"{__name__}.record")
    args, actor = SimpleNamespace(specroll={"chain": chain}, **HOOKS, **mode), [object()]
    calls.clear()
    hooks.init(args)
    hooks.generate_rollout(args, 0, "data")
    hooks.before_log_prob(args, actor, "")
    hooks.before_train_step(args, 0, 0, actor, None, None)
    assert calls == [(), (0, "data"), (actor, ""), (0, 0, actor, None, None)]


def scoring_rollout(*_, **__):
    """Scores in another thread, as slime's rollout does with a `--custom-rm-path`."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: verify(parse("$1/2$"), parse("$0.5$"))).result()


def test_math_verify_works_in_slimes_own_reward_function():
    chain = {"rollout_function": f"{__name__}.scoring_rollout"}
    args = SimpleNamespace(specroll={"chain": chain}, **HOOKS, debug_train_only=True)
    assert on_ranks(1, hooks.generate_rollout, args, 0, "data") == [True]  # in a new process


@pytest.mark.parametrize(("epochs", "saved"), [(None, [3, 6]), (3, [1, 3, 5, 6])])
def test_the_draft_is_saved_whenever_slime_saves(epochs, saved):
    args = SimpleNamespace(save="s", save_interval=4, num_rollout=7, num_epoch=epochs)
    assert [step for step in range(7) if is_saved_after(args, step)] == saved


@pytest.mark.parametrize(
    ("flags", "settings", "lost"),
    [
        ({}, {}, ["Metrics", "the draft"]),
        ({}, {"out": "out"}, ["the draft"]),
        ({"save": "s"}, {}, ["the draft"]),
        ({"save": "s"}, {"draft": {"time_share": 0}}, []),
        ({"save": "s", "save_interval": 4}, {}, []),
    ],
)
def test_the_hooks_alone_say_what_a_run_will_lose(qwen3, capfd, flags, settings, lost):
    args = make_args(qwen3, URL, (ROLLOUT, INIT, TRAIN_STEP), settings, **flags)
    warn_of_losses(args, settings_in(args))
    said = capfd.readouterr().err
    assert [what for what in ("Metrics", "the draft") if what in said] == lost


@pytest.mark.parametrize("metadata", [None, '{"source": "specroll"}', ["specroll"]])
def test_a_samples_metadata_need_not_be_a_mapping(metadata):
    assert own_data(SimpleNamespace(metadata=metadata)) == {}


def test_a_resume_takes_the_newest_draft_that_is_not_after_its_checkpoint(tmp_path):
    for step in (2, 5, 8):
        (tmp_path / "specroll" / f"draft_{step:07d}").mkdir(parents=True)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("7\n")
    assert resume_folder(SimpleNamespace(load=tmp_path)).name == "draft_0000005"


@pytest.mark.parametrize(("group_size", "kept"), [(1, [0, 2, 3, 5]), (2, [2, 3])])
def test_an_evaluation_drops_failed_samples_in_whole_groups(group_size, kept):
    statuses = [SimpleNamespace(value="failed" if i in (1, 4) else "completed") for i in range(6)]
    samples = [SimpleNamespace(metadata={METADATA_KEY: {"turns": 1}}, status=s) for s in statuses]
    drop_failed_samples(dataset := {"samples": samples, "rewards": list(range(6))}, group_size)
    assert dataset["rewards"] == kept


def test_an_evaluation_of_another_form_ends_no_run():
    alarms, output = [], {"set": {"samples": [[SimpleNamespace()]]}, "pass_rate": 0.5}
    rollout = RolloutHooks.__new__(RolloutHooks)  # whose start needs engines
    rollout.args = SimpleNamespace(sglang_speculative_num_draft_tokens=4)
    rollout._monitor = Mock(tolerating=lambda what: tolerating(what, alarms.append))
    rollout._live, rollout.engines = LiveCounts(), SlimeEngines(URL, None, None)
    assert rollout.finish_evaluation(output) is output
    assert alarms[-1].engine == "an evaluation's results"


def test_the_users_own_hooks_are_called_too(qwen3):
    calls.clear()
    chain = dict.fromkeys(["init", "before_log_prob", "before_train_step"], f"{__name__}.record")
    settings = {"chain": chain, "draft": {"time_share": 0}}
    args, critic = (
        make_args(qwen3, URL, HOOKS, settings, release_train=True),
        [SimpleNamespace(role="critic")],
    )
    hooks.init(args)
    hooks.before_log_prob(args, critic, "ref_")
    hooks.before_train_step(args, 3, 0, critic, "optimizer", "scheduler")
    assert calls == [(), (critic, "ref_"), (3, 0, critic, "optimizer", "scheduler")]


@pytest.mark.parametrize("name", ["slime-qwen3-8b.yaml", "slime-qwen3-8b-tools.yaml"])
def test_the_command_for_a_shipped_config_passes_the_start_up_check(
    slime_command, qwen3, tmp_path, name
):
    _, words = slime_command()
    args = make_plan(for_tiny(name, qwen3, tmp_path), words).command.namespace()
    assert args.sglang_max_running_requests == args.sglang_cuda_graph_max_bs_decode == 128
    assert (GENERATE in vars(args)) == bool(settings_in(args).tools) == ("tools" in name)


def test_the_shipped_session_config_loads():
    assert load_config(CONFIGS / "qwen3-8b.yaml").rollout.max_response_tokens == 16000
