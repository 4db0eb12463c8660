"""Loads the draft that engines start from, and keeps drafts beside slime's checkpoints."""

from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path

import torch.distributed as dist

from draft.base import BaseDraft
from specroll.hub import DRAFT_FILES, local_folder
from specroll.slime.settings import trained_kind_in
from specroll.trainer.draft_learner import DraftLearner
from specroll_core.atomic import atomic_folder


def load_draft(args: Namespace, folder: Path, model: Path | None = None) -> BaseDraft:
    kind = trained_kind_in(args)
    assert kind
    return kind.draft.load(folder, model)


def launch_draft(args: Namespace) -> BaseDraft:
    """Loads the draft that slime launches its engines with."""
    folder = local_folder(args.sglang_speculative_draft_model_path, DRAFT_FILES)
    return load_draft(args, folder, local_folder(args.hf_checkpoint))


def _checkpoint_iteration(args: Namespace) -> int | None:
    """Returns the iteration that slime resumes from, or None for a new run."""
    if getattr(args, "finetune", False) or not args.load:
        return None
    if (chosen := getattr(args, "ckpt_step", None)) is not None:
        return int(chosen)
    latest = Path(args.load, "latest_checkpointed_iteration.txt")
    text = latest.read_text().strip() if latest.is_file() else ""
    return int(text) if text.isdecimal() else None


def resume_folder(args: Namespace) -> Path | None:
    """Returns the newest saved draft that is not later than the checkpoint that slime resumes."""
    if (iteration := _checkpoint_iteration(args)) is None:
        return None
    saved = Path(args.load, "specroll").glob(f"draft_{'[0-9]' * 7}")
    return max((f for f in saved if int(f.name[-7:]) <= iteration), default=None)


def is_ever_saved(args: Namespace) -> bool:
    return all(getattr(args, name, None) for name in ("save", "save_interval"))


def is_saved_after(args: Namespace, rollout_id: int) -> bool:
    """Returns whether slime saves a checkpoint after this iteration.

    slime saves at its interval, at the end of an epoch if it counts epochs, and at the end.
    """
    if not is_ever_saved(args):
        return False
    if rollout_id == args.num_rollout - 1:
        return True
    epoch = args.num_rollout // (getattr(args, "num_epoch", None) or 1)
    return any((rollout_id + 1) % period == 0 for period in (args.save_interval, max(1, epoch)))


def save_draft(args: Namespace, rollout_id: int, learner: DraftLearner) -> None:
    """Saves the draft and its optimizer atomically. All replicas of the draft must call this."""
    folder = Path(args.save, "specroll", f"draft_{rollout_id:07d}")
    # Only the first replica writes. An existing folder of this name is from an abandoned attempt.
    with atomic_folder(folder) if dist.get_rank() == 0 else nullcontext(folder) as partial:
        learner.save(partial)
