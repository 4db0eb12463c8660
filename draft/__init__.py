"""The EAGLE3 draft: model, vocabulary map, checkpoints, feature capture and training."""

from draft.checkpoint import Draft
from draft.errors import DraftError
from draft.vocab import VocabMap

__all__ = ["Draft", "DraftError", "VocabMap"]
