class TaskError(ValueError):
    """The prompts, tools or tokenizer cannot be used as given."""


class RolloutError(RuntimeError):
    """An episode could not be finished or trusted."""


class ConstraintError(RolloutError):
    """An engine did not sample under the grammar that it was sent."""
