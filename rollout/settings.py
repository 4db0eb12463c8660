"""Defines the `rollout.*` settings, and refuses combinations that cannot take effect."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from rollout.chat.call_formats import FORMATS, CallFormat
from rollout.data.prompts import checked_messages
from rollout.grammar.schema.json_values import json_form
from rollout.grammar.schema.validation import check_schema, standardised

_Text = Annotated[str, Field(min_length=1)]


class RolloutSettings(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """The settings for sampling, tool calls, limits and retries in a rollout.

    Raises:
        ValidationError: A key is unknown, a value is invalid, or two settings conflict.
    """

    samples_per_prompt: PositiveInt = 8
    """The number of episodes in a group."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Samples from the likeliest tokens that together have this probability."""
    top_k: PositiveInt | None = None
    """Samples from this many of the likeliest tokens. As in SGLang, -1 means all."""
    stop: tuple[_Text, ...] = ()
    """Strings that end a turn. The turn keeps the one that ended it."""
    preamble: tuple[dict[str, Any], ...] = ()
    """Messages put before every prompt, such as a system prompt and worked examples."""
    chat_template_kwargs: dict[str, Any] = {}
    """Extra arguments for the chat template, such as `enable_thinking`."""

    call_format: str | CallFormat = "auto"
    """A tool call's syntax, by name or described. `auto` tries each on the chat template."""
    tool_choice: str = Field(default="auto", min_length=1)
    """`auto`, `none`, or, to force a call in the first turn, `required` or a tool's name."""
    parallel_calls: bool = True
    """Whether a turn may hold several calls."""
    concurrent_tools: tuple[str, ...] = ()
    """The names of tools that change nothing, so that adjacent calls to them may run at once."""
    answer_schema: dict[str, Any] | None = None
    """A JSON schema that the answer must follow."""
    reasoning: Literal["auto", "required", "none"] = "auto"
    """Whether the model may, or before a forced call must, open a reasoning block."""
    reasoning_markers: tuple[_Text, _Text] | None = None
    """The texts around reasoning. By default they are read from the chat template."""
    boundary: Literal["tag", "parser"] = "tag"
    """What finds the end of reasoning: the grammar itself, or the engine's reasoning parser."""

    max_reasoning_chars: PositiveInt | None = None
    """The length at which the grammar closes a reasoning block."""
    max_turns: PositiveInt = 4
    """The most model turns in an episode. The last one cannot call a tool."""
    max_response_tokens: PositiveInt = 1024
    """The token limit for all turns of an episode together, tool results included."""
    max_context_tokens: PositiveInt | None = None
    """The token limit for prompt and response together. The engine's limit applies too."""
    max_tool_output_chars: PositiveInt = 8000
    """The length at which a tool's output is cut."""
    tool_timeout_s: PositiveFloat = 30.0
    """The time limit for one tool call."""
    tool_concurrency: PositiveInt = 64
    """The most tool calls that run at once in a process."""
    environment_timeout_s: PositiveFloat = 600.0
    """The time limit for an environment's methods, and for an agent between two turns."""

    on_reward_error: Literal["raise", "fail-episode"] = "raise"
    """Whether a broken reward, `step` or agent ends the rollout, or only fails its episode."""
    reward_timeout_s: PositiveFloat | None = 600.0
    """The time limit for one call of a reward function. None sets no limit."""
    reward_concurrency: PositiveInt = 64
    """The most sync rewards that run at once in a process, each in a thread."""

    max_staleness: NonNegativeInt = 0
    """How many weight versions old a token may be. Above 0, rollouts may overlap training."""
    episodes_per_engine: PositiveInt = 256
    """The most episodes in flight in a process, per engine."""
    request_timeout_s: PositiveFloat = 3600.0
    """The time limit for one generation request."""
    retries: NonNegativeInt = 3
    """How many times a turn is retried after an engine failure."""
    workers: NonNegativeInt = 0
    """The number of Ray actors that run the episodes. With 0 they run in this process."""

    @property
    def forces_a_call(self) -> bool:
        """Whether the first turn must call a tool."""
        return self.tool_choice not in ("auto", "none")

    @property
    def needs_supports(self) -> bool:
        """Whether the trainer needs to know which tokens top-p and top-k left at each position."""
        return self.top_p < 1 or self.top_k is not None

    @property
    def markers(self) -> tuple[str, str] | None:
        """The markers around reasoning, if a setting names them."""
        own = None if isinstance(self.call_format, str) else self.call_format.reasoning
        return self.reasoning_markers or own

    @field_validator("call_format", mode="before")
    @classmethod
    def _is_a_format(cls, given: Any) -> Any:
        if isinstance(given, str) and given not in ("auto", *FORMATS):
            raise ValueError(f"choose from auto, {', '.join(FORMATS)}, or describe a format")
        return given if isinstance(given, str) else CallFormat.model_validate(given)

    @field_validator("top_k", mode="before")
    @classmethod
    def _takes_minus_one(cls, given: Any) -> Any:
        return None if given == -1 else given

    @field_validator("stop", mode="before")
    @classmethod
    def _takes_one_string(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given or ()

    @field_validator("preamble")
    @classmethod
    def _holds_messages(cls, preamble: tuple[dict[str, Any], ...]) -> tuple[dict[str, Any], ...]:
        return tuple(checked_messages(preamble))

    @field_validator("answer_schema")
    @classmethod
    def _is_a_schema(cls, schema: dict[str, Any] | None) -> dict[str, Any] | None:
        standard: dict[str, Any] | None = standardised(schema)
        check_schema(standard or {})
        json_form(standard or {})  # raises if no value meets it
        return standard

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.forces_a_call and self.max_turns < 2:
            raise ValueError(
                f"tool_choice: {self.tool_choice} needs max_turns of 2 or more, for the answer"
            )
        if self.reasoning == "required" and not (self.forces_a_call or self.answer_schema):
            raise ValueError("reasoning: required needs tool_choice: required, or answer_schema")
        if self.boundary == "parser" and self.max_reasoning_chars:
            raise ValueError("max_reasoning_chars needs boundary: tag; set it to null otherwise")
        if self.boundary == "parser" and self.reasoning == "required":
            raise ValueError("a reasoning parser cannot force reasoning; set reasoning: auto")
        return self


class EvaluationSettings(RolloutSettings, frozen=True):
    """The settings of episodes that are not trained on, which may therefore be greedy."""

    temperature: NonNegativeFloat = 1.0

    @property
    def needs_supports(self) -> bool:
        return False
