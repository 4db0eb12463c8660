"""The schema of a run's settings.

docs/configuration.md describes each setting.
"""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    NonNegativeInt,
    PositiveInt,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from draft import DraftError, OnlineSettings
from draft.accept import rule_for
from draft.base import DraftKind
from draft.drafting import Drafting
from draft.kinds import DEFAULT, KINDS, NONE
from rollout import Prompt, RolloutSettings
from rollout.data.prompt_files import Prompts, RowKeys
from rollout.settings import EvaluationSettings
from sglang_bridge import versions
from sglang_bridge.adaptive_steps import DEFAULT_DEPTH, FIXING_THE_STEPS
from sglang_bridge.launch.spec import LAUNCHER_FLAGS, TP_FLAGS, find_flag
from sglang_bridge.lossy_flags import flags_allow_rejection, lossy_flag, lossy_variable
from sglang_bridge.secrets import masked, secret_in
from specroll.config.files import (
    absolute_paths,
    describe_problem,
    read_with_bases,
    with_assignments,
)
from specroll.errors import ConfigError
from specroll.user_code import rows_named
from specroll_core.model_names import split_revision
from weight_sync.report import TransportName

LearningRate = Annotated[float, Field(gt=0, allow_inf_nan=False)]
EVALUATION_NAME = r"^[\w-]+$"

# Under DP attention, buffers that are sized in tokens might not hold a deeper chain.
_LIMITING_DEPTH = [
    f"--{name.replace('_', '-')}"
    for name in (
        *FIXING_THE_STEPS,
        "enable_dp_attention",
        "attn_dp_size",
        "speculative_adaptive_config",
    )
]
# The API keys are secrets, which would be written to the run folder and to wandb.
_RESERVED_FLAGS = (*LAUNCHER_FLAGS, *TP_FLAGS, "--api-key", "--admin-api-key")


def _known_kind(name: str) -> str:
    if name not in KINDS:
        raise ValueError(f"{name!r} is not one of {', '.join(KINDS)}")
    return name


KindName = Annotated[str, AfterValidator(_known_kind)]


class Section(BaseModel, extra="forbid", frozen=True, hide_input_in_errors=True):
    """An immutable group of settings that rejects unknown keys, and secrets."""

    @model_validator(mode="after")
    def _reject_secrets(self) -> Self:
        for name, value in self:
            words = value if isinstance(value, tuple) else [value]
            if kind := secret_in(" ".join(word for word in words if isinstance(word, str))):
                raise ValueError(
                    f"`{name}` seems to hold {kind}, which would put a secret into the run folder "
                    "and wandb. Give it in an environment variable"
                )
        return self

    def to_yaml(self) -> str:
        """Returns all settings, defaults included, as YAML."""
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


Settings = TypeVar("Settings", bound=BaseModel)


class DataSettings(Section, frozen=True):
    """The `data` section: the prompt file, the keys of its rows, and the prompts per iteration."""

    prompts: str | None = None
    input_key: str | None = None
    label_key: str | None = "label"
    metadata_key: str = "metadata"
    tool_key: str = "tools"
    prompts_per_step: PositiveInt = 8

    def _keys(self, labels_optional: bool) -> RowKeys:
        names = (self.input_key, self.label_key, self.metadata_key, self.tool_key)
        return RowKeys(*names, labels_optional and self.label_key == "label")

    def read(self, path: str | Path, *, labels_optional: bool = False) -> list[Prompt]:
        """Reads the prompts in `path`, which is a file or `file.py:function`, with these keys.

        `labels_optional` allows rows without a label, unless `label_key` names another key.
        """
        keys = self._keys(labels_optional)
        return keys.prompts(str(path), lambda source: rows_named(source, self.input_key))

    def as_prompts(self, given: Prompts) -> list[Prompt]:
        """Reads a script's texts, rows or dict of columns with these keys."""
        return self._keys(labels_optional=True).given(given)


class TaskSettings(Section, frozen=True):
    """The `task` section: its functions, each as `file.py:name` or `module:name`."""

    tools: tuple[str, ...] = ()
    reward: str | None = None
    environment: str | None = None
    group_reward: str | None = None
    agent: str | None = None


class EvalSettings(Section, frozen=True):
    """The `eval` section: the held-out prompts of `specroll train`, by name, and their settings."""

    prompts: dict[Annotated[str, Field(pattern=EVALUATION_NAME)], str] = {}
    every: PositiveInt = 10
    rollout: dict[str, Any] = {}
    """The `rollout` settings that differ from training's."""

    @field_validator("prompts", mode="before")
    @classmethod
    def _names_a_lone_file(cls, given: Any) -> Any:
        return {"eval": given} if isinstance(given, str) else given or {}


class DraftingSettings(Section, frozen=True):
    """The settings of an `engine` section that say what is drafted, and how it is accepted."""

    draft_steps: PositiveInt = 3
    draft_topk: PositiveInt = 1
    draft_tokens: PositiveInt | None = None
    rejection_sampling: bool | None = None
    """By default it is on for a chain, where SGLang allows it."""
    reproducible: bool = False

    def drafting(self, kind: DraftKind, *, lookup: bool, may_sample: bool = True) -> Drafting:
        """Returns how engines started from here draft. Their flags say if they `may_sample`."""
        is_hooked = kind.takes_proposals and versions.takes_proposals()
        is_chain, samples = self.draft_topk == 1, self.rejection_sampling
        couples = self.reproducible or not is_chain
        if samples is None:
            samples = is_hooked and may_sample and not couples
        rule = rule_for(samples, couples=couples and is_hooked)
        shape = (self.draft_steps, self.draft_topk, self.draft_tokens)
        return Drafting(*shape, rule, lookup and is_hooked and is_chain)

    @model_validator(mode="after")
    def _reject_impossible_drafting(self) -> Self:
        if self.reproducible and self.rejection_sampling:
            raise ValueError(
                "what rejection sampling emits depends on the draft; remove "
                "engine.rejection_sampling, or turn engine.reproducible off"
            )
        try:
            self.drafting(NONE, lookup=False)
        except DraftError as error:
            raise ValueError(str(error).removesuffix(".")) from None
        return self

    def require_sglang_support(self) -> None:
        """Raises `ConfigError` if the installed SGLang cannot run a separate draft this way."""
        if self.rejection_sampling and not versions.takes_proposals():
            raise ConfigError(
                "engine.rejection_sampling needs SGLang 0.5.21 for a draft with a vocabulary of "
                "its own. Install that version or a later one, or remove the setting."
            )


class EngineSettings(DraftingSettings, frozen=True, coerce_numbers_to_str=True):
    """The `engine` section: how SGLang engines are launched."""

    count: PositiveInt = 1
    device: Literal["auto", "cpu", "cuda"] = "auto"
    tensor_parallel: PositiveInt = 1
    adaptive_steps: bool = True
    offload: bool = False
    ray_address: str | None = None
    listen: Literal["loopback", "node"] = "loopback"
    flags: tuple[str, ...] = ()

    @field_validator("flags")
    @classmethod
    def _reject_reserved_flags(cls, flags: tuple[str, ...]) -> tuple[str, ...]:
        if flag := find_flag(flags, _RESERVED_FLAGS):
            raise ValueError(f"{flag} is specroll's to set; remove it")
        # SGLang takes any unambiguous start of a flag.
        others = (word for word in flags if word.partition("=")[0] != "--ssl-keyfile")
        if flag := find_flag(others, ["--ssl-keyfile-password"]):
            raise ValueError(f"{flag} would put a secret into the run folder and wandb")
        return flags


class SyncSettings(Section, frozen=True):
    """The `sync` section: how weights are sent to the engines."""

    transport: TransportName | None = None
    bucket_mb: PositiveInt = 256
    deadline_s: float = Field(default=300, gt=0, allow_inf_nan=False)
    converter: str | None = None
    delta: bool = False
    keep_staged: bool = True


class DraftSettings(OnlineSettings, frozen=True):
    """The `draft` section: the starting draft, its distillation and its online training."""

    kind: KindName = DEFAULT.name
    path: str | None = None
    lookup: bool = True
    vocab_size: PositiveInt = 32000
    distill_episodes: NonNegativeInt | None = None
    distill_updates: NonNegativeInt | None = None
    distill_learning_rate: LearningRate = 5e-4
    train_during_rollout: bool = False

    @property
    def starts_untrained(self) -> bool:
        """Whether a run has no draft to start from, and is not asked to distil one."""
        sizes = (self.distill_episodes, self.distill_updates)
        return not self.path and (0 in sizes or not any(sizes))

    @property
    def episodes_to_distill(self) -> int:
        return self.distill_episodes or 1024

    @property
    def updates_to_distill(self) -> int:
        return self.distill_updates or 2000

    @model_validator(mode="after")
    def _reject_needless_path(self) -> Self:
        if KINDS[self.kind].weights == "in_target" and self.path:
            raise ValueError("MTP layers come with the model; remove draft.path")
        return self


class MonitorSettings(Section, frozen=True):
    """The `monitor` section: the size of the probe, and whether an alarm stops the run."""

    on_alarm: Literal["auto", "warn", "stop"] = "auto"
    """`auto` stops the run for wrong samples, and only warns of other faults."""
    probe_every: PositiveInt | None = None
    probe_prompts: PositiveInt = 4
    probe_tokens: int = Field(default=32, ge=12)
    probe_context: PositiveInt = 2048
    probe_with_grammar: bool = True
    max_logprob_gap: float | None = Field(default=None, gt=0)


class TrainSettings(Section, frozen=True):
    """The `train` section: the policy's learning rate, what is trained, and in which batches."""

    learning_rate: LearningRate = 1e-6
    micro_batch: PositiveInt = 8
    max_tokens_per_gpu: PositiveInt = 16384
    """The most tokens in a micro-batch, with padding. A longer episode is one by itself."""
    fsdp_dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """What the policy computes in under torchrun. `auto` is bfloat16 on GPUs."""
    share_prefixes: bool = False
    gradient_checkpointing: bool = False
    """Recomputes each layer in the backward pass, which saves memory and takes longer."""
    only_train: tuple[str, ...] = ()
    """Regular expressions for the names of the parameters to train. With none, all are trained."""

    @field_validator("only_train")
    @classmethod
    def _compile_patterns(cls, patterns: tuple[str, ...]) -> tuple[str, ...]:
        for pattern in patterns:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"{pattern!r} is not a regular expression ({error})") from None
        return patterns


class CheckpointSettings(Section, frozen=True):
    """The `checkpoint` section: how often checkpoints are written, and how many are kept."""

    every: PositiveInt = 1
    keep: PositiveInt = 2


class WandbSettings(BaseModel, extra="forbid", frozen=True):
    """The `wandb` section: where metrics are logged, and how often tables are."""

    project: str = "specroll"
    name: str | None = None
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    tables_every: NonNegativeInt = 10


class Config(Section, frozen=True):
    """All settings of a run. `load_config` reads them from a YAML file.

    Attributes:
        model: The policy's checkpoint folder or hub name. It may be given as `name@revision`; the
            revision is then in `revision`.
        steps: The number of iterations that `specroll train` runs.
        seed: The seed for prompt order, draft training, the engines and each episode.
    """

    model: str
    steps: PositiveInt = 100
    seed: int = Field(default=0, ge=0, lt=2**30)
    data: DataSettings = DataSettings()
    task: TaskSettings = TaskSettings()
    eval: EvalSettings = EvalSettings()
    draft: DraftSettings = DraftSettings()
    engine: EngineSettings = Field(default=EngineSettings(), validate_default=True)
    sync: SyncSettings = SyncSettings()
    rollout: RolloutSettings = RolloutSettings()
    train: TrainSettings = TrainSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    monitor: MonitorSettings = MonitorSettings()
    wandb: WandbSettings = WandbSettings()
    # Keyed by hub name, so that a copy of this config with another model inherits no revision.
    _revisions: dict[str, str] = PrivateAttr(default_factory=dict)

    @model_validator(mode="wrap")
    @classmethod
    def _split_revision(cls, raw: Any, validate: Callable[[Any], Self]) -> Self:
        """Keeps `model` free of the revision, because scripts give it to `from_pretrained`."""
        if not (isinstance(raw, dict) and isinstance(raw.get("model"), str)):
            return validate(raw)
        name, revision = split_revision(raw["model"])
        config = validate(raw | {"model": name})
        if revision:
            config._revisions[name] = revision
        return config

    @field_validator("engine")
    @classmethod
    def _deepens_adaptive_chains(
        cls, engine: EngineSettings, info: ValidationInfo
    ) -> EngineSettings:
        is_given = engine.model_fields_set & {"draft_steps", "draft_tokens"}
        adapts = engine.adaptive_steps and engine.draft_topk == 1
        is_eagle3 = "draft" in info.data and info.data["draft"].kind == "eagle3"
        if is_given or not (adapts and is_eagle3) or find_flag(engine.flags, _LIMITING_DEPTH):
            return engine
        return engine.model_copy(update={"draft_steps": DEFAULT_DEPTH})

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        if self.eval.rollout:
            evaluation_settings(self.rollout, self.eval.rollout)
        if self.rollout.max_staleness and self.engine.offload:
            raise ValueError(
                "engines that sleep while the policy trains cannot sample meanwhile; turn off "
                "engine.offload, or set rollout.max_staleness to 0"
            )
        return self

    @field_serializer("model")
    def _join_revision(self, model: str) -> str:
        return self.model_name

    @property
    def revision(self) -> str | None:
        """The part of the `model` setting after `@`, for `from_pretrained(model, revision=...)`."""
        return self._revisions.get(self.model)

    @property
    def model_name(self) -> str:
        """The `model` setting as it was written, with any `@revision`."""
        return f"{self.model}@{self.revision}" if self.revision else self.model

    @property
    def engine_flags(self) -> tuple[str, ...]:
        """The extra SGLang flags: `engine.flags`, and any parser that `rollout.boundary` needs."""
        parser = ("--reasoning-parser", "qwen3") if self.rollout.boundary == "parser" else ()
        return parser + self.engine.flags

    def drafting(self, kind: DraftKind) -> Drafting:
        """Returns how engines launched from here run a draft of this kind."""
        may_sample = flags_allow_rejection(self.engine.flags)
        return self.engine.drafting(kind, lookup=self.draft.lookup, may_sample=may_sample)

    def require_exact_sampling(self) -> None:
        """Raises `ConfigError` if engines launched from here would not sample from the policy.

        It is no part of validation, so that the config of a stored run always opens.
        """
        problem = lossy_flag(self.engine.flags) or lossy_variable(os.environ)
        if problem and self.monitor.on_alarm != "warn":
            raise ConfigError(f"{problem}, or the run would train on wrong samples.")


def with_models(config: Config, model: str, draft: str | None) -> Config:
    """Returns a copy of `config` with another `model` and `draft.path`."""
    draft_settings = config.draft.model_copy(update={"path": draft})
    given = {name: getattr(config, name) for name in config.model_fields_set}
    return Config.model_validate(given | {"model": model, "draft": draft_settings})


def validated(kind: type[Settings], raw: Any, origin: str) -> Settings:
    """Builds `kind` from `raw`, or raises a `ConfigError` that lists every bad setting.

    `origin` follows "Bad settings" in the message, so it starts with a space.
    """
    try:
        return kind.model_validate(raw)
    except ValidationError as error:
        problems = "".join(f"\n  {describe_problem(problem, kind)}" for problem in error.errors())
        raise ConfigError(f"Bad settings{origin}:{masked(problems)}") from None


def evaluation_settings(training: RolloutSettings, changes: dict[str, Any]) -> EvaluationSettings:
    """Returns `training` with `changes`. A greedy group has one episode, unless those say more."""
    greedy = {"samples_per_prompt": 1} if changes.get("temperature") == 0 else {}
    return validated(EvaluationSettings, dict(training) | greedy | changes, " for an evaluation")


def load_config(path: str | Path, overrides: Iterable[str] = ()) -> Config:
    """Reads a config from a YAML file, applies overrides to it, and validates it.

    Args:
        path: The YAML file. Paths in it are relative to it, and its `base` key may name another
            file to start from.
        overrides: Settings in the form `a.b=value`. Each value is YAML, and paths are relative to
            the working directory.

    Raises:
        ConfigError: A file cannot be read, or a setting is unknown, repeated or invalid.
    """
    path = Path(path)
    raw = with_assignments(read_with_bases(path, Config), Config, overrides)
    return validated(Config, raw, f" for {path}")


def config_for(model: str, overrides: Iterable[str]) -> Config:
    """Returns the default config with `overrides`, for a command that has no config file."""
    raw = with_assignments({"model": absolute_paths(model, Path())}, Config, overrides)
    return validated(Config, raw, "")
