"""The ways to move tensors to an engine. None of them sends tensor data over HTTP."""
