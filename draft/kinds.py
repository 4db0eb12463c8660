"""The table of the kinds of draft. A new kind is a folder that fills in `draft.base`."""

from draft.base import DraftKind, TrainedKind
from draft.eagle3.kind import Eagle3Kind
from draft.mtp.kind import MtpKind


class NoDraft(DraftKind):
    name, title, weights = "none", "No draft", "none"


DEFAULT, MTP, NONE = Eagle3Kind(), MtpKind(), NoDraft()
KINDS: dict[str, DraftKind] = {kind.name: kind for kind in (DEFAULT, MTP, NONE)}


def trained_kind(algorithm: str | None) -> TrainedKind | None:
    """Returns the kind that specroll trains for this algorithm of SGLang's, if there is one."""
    for kind in KINDS.values():
        if isinstance(kind, TrainedKind) and str(algorithm).upper() in kind.algorithms:
            return kind
    return None


def kind_to_train(name: str | None) -> TrainedKind:
    """Returns the kind with this name if it is trained, and otherwise the default."""
    kind = KINDS.get(name or DEFAULT.name)
    return kind if isinstance(kind, TrainedKind) else DEFAULT
