"""The kind of draft `eagle3`."""

from draft.base import TrainedKind
from draft.eagle3.checkpoint import Draft
from draft.eagle3.config import DraftConfig
from specroll_core.sglang_models import lacks_methods
from specroll_core.target_folder import TargetFolder


class Eagle3Kind(TrainedKind):
    name, title, algorithms = "eagle3", "EAGLE3 draft", (Draft.algorithm,)
    shape, draft = DraftConfig, Draft
    adapts_steps = True

    def obstacle(self, target: TargetFolder) -> str | None:
        if lacks_methods(target.architecture, "get_embed_and_head", "set_eagle3_layers_to_capture"):
            return f"SGLang has no EAGLE3 for {target.architecture}"
        return None
