"""Saves a slime run that an alarm stops, beside slime's own checkpoints and never over one.

Only a train-step hook has the model and the optimizer, so it is the trainer that ends the run.
"""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from specroll.slime import framework
from specroll.slime.draft_store import is_ever_saved, is_saved_after, save_draft
from specroll.trainer.draft_learner import DraftLearner


def needs_saving_after(args: Namespace, rollout_id: int) -> bool:
    """Returns whether a stop after this iteration would lose steps that this actor can save."""
    if not (is_ever_saved(args) and framework.checkpoint_writer(args)):
        return False
    if getattr(args, "release_train", False) or rollout_id == args.num_rollout - 1:
        return False
    # An asynchronous save is complete only once the trainer has waited for it.
    return bool(getattr(args, "async_save", False)) or not is_saved_after(args, rollout_id)


@contextmanager
def _saving_aside(args: Namespace) -> Iterator[Path]:
    """Makes slime's and Megatron's saves in the block go to a folder of their own, at once."""
    given = args.save, getattr(args, "async_save", False)
    folder = Path(args.save, "specroll", "stopped")
    args.save, args.async_save = str(folder), False
    try:
        yield folder
    finally:
        args.save, args.async_save = given


def save_position(args: Namespace, data_source: Any, rollout_id: int) -> None:
    """Saves the position in the prompts, for each iteration that the trainer may save."""
    if hasattr(data_source, "save") and not framework.outlives_trainer(args):
        with _saving_aside(args):
            for iteration in range(max(0, rollout_id - 2), rollout_id + 1):
                data_source.save(iteration)


def save_trainer(
    args: Namespace, iteration: int, state: Sequence[Any], learner: DraftLearner | None
) -> Path:
    """Saves the draft and `state`: model, optimizer and scheduler. All ranks must call this."""
    if getattr(args, "async_save", False):
        from megatron.training.async_utils import maybe_finalize_async_save

        maybe_finalize_async_save(blocking=True)
    write = framework.checkpoint_writer(args)
    assert write
    with _saving_aside(args) as folder:
        write(iteration, *state, num_floating_point_operations_so_far=0)
        if learner:
            save_draft(args, iteration, learner)
    return folder
