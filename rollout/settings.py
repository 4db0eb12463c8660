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
    samples_per_prompt: PositiveInt = 8
    temperature: PositiveFloat = 1.0
    preamble: tuple[dict[str, Any], ...] = ()
    """Messages put before every prompt, such as a system prompt and worked examples."""
    chat_template_kwargs: dict[str, Any] = {}

    call_format: Literal["auto", "hermes", "qwen3-coder", "llama3"] = "auto"
    tool_choice: str = Field(default="auto", min_length=1)
    """For the first turn: `auto`, `none`, `required` or a tool's name."""
    parallel_calls: bool = True
    answer_schema: dict[str, Any] | None = None
    reasoning: Literal["auto", "required", "none"] = "auto"
    """Whether the model may, or before a forced call must, open a `<think>` block."""
    boundary: Literal["tag", "parser"] = "tag"
    """What finds the end of reasoning: the grammar itself, or the engine's reasoning parser."""

    max_reasoning_chars: PositiveInt | None = None
    max_turns: PositiveInt = 4
    max_response_tokens: PositiveInt = 1024
    """For all turns of an episode together, tool results included."""
    max_context_tokens: PositiveInt | None = None
    max_tool_output_chars: PositiveInt = 8000
    tool_timeout_s: PositiveFloat = 30.0
    tool_concurrency: PositiveInt = 64

    episodes_per_engine: PositiveInt = 256
    request_timeout_s: PositiveFloat = 3600.0
    retries: NonNegativeInt = 3
    workers: NonNegativeInt = 0
    """Ray actors that play the episodes. With 0 they are played in this process."""

    @property
    def forces_a_call(self) -> bool:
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
