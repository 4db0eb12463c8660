"""What the trainer predicts of an engine's verify steps."""

import torch

from draft.capture.hf import HuggingFaceTarget
from draft.drafting import LossConfig
from tests.support.tiny import features_of


def predicted_histogram(tiny, draft, drafting, prompts, replies, new_tokens, temperature=1.0):
    """The engine stops at `new_tokens`. Its last step is exact only if `replies` go on beyond."""
    target = HuggingFaceTarget(tiny.load())
    replay, histograms = draft.replay(target, LossConfig(drafting, temperature)), []
    for prompt, reply in zip(prompts, replies, strict=True):
        features = features_of(target, target.layers_for(draft.config), prompt + reply, len(prompt))
        histograms.append(replay.accept_histogram(features, features.anchors[: new_tokens - 1]))
    return tuple(torch.tensor(histograms).sum(0).tolist())
