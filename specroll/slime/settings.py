"""Parses the `specroll` key of slime's custom config, and tells which hooks a run uses."""

from argparse import Namespace
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveInt

from draft import OnlineSettings
from draft.base import TrainedKind
from draft.kinds import MTP, trained_kind
from rollout import RolloutSettings
from specroll.config.settings import (
    DraftingSettings,
    KindName,
    MonitorSettings,
    Section,
    validated,
)
from specroll.errors import ConfigError

KEY = "specroll"
HOOKS = {
    "rollout_function_path": "specroll.slime.generate_rollout",
    "custom_generate_function_path": "specroll.slime.generate",
    "custom_megatron_init_path": "specroll.slime.init",
    "custom_megatron_before_log_prob_hook_path": "specroll.slime.before_log_prob",
    "custom_megatron_before_train_step_hook_path": "specroll.slime.before_train_step",
}
ROLLOUT, GENERATE, INIT, LOG_PROB, TRAIN_STEP = HOOKS
FULLY_ASYNC_ROLLOUT = "specroll.slime.generate_rollout_fully_async"
"""The rollout hook's other name, since slime looks for `fully_async` in its flag's value."""
POST_PROCESS = "custom_reward_post_process_path"
POST_PROCESS_HOOK = "specroll.slime.post_process_rewards"
"""Only an agent needs this hook, since its episode may be several samples."""
_WITHOUT_ENGINES = ("debug_train_only", "load_debug_rollout_data")
_SET_BY_SLIME = {
    "samples_per_prompt": "--n-samples-per-prompt",
    "temperature": "--rollout-temperature",
    "top_p": "--rollout-top-p",
    "top_k": "--rollout-top-k",
    "stop": "--rollout-stop",
    "max_staleness": "slime's asynchronous training",
    "max_response_tokens": "--rollout-max-response-len",
    "max_context_tokens": "--rollout-max-context-len",
    "chat_template_kwargs": "--apply-chat-template-kwargs",
    "episodes_per_engine": "--sglang-server-concurrency",
    "workers": "slime's own rollout manager",
}


class SlimeDraftSettings(OnlineSettings, frozen=True):
    """The `specroll.draft` section: the starting draft and its online training."""

    kind: KindName | None = None
    """By default it follows from slime's flags."""
    path: str | None = None
    lookup: bool = True
    vocab_size: PositiveInt = 32000
    untrained: bool = False


class SlimeEngineSettings(DraftingSettings, frozen=True):
    """The `specroll.engine` section, which specroll's commands turn into SGLang flags."""

    max_running_requests: PositiveInt = 256
    adaptive_steps: bool | None = None


class RehearsalSettings(Section, frozen=True):
    """The `specroll.rehearsal` section: the layout that `slime-run --rehearse` shrinks a run to."""

    trainer_ranks: int = Field(default=1, ge=1, le=2)
    engines: int = Field(default=1, ge=1, le=4)
    iterations: int = Field(default=3, ge=3)


class Chain(Section, frozen=True):
    """The user's functions for the hook flags that specroll occupies, as dotted paths."""

    rollout_function: str | None = None
    """By default the one that slime or miles would choose, given its flags."""
    eval_function: str | None = None
    init: str | None = None
    before_log_prob: str | None = None
    before_train_step: str | None = None
    post_process_rewards: str | None = None


class SlimeSettings(Section, frozen=True):
    """All settings under the `specroll` key. docs/slime.md describes each one."""

    model: str | None = None
    engine: SlimeEngineSettings = SlimeEngineSettings()
    draft: SlimeDraftSettings = SlimeDraftSettings()
    tools: tuple[str, ...] = ()
    environment: str | None = None
    agent: str | None = None
    rollout: RolloutSettings = RolloutSettings()
    monitor: MonitorSettings = MonitorSettings()
    verify_target_every: NonNegativeInt = 10
    converter: str | None = None
    out: str | None = None
    chain: Chain = Chain()
    rehearsal: RehearsalSettings = RehearsalSettings()

    @property
    def shapes_turns(self) -> bool:
        """Whether any setting is given that needs specroll's generate function."""
        return bool(self.tools or self.environment or self.agent or self.rollout.model_fields_set)


def parse_settings(raw: Any) -> SlimeSettings:
    """Validates the value of the `specroll` key, and rejects settings that belong to slime."""
    settings = validated(SlimeSettings, {} if raw is None else raw, f" under `{KEY}`")
    if taken := sorted(settings.rollout.model_fields_set & _SET_BY_SLIME.keys()):
        raise ConfigError(f"Remove {KEY}.rollout.{taken[0]}: {_SET_BY_SLIME[taken[0]]} sets that.")
    ours = {*HOOKS.values(), FULLY_ASYNC_ROLLOUT, POST_PROCESS_HOOK}
    if recursive := [path for path in settings.chain.model_dump().values() if path in ours]:
        raise ConfigError(f"Remove {recursive[0]} from {KEY}.chain, or it would call itself.")
    return settings


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def uses(args: Namespace, hook: str) -> bool:
    """Returns whether slime's flag `hook` names specroll's function."""
    path = getattr(args, hook, None)
    return bool(path == HOOKS[hook] or (hook == ROLLOUT and path == FULLY_ASYNC_ROLLOUT))


def trained_kind_in(args: Namespace) -> TrainedKind | None:
    """Returns the kind of the engines' draft, if it is one that specroll trains and pushes."""
    return trained_kind(getattr(args, "sglang_speculative_algorithm", None))


def has_mtp(args: Namespace) -> bool:
    """Returns whether the engines speculate with the model's own MTP layers."""
    algorithm = str(getattr(args, "sglang_speculative_algorithm", None)).upper()
    draft = getattr(args, "sglang_speculative_draft_model_path", None)
    return algorithm in MTP.algorithms and draft in (None, getattr(args, "hf_checkpoint", None))


def has_engines(args: Namespace) -> bool:
    """Returns whether slime starts engines. If not, it doesn't even parse SGLang's flags."""
    return not any(getattr(args, name, None) for name in _WITHOUT_ENGINES)


def trains_draft(args: Namespace, settings: SlimeSettings) -> bool:
    return bool(trained_kind_in(args) and uses(args, TRAIN_STEP) and settings.draft.time_share > 0)


def constrains(args: Namespace, settings: SlimeSettings) -> bool:
    """Returns whether specroll's generate function runs, called by slime or by the user's own."""
    return uses(args, GENERATE) or (settings.shapes_turns and bool(getattr(args, GENERATE, None)))
