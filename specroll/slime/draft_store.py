"""Drafts on disk: the one that engines start from, and those beside slime's checkpoints."""

from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path

from draft import Draft, OnlineDraft
from draft.atomic import atomic_folder
from specroll.hub import DRAFT_FILES, local_folder


def launch_draft(args: Namespace) -> Draft:
    folder = local_folder(args.sglang_speculative_draft_model_path, DRAFT_FILES)
    return Draft.load(folder, local_folder(args.hf_checkpoint))


def _checkpoint_iteration(args: Namespace) -> int | None:
    if getattr(args, "finetune", False) or not args.load:
        return None
    if (chosen := getattr(args, "ckpt_step", None)) is not None:
        return int(chosen)
    latest = Path(args.load, "latest_checkpointed_iteration.txt")
    text = latest.read_text().strip() if latest.is_file() else ""
    return int(text) if text.isdecimal() else None


def resume_folder(args: Namespace) -> Path | None:
    """The newest draft that is not later than the checkpoint from which slime goes on."""
    if (iteration := _checkpoint_iteration(args)) is None:
        return None
    saved = Path(args.load, "specroll").glob(f"draft_{'[0-9]' * 7}")
    return max((f for f in saved if int(f.name[-7:]) <= iteration), default=None)


def is_saved_after(args: Namespace, rollout_id: int) -> bool:
    """slime saves at its interval, at the end of an epoch if it counts those, and at the end."""
    if not (args.save and args.save_interval):
        return False
    epoch = args.num_rollout // (getattr(args, "num_epoch", None) or 1)
    return any((rollout_id + 1) % period == 0 for period in (args.save_interval, max(1, epoch)))


def save_draft(args: Namespace, rollout_id: int, online: OnlineDraft, *, is_first: bool) -> None:
    """Collective over the draft's replicas. A folder gets its name only once it is whole."""
    folder = Path(args.save, "specroll", f"draft_{rollout_id:07d}")
    # Only the first replica writes. A folder of this name is from a run that slime has left.
    with atomic_folder(folder) if is_first else nullcontext(folder) as partial:
        online.save(partial)
