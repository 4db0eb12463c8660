from dataclasses import dataclass

from sglang_bridge.protocol import Role

MAP_TENSOR = "d2t"


@dataclass(frozen=True)
class Drift:
    """How a model in an engine differs from the one that it should hold."""

    role: Role
    tensors: tuple[str, ...]
    is_total: bool
    """Every weight differs."""
    equals: str | None = None
    """Names the earlier model that it is, if it is one."""
    after_push: bool = False
    """The right model was just pushed, and did not arrive."""
