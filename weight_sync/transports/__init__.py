"""How tensors get to an engine. None of them travels over HTTP."""
