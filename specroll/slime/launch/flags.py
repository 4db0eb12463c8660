"""Turns settings into slime's flags."""

from pathlib import Path

from specroll.hub import CONFIG_ONLY, local_folder
from specroll.model_support import served_dtype
from specroll.slime import settings as names
from specroll.slime.settings import SlimeSettings
from specroll_core.target_folder import TargetFolder

DTYPE = "sglang_dtype"


def hooks_for(settings: SlimeSettings) -> list[str]:
    """Returns the hook flags that these settings need."""
    hooks = [names.ROLLOUT, names.INIT, names.TRAIN_STEP]
    return [*hooks, names.GENERATE, names.LOG_PROB] if settings.shapes_turns else hooks


def engine_flags(
    settings: SlimeSettings, target: str | None, draft: Path | None
) -> dict[str, object]:
    """Returns the flags for engines with an EAGLE3 `draft`, or else with the settings' kind."""
    engine = settings.engine
    flags: dict[str, object] = {}
    if settings.rollout.boundary == "parser":
        flags["sglang_reasoning_parser"] = "qwen3"
    if settings.draft.kind == "none":
        return flags
    model: dict[str, object] = {"sglang_speculative_algorithm": "EAGLE3" if draft else "EAGLE"}
    if target and draft:
        engine.require_sglang_support()
        model["sglang_speculative_draft_model_path"] = draft
        model["sglang_speculative_draft_model_quantization"] = "unquant"  # and not the target's
        # Left to SGLang, target and draft each get a dtype of their own, and the engine dies.
        model[DTYPE] = served_dtype(TargetFolder(local_folder(target, CONFIG_ONLY)))
    drafting: dict[str, object] = {
        "sglang_speculative_num_steps": engine.draft_steps,
        "sglang_speculative_eagle_topk": engine.draft_topk,
        "sglang_speculative_num_draft_tokens": engine.drafting.verified_tokens,
        "sglang_max_running_requests": engine.max_running_requests,
        # A larger batch than this would run without a CUDA graph.
        "sglang_cuda_graph_max_bs_decode": engine.max_running_requests,
    }
    if engine.rejection_sampling:
        drafting["sglang_speculative_use_rejection_sampling"] = True
    return model | drafting | flags
