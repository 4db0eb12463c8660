"""The probe as the trainer's own copy of the draft predicts it."""

from collections.abc import Sequence

from draft import Draft
from draft.objective import Recipe, objective_of
from draft.target import HuggingFaceTarget
from sglang_bridge.counts import AcceptCounts
from sglang_bridge.probe import probe_counts
from specroll.distilling import Episode, read_features
from specroll.packing import Packer


def expected_counts(
    target: HuggingFaceTarget,
    packer: Packer,
    draft: Draft,
    steps: int,
    prompts: Sequence[Sequence[int]],
    replies: Sequence[Sequence[int]],
) -> AcceptCounts:
    """Along an engine's own replies, so a grammar or rounding cannot lead the two apart."""
    episodes = [
        Episode.unconstrained([*prompt, *reply], len(prompt))
        for prompt, reply in zip(prompts, replies, strict=True)
    ]
    objective = objective_of(draft, target, Recipe(steps, temperature=1.0))
    verify_steps = sum(
        len(objective.expected_accepts(features, len(features.sampled)))
        for features in read_features(target, packer, target.layers_for(draft.config), episodes)
        if len(features.anchors)
    )
    return probe_counts(map(len, replies), verify_steps)
