"""Runs multi-turn episodes with grammar-constrained tool calls on SGLang engines."""

from rollout.chat.call_formats import CallFormat
from rollout.data.prompt_files import read_prompts
from rollout.data.prompts import Prompt
from rollout.environment import Environment
from rollout.errors import RolloutError, TaskError
from rollout.manager import RolloutManager
from rollout.settings import RolloutSettings
from rollout.tools import ToolCall, json_tool, mcp_tools
from rollout.trajectory import Status, Trajectory
from rollout.trl import trl_reward

__all__ = [
    "CallFormat",
    "Environment",
    "Prompt",
    "RolloutError",
    "RolloutManager",
    "RolloutSettings",
    "Status",
    "TaskError",
    "ToolCall",
    "Trajectory",
    "json_tool",
    "mcp_tools",
    "read_prompts",
    "trl_reward",
]
