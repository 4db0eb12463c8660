"""Recognises a command of miles, which is a fork of slime, and knows where its flags differ."""

import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from specroll.slime.launch.command import SlimeCommand

MULTI_LORA_ROLLOUT = "miles.rollout.multi_lora.async_rollout.generate_rollout_multi_lora"
_IMPORT = re.compile(rb"^\s*(?:from|import) (miles|slime)\b", re.MULTILINE)
_OWN_FLAGS = re.compile(r".*miles.*|fully_async|lora_rank|update_weight_transfer_mode")


def is_miles(command: SlimeCommand) -> bool:
    """Goes by the script's imports, or else by the command's words, or by what is installed."""
    with suppress(OSError):  # a submitted job's script may be only on the cluster
        if command.script and (found := _IMPORT.search(Path(command.script).read_bytes())):
            return found[1] == b"miles"
    if any(map(_OWN_FLAGS.fullmatch, command.names())):
        return True
    if named := re.findall(r"\b(miles|slime)[./]", " ".join(command.program)):
        return bool(named[-1] == "miles")
    return bool(find_spec("miles") and not find_spec("slime"))


def may_evaluate_snapshots(command: SlimeCommand) -> bool:
    """Returns whether evaluations may run on saved weights, and not on the policy's engines."""
    has_snapshots = command.get("eval_hf_dir") or command.get("save_hf")
    return bool(
        command.get("eval_num_gpus") or (has_snapshots and command.get("eval_function_path"))
    )
