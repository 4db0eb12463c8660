"""Writes a tiny run's config, and reads what the run wrote."""

import json
import sys
from pathlib import Path

import yaml
from wandb.proto.wandb_internal_pb2 import Record

from tests.support import task
from tests.support.tiny import question

SPECROLL = str(Path(sys.executable).with_name("specroll"))
METRIC_KEYS = {
    "rollout/step",
    "rollout/reward",
    "rollout/episodes",
    "rollout/failed_episodes",
    "rollout/reward_min",
    "rollout/tokens_per_s",
    "rollout/reward_std",
    "rollout/equal_groups_share",
    "rollout/response_length",
    "rollout/truncated_share",
    "rollout/turns",
    "rollout/staleness",
    *(f"tools/add/{key}" for key in ("calls", "errors", "mean_s")),
    "spec/accept_length",
    "spec/accept_length_min",
    "spec/probe_accept_length",
    "spec/expected_accept_length",
    "spec/probe_lag",
    "spec/accept_rate_pos/1",
    "spec/accept_rate_pos/2",
    "spec/accept_rate_pos/3",
    "sync/target_version",
    "sync/draft_version",
    "sync/verified_engines",
    "sync/pause_s",
    "sync/sent_bytes",
    "draft/loss",
    "draft/accept_length_greedy",
    "draft/accept_length_rejection",
    "draft/accept_length_coupled",
    "draft/lag",
    "draft/captured_tokens",
    "draft/updates",
    "draft/dropped",
    "draft/remapped_tokens",
    "draft/train_s",
    "draft/vocab_coverage",
    "tools/valid_call_rate",
    "train/logprob_gap",
    "train/sampling_bias",
    "spec/off_share",
    *(f"time/{phase}_s" for phase in ("rollout", "train", "draft", "sync", "checks")),
    "health/alarms",
    "health/open_alarms",
    "health/repairs",
}
ROLLOUT = {
    "samples_per_prompt": 4,
    "tool_choice": "required",
    "parallel_calls": False,
    "reasoning": "required",
    "max_reasoning_chars": 30,
    "max_turns": 2,
    "max_response_tokens": 128,
}


SAVINGS_KEYS = {
    f"spec/{key}"
    for key in (
        "estimated_speedup",
        "net_saved_s",
        "net_saved_total_s",
        "rollout_saved_s",
        "overhead_s",
    )
}
BREAK_EVEN = {"spec/break_even_step"}
"""Whether a run logs it depends on the machine's speed."""


def metric_keys(engines):
    own = {key for key in METRIC_KEYS if key.startswith("spec/")}
    own -= {"spec/accept_length_min", "spec/probe_lag"}
    own |= {"sync/verified_engines", "sync/pause_s"}
    return (
        METRIC_KEYS
        | SAVINGS_KEYS
        | {f"engine/{number}/{key}" for number in range(engines) for key in own}
    )


def write_config(folder, tiny):
    rows = [{"prompt": question(a, b), "label": str(a + b)} for a in range(4) for b in range(4)]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {
        "model": str(tiny.model),
        "steps": 2,
        "data": {"prompts": "prompts.jsonl", "prompts_per_step": 2},
        "task": {"tools": [f"{task.__file__}:add"], "reward": f"{task.__file__}:reward"},
        "engine": {"device": "cpu", "adaptive_steps": False},
        "rollout": ROLLOUT,
        "draft": {
            "vocab_size": 96,
            "distill_episodes": 16,
            "distill_updates": 100,
            "distill_learning_rate": 5e-3,
            "max_updates": 2,
            "time_share": 1000,
            "good_acceptance": 1,
        },
        "train": {"learning_rate": 1e-4},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def wandb_records(run_folder):
    """Those in an offline run's file: a LevelDB log of protobuf records."""
    (file,) = Path(run_folder).glob("wandb/offline-run-*/*.wandb")
    data, block, header = file.read_bytes(), 32768, 7
    offset, pending = header, b""
    while offset + header <= len(data):
        if block - offset % block < header:
            offset += block - offset % block
            continue
        length, kind = int.from_bytes(data[offset + 4 : offset + 6], "little"), data[offset + 6]
        pending += data[offset + header : offset + header + length]
        offset += header + length
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(pending)
            pending = b""


def wandb_history(run_folder, *, tables=False):
    """The rows of numbers, or else those of tables."""
    rows = []
    for record in wandb_records(run_folder):
        row = {
            i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in record.history.item
        }
        if row and tables == any(key.startswith("tables/") for key in row):
            rows.append({key: value for key, value in row.items() if key[0] != "_"})
    return rows
