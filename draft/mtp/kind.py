"""The kind of draft `mtp`. The policy's trainer trains these layers, if anything does."""

from draft.base import DraftKind
from specroll_core.target_folder import TargetFolder


class MtpKind(DraftKind):
    name, title, weights = "mtp", "MTP draft", "in_target"
    algorithms = ("EAGLE", "NEXTN")
    adapts_steps = True

    def obstacle(self, target: TargetFolder) -> str | None:
        return None if target.has_mtp else "the model's checkpoint has no MTP layers"
