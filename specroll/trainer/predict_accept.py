"""Predicts an engine's accept counts from the trainer's copy of the draft."""

from collections.abc import Sequence
from dataclasses import replace

from draft.accept import GREEDY, RULES
from draft.base import BaseDraft, TargetWeights
from draft.drafting import Drafting, LossConfig
from draft.features import Features
from draft.kinds import trained_kind
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.protocol import Handshake
from specroll.trainer.distill import DistillSample


def probe_episodes(
    prompts: Sequence[Sequence[int]], replies: Sequence[Sequence[int]]
) -> list[DistillSample]:
    """Builds the probe's sequences from an engine's actual replies.

    Predicted and measured accept length then refer to the same tokens. Decoding again in the
    trainer could give different ones, because of a grammar or of rounding.
    """
    return [
        DistillSample.unconstrained([*prompt, *reply], len(prompt))
        for prompt, reply in zip(prompts, replies, strict=True)
    ]


def drafting_of(engine: Handshake) -> Drafting | None:
    """Returns how an engine runs its draft, or None if it has none of a kind that is trained."""
    draft = engine.draft
    if draft is None or not trained_kind(draft.algorithm):
        return None
    rule = RULES[draft.rule]
    return Drafting(draft.steps, draft.topk, draft.tokens, rule, draft.lookup, draft.blocks)


def predicted_counts(
    sequences: Sequence[Features],
    target: TargetWeights,
    draft: BaseDraft,
    drafting: Drafting,
    temperature: float | None = None,
) -> AcceptCounts:
    """Returns the verify steps and accepted tokens that `draft` should give on `sequences`.

    They were sampled at `temperature`, and at 0 every draft is greedy. With none they are a
    probe's, for which the network drafts greedily and alone.
    """
    if temperature is None:
        drafting = replace(drafting, lookup=False)
    if not temperature:
        drafting = replace(drafting, rule=GREEDY)
    replay = draft.replay(target, LossConfig(drafting, temperature or 1.0))
    drafted = [features for features in sequences if len(features.anchors)]
    verify_steps = round(sum(sum(replay.accept_histogram(f, f.anchors)) for f in drafted))
    # Each anchor stands for a token that a verify step emitted.
    return AcceptCounts(verify_steps, sum(len(f.anchors) for f in drafted) - verify_steps)
