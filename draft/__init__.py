"""The EAGLE3 draft: model, vocabulary map, checkpoints, feature capture and training."""

from draft.capture.megatron import MegatronTarget
from draft.checkpoint import Draft
from draft.errors import DraftError
from draft.features import Features
from draft.masks import TokenMasks
from draft.training.online import OnlineDraft, OnlineSettings
from draft.vocab import VocabMap

__all__ = [
    "Draft",
    "DraftError",
    "Features",
    "MegatronTarget",
    "OnlineDraft",
    "OnlineSettings",
    "TokenMasks",
    "VocabMap",
]
