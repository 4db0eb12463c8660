"""Runs `specroll push`, which syncs checkpoints into running engines and verifies them."""

import asyncio
import logging
from collections.abc import Sequence

from draft import Draft
from sglang_bridge.client import distinct_urls
from specroll import ConfigError
from specroll.hub import DRAFT_FILES, local_folder
from weight_sync import EngineReport, SyncError, WeightSync


def _line(report: EngineReport, has_draft: bool) -> str:
    line = f"{report.url} {report.verdict}"
    if report.transport and report.serving:
        line += f" (by {report.transport}, paused for {report.pause_s:.2f} s)"
    elif report.serving and report.had_stale_cache:
        line += " (it already had these weights, and an earlier target's prefix cache is now "
        line += "flushed)"
    elif report.serving:
        line += " (it already had these weights)"
    if report.serving and report.synced_draft and not has_draft:
        line += ", MTP layers included"
    return f"{line}: {report.problem}" if report.problem else line


def push_checkpoints(urls: Sequence[str], model: str | None, draft: str | None) -> bool:
    """Pushes the checkpoints, prints a verdict per engine, and returns whether none failed."""
    if model is None and draft is None:
        raise ConfigError("There is nothing to push. Give --model, --draft or both.")
    weights = WeightSync(distinct_urls(urls, ConfigError))
    target = local_folder(model) if model is not None else None
    loaded = Draft.load(local_folder(draft, DRAFT_FILES), target) if draft is not None else None
    logging.getLogger("weight_sync").setLevel(logging.ERROR)  # the verdicts repeat its warnings
    try:
        reports: Sequence[EngineReport] = asyncio.run(weights.sync(target=target, draft=loaded))
    except SyncError as error:
        if not (reports := error.reports):
            raise
    print("\n".join(_line(report, loaded is not None) for report in reports))
    return all(report.serving for report in reports)
