"""Finds every reason why a draft checkpoint would crash SGLang or have no token accepted.

It also recovers the intended config, weights and vocabulary map, as far as the tensors allow.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from draft.eagle3.config import DraftConfig
from draft.eagle3.formats import layouts, maps, sizes
from draft.eagle3.formats.findings import CONVERT, OTHER_DRAFT, Findings
from draft.eagle3.model import Eagle3
from specroll_core.errors import DraftError
from specroll_core.model_config import EMBEDDING, HEAD, context_length
from specroll_core.proposal import GATE_TENSOR
from specroll_core.target_folder import TargetFolder
from specroll_core.weight_files import map_any_format, read_config

_EXPORT_AGAIN = "Download or export the draft again."
_COMPARED_ROWS = 256
# A fine-tuned embedding keeps a far higher cosine similarity to the original than this.
_SAME_EMBEDDING = 0.9


@dataclass
class Inspection:
    """The findings about a checkpoint, and the parts of a draft that were recovered from it."""

    findings: Findings
    config: DraftConfig | None = None
    weights: dict[str, Tensor] | None = None
    """The tensors, under `Eagle3`'s names. They have no head if the draft uses the target's."""
    token_ids: Tensor | None = None
    """The target token of each row of the head, or None if the checkpoint leaves it open."""
    context: int = 0
    """The longest sequence that the draft's config allows."""
    is_tied: bool = False
    """Whether the draft's config sets `tie_word_embeddings`."""
    needs_target_weights: bool = False
    """Whether the target's head or embedding is needed to load or to check this draft."""


def _vocab_size(tensors: dict[str, Tensor], fields: dict[str, Any], findings: Findings) -> Any:
    """Returns the target's vocabulary size, from the tensors or else from the config."""
    for name in ("t2d", EMBEDDING):
        if name in tensors and tensors[name].ndim:
            size, declared_size = len(tensors[name]), fields.get("vocab_size")
            if size != declared_size:
                findings.repairable(
                    f"config.json has vocab_size {declared_size}, but {name} has {size}"
                )
            return size
    return fields.get("vocab_size")


def _check_head(tensors: dict[str, Tensor], declared: dict[str, Any], findings: Findings) -> None:
    """Reports a config that disagrees with the tensors on whether the draft has a head."""
    tied = declared.get("tie_word_embeddings")
    if HEAD in tensors and tied:
        findings.repairable("tie_word_embeddings would make SGLang discard the draft's own head")
    uses_target = tied or declared.get("draft_vocab_size", 0) is None
    if not uses_target and not tensors.keys() & {HEAD, "d2t"}:
        findings.repairable(
            f"{HEAD} is missing, and draft_vocab_size isn't null to use the target's"
        )


def _check_tensors(
    config: DraftConfig, weights: dict[str, Tensor], uses_target_head: bool, findings: Findings
) -> None:
    """Reports tensors that are missing, unknown, misshapen, quantised, not finite or all zero."""
    expected = Eagle3.shapes(config)
    for name in sorted(expected.keys() | weights.keys()):
        if name not in weights:
            if name != GATE_TENSOR and (name != HEAD or not uses_target_head):
                findings.fatal(f"{name} is missing, and SGLang would leave it unset", _EXPORT_AGAIN)
        elif name not in expected:
            findings.fatal(
                f"{name} is unknown to SGLang's EAGLE3 network, which would silently skip it",
                "Use an unquantised draft with plain Llama layers.",
            )
        elif (shape := tuple(weights[name].shape)) != expected[name]:
            findings.fatal(f"{name} has shape {shape}, not {expected[name]}", _EXPORT_AGAIN)
        elif not weights[name].is_floating_point() or weights[name].itemsize < 2:
            findings.fatal(f"{name} is {weights[name].dtype}", "Use an unquantised export.")
        elif not (extremes := torch.stack(weights[name].aminmax())).isfinite().all():
            findings.fatal(f"{name} holds NaN or infinity", "Use an earlier checkpoint.")
        elif not name.endswith(".bias") and not extremes.any():
            findings.fatal(f"{name} is all zeros", _EXPORT_AGAIN)


def _check_against_target(
    config: DraftConfig, embedding: Tensor | None, target: TargetFolder, findings: Findings
) -> None:
    """Reports sizes, aux layers, an embedding or a dtype that do not match the target."""
    target_shape = (target.vocab_size, target.hidden_size)
    if config.vocab_size != target.vocab_size:
        findings.fatal(
            f"It was made for another target, with a vocabulary of {config.vocab_size}, not "
            f"{target.vocab_size}",
            OTHER_DRAFT,
        )
    if config.target_hidden_size != target.hidden_size:
        findings.fatal(
            f"It was made for another target, or for another number of aux layers: fc.weight reads "
            f"{config.aux_count} states of hidden size {config.target_hidden_size}, and the "
            f"target's is {target.hidden_size}",
            OTHER_DRAFT,
        )
    try:
        config.captured_layers(target.depth)
    except DraftError as error:
        findings.fatal(
            str(error), f"Correct eagle_config, which names layer outputs. Or: {OTHER_DRAFT}"
        )
    if embedding is not None and embedding.shape == target_shape and not target.has_weights:
        findings.note(
            "It has an embedding, which SGLang would replace with the target's, and the target's "
            "weights are not here to compare it with",
            "Download the target, and check again.",
        )
    elif embedding is not None and embedding.shape == target_shape:
        rows = torch.linspace(0, len(embedding) - 1, _COMPARED_ROWS).long()
        similarity = cosine_similarity(
            embedding[rows].float(), target.embedding[rows].float()
        ).median()
        if not similarity > _SAME_EMBEDDING:
            findings.fatal(
                f"It was trained with an embedding that is not this target's (cosine "
                f"{similarity:.2f}), and SGLang would put the target's in its place",
                OTHER_DRAFT,
            )
    if (config.dtype == "bfloat16") != (target.dtype == "bfloat16"):  # all else is served as fp16
        findings.note(
            f"Its dtype is {config.dtype} and the target's {target.dtype}, which must agree",
            f"Start SGLang with --dtype, as specroll does. Or: {CONVERT}",
        )


def _inspect(
    raw: dict[str, Any], stored: dict[str, Tensor], target: TargetFolder | None
) -> Inspection:
    findings = Findings()
    tensors = layouts.common_names(stored, findings)
    # The config's `architectures` is not used, because many published drafts have it wrong.
    if not {"d2t", "midlayer.hidden_norm.weight"} & tensors.keys():
        findings.fatal(
            "Its tensors are not those of an EAGLE3 draft: it has no hidden_norm",
            "Give an EAGLE3 draft; a language model or an older EAGLE draft is another network.",
        )
        return Inspection(findings)
    declared = layouts.declared(raw, target.depth if target else None, findings)
    fields = sizes.measured(tensors, declared, findings)
    fields["vocab_size"] = _vocab_size(tensors, fields, findings)
    _check_head(tensors, declared, findings)
    uses_target_head = HEAD not in tensors and "d2t" not in tensors
    if uses_target_head:
        fields["draft_vocab_size"] = fields.get("draft_vocab_size") or fields["vocab_size"]
    config = DraftConfig.from_fields(fields)

    d2t, t2d = tensors.pop("d2t", None), tensors.pop("t2d", None)
    spare_embedding = None if config.has_own_embedding else tensors.pop(EMBEDDING, None)
    uses_target_head &= (
        config.draft_vocab_size == config.vocab_size and not config.has_own_embedding
    )
    if config.bias:  # SGLang starts this one at zero
        tensors.setdefault("midlayer.self_attn.o_proj.bias", torch.zeros(config.hidden_size))
    _check_tensors(config, tensors, uses_target_head, findings)
    token_ids = maps.token_ids(d2t, t2d, config.draft_vocab_size, config.vocab_size, findings)
    if target:
        _check_against_target(config, spare_embedding, target, findings)
    return Inspection(
        findings,
        config,
        tensors,
        token_ids,
        context_length(fields),
        is_tied=bool(declared.get("tie_word_embeddings")),
        needs_target_weights=uses_target_head or spare_embedding is not None,
    )


def inspect(folder: Path, target: TargetFolder | None) -> Inspection:
    """Inspects the draft in `folder`, and checks it against `target` if that is given.

    Problems become findings. `DraftError` is raised only if a checkpoint cannot be read at all.
    """
    try:
        raw, stored = read_config(folder), map_any_format(folder)
        try:
            return _inspect(raw, stored, target)
        except (TypeError, AttributeError) as error:
            raise ValueError(f"config.json has a value of the wrong type ({error})") from None
    except ValueError as error:
        raise DraftError(
            f"Cannot read the draft in {folder}: {error}. Expected an EAGLE3 draft's config.json "
            "and weights."
        ) from None
