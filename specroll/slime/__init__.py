"""specroll inside slime and miles. Their flags name these hooks."""

from specroll.slime.hooks import (
    before_log_prob,
    before_train_step,
    generate,
    generate_rollout,
    generate_rollout_fully_async,
    init,
    post_process_rewards,
)

__all__ = [
    "before_log_prob",
    "before_train_step",
    "generate",
    "generate_rollout",
    "generate_rollout_fully_async",
    "init",
    "post_process_rewards",
]
