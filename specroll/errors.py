class ConfigError(ValueError):
    """A config, or something that it names, cannot be used as given."""


class HealthError(RuntimeError):
    """An alarm that no push repairs, in a run that is set to stop for those."""
