"""Defines the error for a draft or a target that cannot be used."""


class DraftError(ValueError):
    """A draft, its vocabulary map or its target cannot be used as given."""
