class DraftError(ValueError):
    """A draft, its vocabulary map or its target cannot be used as given."""
