from argparse import Namespace
from types import SimpleNamespace

import pytest

from specroll import ConfigError
from specroll.slime import hooks
from specroll.slime.conflicts import settings_in
from specroll.slime.launch.command import SlimeCommand
from specroll.slime.launch.hook_flags import chain_hooks
from specroll.slime.samples import METADATA_KEY
from specroll.slime.settings import HOOKS, POST_PROCESS, POST_PROCESS_HOOK, parse_settings
from tests.slime.launch import make_args

AGENT = {"agent": "tests.support.agents:delegating"}
HALF = 0.5**0.5


def sample(group, reward, is_branch=False):
    metadata = {METADATA_KEY: {"is_branch": is_branch}}
    return SimpleNamespace(group_index=group, metadata=metadata, get_reward_value=lambda _: reward)


def ranks(args, samples):
    return [0] * len(samples), list(range(len(samples)))


@pytest.mark.parametrize(
    ("estimator", "own", "expected"),
    [
        ("grpo", None, [HALF, HALF, HALF, -HALF, 0, 0, 0]),
        ("reinforce_plus_plus_baseline", None, [0.5, 0.5, 0.5, -0.5, 0, 0, 0]),
        ("ppo", None, [1, 1, 1, 0, 5, 5, 5]),
        ("grpo", f"{__name__}.ranks", [0, 0, 0, 1, 2, 3, 3]),
    ],
)
def test_an_episode_counts_once_in_its_group(estimator, own, expected):
    samples = [sample(0, 1), sample(0, 1, True), sample(0, 1, True), sample(0, 0)]
    samples += [sample(1, 5), sample(1, 5), sample(1, 5, True)]
    args = Namespace(specroll={"chain": {"post_process_rewards": own}}, debug_train_only=True)
    vars(args).update(rewards_normalization=True, grpo_std_normalization=True)
    args.advantage_estimator = estimator
    assert hooks.post_process_rewards(args, samples)[1] == pytest.approx(expected, abs=1e-5)


def test_an_agent_needs_the_hook_for_rewards_and_slime_run_adds_it(qwen3):
    with pytest.raises(ConfigError, match=f"needs --custom-reward.* {POST_PROCESS_HOOK}"):
        settings_in(make_args(qwen3, "", HOOKS, AGENT))
    assert settings_in(
        make_args(qwen3, "", HOOKS, AGENT, **{POST_PROCESS: POST_PROCESS_HOOK})
    ).agent
    command = SlimeCommand.parse(
        ["python", "train.py", "--custom-reward-post-process-path", "my.own"]
    )
    command.config["specroll"] = dict(AGENT)
    chain_hooks(command, parse_settings(AGENT), is_miles=False)
    assert command.get(POST_PROCESS) == POST_PROCESS_HOOK
    assert command.config["specroll"]["chain"] == {"post_process_rewards": "my.own"}
