class TaskError(ValueError):
    """The prompts, tools or tokenizer cannot be used as given."""


class RolloutError(RuntimeError):
    """An episode could not be finished or trusted."""
