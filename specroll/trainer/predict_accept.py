"""Predicts an engine's accept counts from the trainer's copy of the draft."""

from collections.abc import Sequence

from draft import Draft, Features
from draft.capture.hf import TargetWeights
from draft.eagle3.loss import LossConfig, objective_of
from sglang_bridge.counts import AcceptCounts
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


def predicted_counts(
    sequences: Sequence[Features], target: TargetWeights, draft: Draft, steps: int
) -> AcceptCounts:
    """Returns the verify steps and accepted tokens that `draft` should give on `sequences`."""
    objective = objective_of(draft, target, LossConfig(steps, temperature=1.0))
    drafted = [features for features in sequences if len(features.anchors)]
    verify_steps = sum(len(objective.expected_accepts(f, len(f.sampled))) for f in drafted)
    # Each anchor stands for a token that a verify step emitted.
    return AcceptCounts(verify_steps, sum(len(f.anchors) for f in drafted) - verify_steps)
