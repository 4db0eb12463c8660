from typing import Any, Literal, Self

from pydantic import BaseModel, Field, PositiveInt, field_validator, model_validator

from rollout.prompts import check_messages


class RolloutSettings(BaseModel, extra="forbid", frozen=True):
    samples_per_prompt: PositiveInt = 8
    temperature: float = Field(default=1.0, gt=0, allow_inf_nan=False)
    tool_choice: Literal["auto", "required", "none"] = "auto"
    """`required` makes the first turn a call. The last allowed turn is always an answer."""
    reasoning: bool = False
    """Whether a required call comes after a `<think>` block."""
    max_reasoning_chars: PositiveInt | None = None
    max_turns: PositiveInt = 4
    max_response_tokens: PositiveInt = 1024
    """For all turns of an episode together, tool results included."""
    preamble: tuple[dict[str, Any], ...] = ()
    """Messages put before every prompt, such as a system prompt and worked examples."""

    @field_validator("preamble")
    @classmethod
    def _holds_messages(cls, preamble: tuple[dict[str, Any], ...]) -> tuple[dict[str, Any], ...]:
        check_messages(preamble)
        return preamble

    @model_validator(mode="after")
    def _has_no_idle_setting(self) -> Self:
        if self.tool_choice == "required" and self.max_turns < 2:
            raise ValueError("tool_choice: required needs max_turns of 2 or more, for the answer")
        if self.reasoning and self.tool_choice != "required":
            raise ValueError("reasoning needs tool_choice: required; other turns may reason freely")
        if self.max_reasoning_chars and not self.reasoning:
            raise ValueError("max_reasoning_chars needs reasoning: true; set it to null otherwise")
        return self
