"""Defines the error that the `draft` package raises for unusable input."""


class DraftError(ValueError):
    """A draft, its vocabulary map or its target cannot be used as given."""
