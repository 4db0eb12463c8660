"""The kind of draft `eagle3`."""

from pathlib import Path

from draft.base import TrainedKind
from draft.drafting import Drafting
from draft.eagle3.checkpoint import Draft
from draft.eagle3.config import DraftConfig
from specroll_core.model_config import window_in
from specroll_core.sglang_models import lacks_methods
from specroll_core.target_folder import TargetFolder
from specroll_core.weight_files import read_config


class Eagle3Kind(TrainedKind):
    name, title, algorithms = "eagle3", "EAGLE3 draft", (Draft.algorithm,)
    shape, draft = DraftConfig, Draft
    adapts_steps = True

    def obstacle(self, target: TargetFolder) -> str | None:
        if lacks_methods(target.architecture, "get_embed_and_head", "set_eagle3_layers_to_capture"):
            return f"SGLang has no EAGLE3 for {target.architecture}"
        return None

    def server_args(self, drafting: Drafting, folder: Path | None) -> dict[str, object]:
        args = super().server_args(drafting, folder)
        is_written = folder and (folder / "config.json").exists()  # a dry run writes no draft
        if folder and is_written and (window := window_in(read_config(folder))):
            args["speculative_draft_window_size"] = window - 1  # SGLang counts the earlier tokens
        return args
