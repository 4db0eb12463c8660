"""Turns settings into slime's flags, and implements `specroll slime-args`."""

import re
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path

from rollout.tools.tool import make_tools
from specroll.config.files import read_yaml
from specroll.console import note
from specroll.draft_tools.check import check_pair
from specroll.errors import ConfigError
from specroll.hub import CONFIG_ONLY, DRAFT_FILES, local_folder
from specroll.model_support import refuse_own_code, served_dtype
from specroll.slime import settings as names
from specroll.slime.settings import HOOKS, KEY, SlimeSettings, flag, parse_settings
from specroll.task import tools_named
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


def _shell_word(value: object) -> str:
    """Quotes a value only where a shell needs it, since `$(...)` passes quote marks on."""
    text = str(value)
    if not re.search(r"[^\w@%+=:,./\x80-\U0010ffff-]", text):
        return text
    note(f"Warning: {text} needs quotes, which $(...) does not remove. Use `specroll slime-run`.")
    return shlex.quote(text)


def slime_flags(config: Path) -> list[str] | None:
    """Returns a line for each of slime's flags, or None if the draft does not fit the model.

    The findings of that check go to standard error, as does whatever the tools' modules print.
    """
    settings = parse_settings(read_yaml(config, {KEY: SlimeSettings}).get(KEY))
    model, path, draft = settings.model, settings.draft.path, None
    with redirect_stdout(sys.stderr):
        make_tools(tools_named(settings.tools))
        if settings.draft.kind in (None, "eagle3"):
            if not (model and path):
                raise ConfigError(
                    f"Set {KEY}.model and {KEY}.draft.path in {config}, or use `slime-run`."
                )
            if not check_pair(model, path, "EAGLE3", None):
                return None
            draft = local_folder(path, DRAFT_FILES)
            refuse_own_code(draft)
    flags = engine_flags(settings, model, draft)
    flags["custom_config_path"] = config.resolve()
    flags |= {hook: HOOKS[hook] for hook in hooks_for(settings)}
    return [
        flag(name) if value is True else f"{flag(name)} {_shell_word(value)}"
        for name, value in flags.items()
    ]
