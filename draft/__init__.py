"""Drafts: their kinds, checkpoints and vocabulary maps, feature capture and training."""

from draft.capture.megatron import MegatronTarget
from draft.eagle3.checkpoint import Draft
from draft.features import Features
from draft.training.online import OnlineDraft, OnlineSettings
from specroll_core.errors import DraftError
from specroll_core.masks import TokenMasks
from specroll_core.vocab import VocabMap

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
