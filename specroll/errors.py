"""The errors that the `specroll` package defines."""


class ConfigError(ValueError):
    """A config, or a file or model that it names, cannot be used as given."""


class HealthError(RuntimeError):
    """The run must stop because of an engine problem that a push cannot repair.

    This is raised for an alarm when `monitor.on_alarm` is `stop`. Under slime it is also raised
    when engines hold different targets and there is no majority.
    """
