"""Recovers a checkpoint's vocabulary map from `d2t` and `t2d`, and reports faults in them."""

import torch
from torch import Tensor

from draft.eagle3.formats.findings import Findings

_RULE = "target id = draft id + d2t[draft id]"
_EXPORT_AGAIN = "Export the draft again, with the map that it was trained with."


def _looks_absolute(d2t: Tensor, target_size: int) -> bool:
    """Returns whether `d2t` seems to hold target ids in place of offsets.

    Offsets repeat wherever two ids are neighbours, as thousands are in any real vocabulary.
    """
    if d2t.min() < 0 or d2t.max() >= target_size or len(d2t.unique()) < max(2, len(d2t)):
        return False
    gaps, ids = d2t.diff().unique(), d2t + torch.arange(len(d2t))
    if ids.max() >= target_size or len(ids.unique()) < len(ids):
        return True
    return bool(gaps[0] == 1 or (gaps[0] > 0 and len(gaps) > 1))


def _without_d2t(
    t2d_ids: Tensor | None, size: int, target_size: int, findings: Findings
) -> Tensor | None:
    """Returns the map of a checkpoint that lacks `d2t`: the identity, the ids in `t2d`, or None."""
    if size == target_size:
        return torch.arange(size)
    problem = "d2t is missing, so SGLang would treat draft ids as target ids"
    if t2d_ids is not None and len(t2d_ids) == size:
        findings.repairable(problem)
        return t2d_ids
    findings.fatal(problem, _EXPORT_AGAIN)
    return None


def token_ids(
    d2t: Tensor | None, t2d: Tensor | None, size: int, target_size: int, findings: Findings
) -> Tensor | None:
    """Returns the target token of each of the head's `size` rows.

    If the checkpoint does not determine them, adds a fatal finding and returns None.
    """
    t2d_ids = None if t2d is None else t2d.flatten().nonzero()[:, 0]
    if d2t is None:
        return _without_d2t(t2d_ids, size, target_size, findings)
    if d2t.is_floating_point() or d2t.dtype == torch.bool or d2t.shape != (size,):
        found = f"{d2t.dtype} of shape {tuple(d2t.shape)}"
        findings.fatal(f"d2t is {found}, not an integer for each of {size} rows", _EXPORT_AGAIN)
        return None
    d2t = d2t.long()
    ids = d2t + torch.arange(size)
    if t2d_ids is not None and t2d_ids.equal(ids.sort().values):
        return ids
    absolute = f"d2t holds absolute ids, but must hold offsets: {_RULE}"
    if t2d_ids is not None and t2d_ids.equal(d2t.sort().values):
        findings.repairable(absolute)
        return d2t
    known_faults = len(findings.items)
    if _looks_absolute(d2t, target_size):
        findings.fatal(absolute, "Subtract `torch.arange(len(d2t))` from it.")
    if outside := int(((ids < 0) | (ids >= target_size)).sum()):
        problem = f"d2t leads {outside} ids out of the range of the target's {target_size}"
        findings.fatal(problem, f"It must hold offsets: {_RULE}.")
    if repeats := size - len(ids.unique()):
        findings.fatal(f"d2t has {repeats} duplicate target tokens", _EXPORT_AGAIN)
    if t2d_ids is not None and not d2t.any() and len(t2d_ids) == target_size:
        findings.fatal("d2t and t2d were never set: all zeros and all ones", _EXPORT_AGAIN)
    elif t2d_ids is not None:
        findings.fatal("d2t and t2d name different tokens, so one of them is stale", _EXPORT_AGAIN)
    return ids if len(findings.items) == known_faults else None
