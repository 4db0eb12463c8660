"""Multi-turn episodes with grammar-constrained tool calls, and the monitoring of them."""

from rollout.errors import RolloutError, TaskError
from rollout.manager import RolloutManager
from rollout.prompts import Prompt, read_prompts
from rollout.settings import RolloutSettings
from rollout.trajectory import Status, ToolCall, Trajectory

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
