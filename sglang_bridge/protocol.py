"""What the client and the engine plugin say to each other.

SGLang ignores request fields that it doesn't know, so both directions use existing ones: questions
go in the `action` of `/weights_checker` and are answered in its `message`, and a push is a tensor
update whose `load_format` is ours.
"""

from typing import Literal

from pydantic import BaseModel

VERSION = 1
HANDSHAKE_ACTION = "specroll:handshake"
HOLDINGS_ACTION = "specroll:holdings"
STAGED_FORMAT = "specroll:staged"
STAGING_DIR_VARIABLE = "SPECROLL_STAGING_DIR"
ADMIN_KEY_VARIABLE = "SPECROLL_ADMIN_KEY"

Role = Literal["target", "draft"]


class Handshake(BaseModel):
    version: int
    failed_hooks: list[str]
    staging_dir: str | None
    draft_steps: int | None
    """Tokens drafted per verify step; None without an EAGLE3 draft."""


class StagedPush(BaseModel):
    role: Role
    path: str


class Shard(BaseModel, frozen=True):
    """The slice `start:stop` along `dim` of a checkpoint tensor, as one rank holds it."""

    name: str
    full_shape: tuple[int, ...]
    dtype: str
    dim: int
    start: int
    stop: int


class Holdings(BaseModel):
    """One model inside an engine."""

    digests: list[tuple[Shard, str]]
    opaque: list[str]
    """Parameters that are no plain slice of a checkpoint tensor, such as quantised ones."""


class EngineHoldings(BaseModel):
    target: Holdings
    draft: Holdings | None
