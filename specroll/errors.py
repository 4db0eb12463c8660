class ConfigError(ValueError):
    """A config, or something that it names, cannot be used as given."""
