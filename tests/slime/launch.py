"""slime's flags as its processes get them, and a stand-in for its rollout function."""

import asyncio
import os
from argparse import Namespace
from dataclasses import asdict
from types import SimpleNamespace
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants

from rollout import Prompt, RolloutManager, RolloutSettings
from specroll.config.settings import evaluation_settings
from specroll.slime.samples import METADATA_KEY
from specroll.slime.settings import HOOKS, ROLLOUT
from tests.support import task
from tests.support.episodes import FREE, flat
from tests.support.runs import ROLLOUT as TASK_SETTINGS
from tests.support.tiny import question

TRAINING = {"max_updates": 4, "time_share": 1000, "good_acceptance": 1, "learning_rate": 3e-4}


def join_ray(address, namespace):
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # as in a private instance
    ray_constants.ENABLE_RAY_CLUSTER = False
    ray.init(address, namespace=namespace, _node_ip_address="127.0.0.1", log_to_driver=False)


def make_args(tiny, url, hooks=(ROLLOUT,), settings=(), **flags):
    own = {
        "chain": {"rollout_function": f"{__name__}.roll_out"},
        "monitor": {"probe_prompts": 1, "probe_tokens": 16},
        "draft": TRAINING,
    }
    defaults = {
        "specroll": own | dict(settings),
        "hf_checkpoint": str(tiny.model),
        "sglang_router_ip": "127.0.0.1",
        "sglang_router_port": urlsplit(url).port,
        "sglang_speculative_algorithm": "EAGLE3",
        "sglang_speculative_draft_model_path": str(tiny.draft),
        "sglang_speculative_num_draft_tokens": 4,
        "sglang_server_concurrency": 512,
        "num_rollout": 100,
        "rollout_batch_size": 2,
        "n_samples_per_prompt": 2,
        "rollout_temperature": 1.0,
        "rollout_max_response_len": 24,
        "reward_key": None,
        "save": None,
        "load": None,
    }
    return Namespace(**defaults | {hook: HOOKS[hook] for hook in hooks} | flags)


def _as_sample(episode):
    """With what slime's own generate function would have read from the engine's replies."""
    start, counts = len(episode.prompt_tokens), episode.counts
    turns = [
        {
            "start": start + turn.spans[0].start,
            "stop": start + turn.spans[-1].stop,
            "constraint": turn.constraint and asdict(turn.constraint),
        }
        for turn in episode.turns
    ]
    info = {"spec_accept_token_num": 0, "spec_draft_token_num": 0}
    info |= {"spec_verify_ct": counts.verify_steps, "completion_token_num": sum(episode.loss_mask)}
    copied = ("tokens", "response", "response_length", "loss_mask", "rollout_log_probs", "label")
    return SimpleNamespace(
        **{
            name: getattr(episode, name)
            for name in (*copied, "status", "reward", "weight_versions")
        },
        prompt=episode.prompt.content,
        metadata={METADATA_KEY: {"turns": turns, "tool_calls": []}},
        spec_info=SimpleNamespace(**info),
    )


def engine_url(args):
    return f"http://127.0.0.1:{args.sglang_router_port}"


def roll_out(args, rollout_id, data_source, evaluation=False):
    changes = {"samples_per_prompt": 2, "max_response_tokens": args.rollout_max_response_len}
    changes["temperature"] = (
        0 if getattr(args, "replies_are_greedy", False) else 1
    )  # both give log-probs at 1
    settings = evaluation_settings(RolloutSettings(**TASK_SETTINGS | FREE), changes)
    manager = RolloutManager(args.hf_checkpoint, settings, reward=task.reward, tools=[task.add])
    prompts = [Prompt(question(rollout_id % 10, n), "") for n in range(args.rollout_batch_size)]
    groups = asyncio.run(manager.rollout([engine_url(args)], prompts))
    if evaluation:
        return SimpleNamespace(data={"set": {"samples": list(map(_as_sample, flat(groups)))}})
    return SimpleNamespace(samples=[list(map(_as_sample, g)) for g in groups], metrics={"mine": 1})
