"""Runs multi-turn episodes with grammar-constrained tool calls on SGLang engines."""

from rollout.errors import RolloutError, TaskError
from rollout.manager import RolloutManager
from rollout.prompt_files import read_prompts
from rollout.prompts import Prompt
from rollout.settings import RolloutSettings
from rollout.tools import ToolCall
from rollout.trajectory import Status, Trajectory

__all__ = [
    "Prompt",
    "RolloutError",
    "RolloutManager",
    "RolloutSettings",
    "Status",
    "TaskError",
    "ToolCall",
    "Trajectory",
    "read_prompts",
]
