"""Defines the `rollout.*` settings, and refuses combinations that cannot take effect."""

from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from rollout.prompts import checked_messages
from rollout.schemas import check_schema


class RolloutSettings(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """The settings for sampling, tool calls, limits and retries in a rollout.

    Raises:
        ValidationError: A key is unknown, a value is invalid, or two settings conflict.
    """

    samples_per_prompt: PositiveInt = 8
    """The number of episodes in a group."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature."""
    preamble: tuple[dict[str, Any], ...] = ()
    """Messages put before every prompt, such as a system prompt and worked examples."""
    chat_template_kwargs: dict[str, Any] = {}
    """Extra arguments for the chat template, such as `enable_thinking`."""

    call_format: Literal["auto", "hermes", "qwen3-coder", "llama3"] = "auto"
    """The syntax of a tool call. `auto` detects it from the chat template."""
    tool_choice: str = Field(default="auto", min_length=1)
    """`auto`, `none`, or, to force a call in the first turn, `required` or a tool's name."""
    parallel_calls: bool = True
    """Whether a turn may hold several calls."""
    answer_schema: dict[str, Any] | None = None
    """A JSON schema that the answer must follow."""
    reasoning: Literal["auto", "required", "none"] = "auto"
    """Whether the model may, or before a forced call must, open a `<think>` block."""
    boundary: Literal["tag", "parser"] = "tag"
    """What finds the end of reasoning: the grammar itself, or the engine's reasoning parser."""

    max_reasoning_chars: PositiveInt | None = None
    """The length at which the grammar closes a `<think>` block."""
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

    episodes_per_engine: PositiveInt = 256
    """The most episodes in flight, per engine."""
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

    @field_validator("preamble")
    @classmethod
    def _holds_messages(cls, preamble: tuple[dict[str, Any], ...]) -> tuple[dict[str, Any], ...]:
        return tuple(checked_messages(preamble))

    @field_validator("answer_schema")
    @classmethod
    def _is_a_schema(cls, schema: dict[str, Any] | None) -> dict[str, Any] | None:
        check_schema(schema or {})
        return schema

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
