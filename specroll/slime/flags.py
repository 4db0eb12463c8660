"""Implements `specroll slime-args`, which turns a config into flags for slime."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from rollout.tools import make_tools
from specroll.config import read_yaml
from specroll.draft_tools.check import check_pair
from specroll.errors import ConfigError
from specroll.hub import DRAFT_FILES, local_folder
from specroll.slime import settings as names
from specroll.slime.settings import HOOKS, KEY, SlimeSettings, flag, parse_settings
from specroll.task import load_function


def _hooks(settings: SlimeSettings) -> list[str]:
    hooks = [names.ROLLOUT, names.INIT, names.TRAIN_STEP]
    return [*hooks, names.GENERATE, names.LOG_PROB] if settings.shapes_turns else hooks


def slime_flags(config: Path) -> dict[str, object] | None:
    """Returns slime's flags and their values, or None if the draft does not fit the model.

    The findings of that check go to standard error.
    """
    settings = parse_settings(read_yaml(config).get(KEY))
    if not (settings.model and settings.draft.path):
        raise ConfigError(f"Set {KEY}.model and {KEY}.draft.path in {config}.")
    make_tools(map(load_function, settings.tools))
    with redirect_stdout(sys.stderr):
        if not check_pair(settings.model, settings.draft.path, "EAGLE3", None):
            return None
    engine = settings.engine
    flags: dict[str, object] = {
        "sglang_speculative_algorithm": "EAGLE3",
        "sglang_speculative_draft_model_path": local_folder(settings.draft.path, DRAFT_FILES),
        "sglang_speculative_num_steps": engine.draft_steps,
        "sglang_speculative_eagle_topk": 1,
        "sglang_speculative_num_draft_tokens": engine.draft_steps + 1,
        "sglang_max_running_requests": engine.max_running_requests,
        # A larger batch than this would run without a CUDA graph.
        "sglang_cuda_graph_max_bs_decode": engine.max_running_requests,
        "custom_config_path": config.resolve(),
    }
    if settings.rollout.boundary == "parser":
        flags["sglang_reasoning_parser"] = "qwen3"
    flags |= {hook: HOOKS[hook] for hook in _hooks(settings)}
    return {flag(name): value for name, value in flags.items()}
