"""Implements `specroll check` and `specroll draft convert`."""

from pathlib import Path
from typing import Any

from draft.eagle3.checkpoint import draft_from_inspection
from draft.eagle3.formats.findings import CONVERT, OTHER_DRAFT, Findings, Severity
from draft.eagle3.formats.inspection import Inspection, inspect
from draft.eagle3.kind import Eagle3Kind
from sglang_bridge import versions
from specroll.hub import CONFIG_ONLY, DRAFT_FILES, TOKENIZER_FILES, local_folder
from specroll.model_support import describe, obstacle_to_loading, other_kinds
from specroll.storage.run_dir import check_unused, claimed
from specroll_core.target_folder import TargetFolder
from specroll_core.weight_files import read_config

_LABELS = {Severity.FATAL: "error", Severity.REPAIRABLE: "error", Severity.NOTE: "note"}


def _check_context(findings: Findings, draft: int, target: int, rollouts: int | None) -> None:
    """Adds findings about the context lengths of the draft, the target and the rollouts."""
    if rollouts and rollouts > target:
        findings.fatal(
            f"The target's context is {target} tokens, shorter than the rollouts' {rollouts}",
            "Shorten the rollouts, or extend the target's RoPE.",
        )
    if draft >= target:
        return
    problem = f"The draft's context is {draft} tokens (max_position_embeddings)"
    untrained = "It may then accept less beyond that length, until it is trained there."
    if rollouts and rollouts > draft:
        findings.fatal(
            f"{problem}, shorter than the rollouts' {rollouts}", f"{CONVERT} {untrained}"
        )
        return
    problem += f", and SGLang will not start with the target's {target}"
    if rollouts:
        findings.note(problem, f"Start it with --context-length {draft}.")
    else:
        findings.fatal(
            problem, f"Start it with --context-length {draft} and give --max-length. Or: {CONVERT}"
        )


def _check_installed_sglang(found: Inspection) -> None:
    if found.config and found.config.norm_before_fc and not versions.installed().has_norm_before_fc:
        found.findings.fatal(
            "It has norm_before_fc, which this SGLang would silently ignore",
            "Use SGLang 0.5.17 or later.",
        )


def _check_loading(findings: Findings, config: dict[str, Any]) -> None:
    is_explained = findings.of(Severity.FATAL, Severity.REPAIRABLE)
    if not is_explained and (obstacle := obstacle_to_loading(config)):
        findings.fatal(f"An engine cannot load its config.json: {obstacle}", OTHER_DRAFT)


def _show(findings: Findings, *severities: Severity) -> None:
    for finding in findings.of(*severities):
        print(f"{_LABELS[finding.severity]}: {finding.problem}.\n  fix: {finding.fix}")


def check_model(model: str) -> None:
    """Prints which drafts, call format and verification a model gets."""
    print("\n".join(describe(local_folder(model, TOKENIZER_FILES))))


def check_pair(model: str, draft: str, algorithm: str, max_length: int | None) -> bool:
    """Checks a target and a draft, prints the findings, and returns whether they work unchanged."""
    target = TargetFolder(local_folder(model, CONFIG_ONLY))
    folder = local_folder(draft, DRAFT_FILES)
    found = inspect(folder, target)
    findings = found.findings
    if obstacle := Eagle3Kind().obstacle(target):
        findings.fatal(f"{obstacle}, so an engine would die with any draft", other_kinds(target))
    if found.config:
        if algorithm.upper() != "EAGLE3":
            findings.fatal(
                f"Under the algorithm {algorithm}, an EAGLE3 draft would accept almost nothing",
                "Use --speculative-algorithm EAGLE3.",
            )
        _check_context(findings, found.context, target.context, max_length)
        _check_installed_sglang(found)
        _check_loading(findings, read_config(folder))
    _show(findings, Severity.FATAL, Severity.REPAIRABLE)
    _show(findings, Severity.NOTE)
    if not found.config or findings.of(Severity.FATAL, Severity.REPAIRABLE):
        return False
    layers = found.config.captured_layers(target.depth)
    print(
        f"ok: an EAGLE3 draft with {found.config.draft_vocab_size} of the target's "
        f"{target.vocab_size} tokens, which reads the inputs of layers {layers}."
    )
    return True


def convert_draft(source: str, model: str, out: Path) -> bool:
    """Writes a draft to `out` in the format that SGLang loads, and returns whether it could.

    It prints what was repaired, or why nothing was written.
    """
    check_unused(out)
    folder = local_folder(source, DRAFT_FILES)
    target = TargetFolder(local_folder(model, CONFIG_ONLY))
    found = inspect(folder, target)
    if found.needs_target_weights:
        target = TargetFolder(local_folder(model))
        found = inspect(folder, target)
    _check_installed_sglang(found)
    if found.findings.of(Severity.FATAL):
        _show(found.findings, Severity.FATAL)
        return False
    draft = draft_from_inspection(found, folder, target)
    with claimed(out):
        draft.save(out)
    for finding in found.findings.of(Severity.REPAIRABLE):
        print(f"repaired: {finding.problem}.")
    if found.config and draft.config.max_position_embeddings > found.config.max_position_embeddings:
        print(f"note: its context was {found.context} tokens. Beyond that it is untrained.")
    print(f"Wrote {out}.")
    return True
