"""Gives each start of a slime run a folder, and carries the run's balance from one to the next."""

import time
from argparse import Namespace
from itertools import count
from pathlib import Path
from typing import Any

from rollout.metrics import STEP_KEY
from specroll.monitor.history import history, slime_starts
from specroll.slime.hiding import hidden_tool
from specroll.slime.settings import SlimeSettings
from specroll.storage.run_dir import RunFolder


def new_run_folder(args: Namespace, settings: SlimeSettings) -> RunFolder | None:
    """Returns a new folder for this start, unless the run names no place for one."""
    if not (settings.out or args.save):
        return None
    parent = settings.out or Path(args.save, "specroll", "runs")
    name = time.strftime("%Y%m%d-%H%M%S")
    paths = (Path(parent, f"{name}-{n}" if n else name) for n in count())
    shown = settings.model_copy(update={"tools": tuple(map(hidden_tool, settings.tools))})
    return RunFolder(next(path for path in paths if not path.exists()), shown)


def earlier_rows(run: RunFolder, step: int) -> list[dict[str, Any]]:
    """Returns what the starts before this one have logged of the iterations before `step`."""
    rows, _ = history(slime_starts(run.path.parent) if step else ())
    return [row for row in rows if row[STEP_KEY] < step]


def trainer_gpus(args: Namespace) -> list[str]:
    """Returns a name for each GPU that only the trainer uses."""
    if getattr(args, "colocate", False) or getattr(args, "debug_rollout_only", False):
        return []
    nodes, each = getattr(args, "actor_num_nodes", 0), getattr(args, "actor_num_gpus_per_node", 0)
    return [f"trainer-{number}" for number in range(nodes * each)]
