"""The errors that starting or calling an engine can raise."""


class EngineError(RuntimeError):
    """An engine did not start, did not answer, or cannot do what was asked."""


class NoAnswerError(EngineError):
    """An engine hangs or is dead."""


class EngineStoppedError(NoAnswerError):
    """An engine's processes are there, and do not run."""


class EngineRefusalError(EngineError):
    """An engine is alive and refused the request."""


class NotFiniteError(EngineError):
    """An engine runs, and the log-probs that its weights give are NaN or infinite."""


class MissingRouteError(EngineError):
    """This version of SGLang has no such route."""


class MissingPluginError(EngineError):
    """An engine runs without the specroll plugin."""
