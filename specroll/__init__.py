"""Speculative RL rollouts on SGLang, with an EAGLE3 draft that is verified in every engine."""

from typing import TYPE_CHECKING

from specroll import exports

if TYPE_CHECKING:
    from draft import DraftError as DraftError
    from rollout import Environment as Environment
    from rollout import Prompt as Prompt
    from rollout import RolloutError as RolloutError
    from rollout import TaskError as TaskError
    from rollout import Trajectory as Trajectory
    from rollout import json_tool as json_tool
    from rollout import read_prompts as read_prompts
    from rollout import trl_reward as trl_reward
    from sglang_bridge.errors import EngineError as EngineError
    from specroll.config.settings import Config as Config
    from specroll.config.settings import load_config as load_config
    from specroll.errors import ConfigError as ConfigError
    from specroll.errors import HealthError as HealthError
    from specroll.session.session import Session as Session
    from specroll.trainer.batch import Batch as Batch
    from specroll.trainer.part import Part as Part

__all__ = list(exports.MODULES)
__getattr__ = exports.public
exports.refuse_shadowed_packages()
