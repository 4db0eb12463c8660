"""What the client and the engine plugin say to each other.

SGLang ignores request fields that it doesn't know, so both directions use existing ones, and stay
behind SGLang's own auth: a question goes in the `action` of `/weights_checker`, a delivery is a
tensor update whose `load_format` is ours, and either is answered in the reply's `message`.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

VERSION = 1
QUERY_PREFIX = "specroll:"
REFUSED = "Refused by specroll:"
LOAD_FORMAT = "specroll"
RESUME_PARAMETER = "specroll_resume"
"""In `custom_params`: how many of the last input tokens the request's grammar has seen already."""
PIN_PARAMETER = "specroll_pin_steps"
"""In `custom_params`: draft as many tokens as the engine started with, even if it is adaptive."""
STAGING_DIR_VARIABLE = "SPECROLL_STAGING_DIR"
ADMIN_KEY_VARIABLE = "SPECROLL_ADMIN_KEY"

Role = Literal["target", "draft"]
Backend = Literal["gloo", "nccl"]


class Rank(BaseModel):
    hardware: str
    gpu: str | None
    """A UUID, which is the same in every process."""
    visible_gpus: list[str]


class TargetModelInfo(BaseModel, frozen=True):
    """What a source must know of the engine's target to name and cut its tensors."""

    architecture: str
    vocab_size: int
    tied: bool


class DecodeStats(BaseModel, frozen=True):
    """Of an engine that chooses its step count by throughput."""

    speedups: dict[int, dict[int, float]]
    """For batches up to each size, and each step count: tokens per second, over those at 0."""
    spent_s: float
    """Decoding time since the start, by the timed cost of each step."""
    plain_s: float
    """What the same tokens would have cost at 0 steps."""


class Handshake(BaseModel):
    version: int
    sglang_version: str
    live_hooks: list[str]
    failed_hooks: list[str]
    instance: str
    """New at each start of the engine."""
    served: TargetModelInfo
    ranks: list[Rank]
    reaches_all_ranks: bool
    """False under pipeline or data parallelism."""
    staging_dir: str | None
    group: str | None
    """The broadcast group that the engine is in."""
    draft_steps: int | None
    """Tokens drafted per verify step; None without an EAGLE3 draft."""
    accept_histogram: list[int]
    """Of all verify steps since the start."""
    idle_steps: int
    simulates_acceptance: bool
    pace: DecodeStats | None
    released: list[str]
    """The tags of the memory that it has given up."""


class Shard(BaseModel, frozen=True):
    """The slice `start:stop` along `dim` of a checkpoint tensor, as one rank holds it."""

    name: str
    full_shape: tuple[int, ...]
    dtype: str
    dim: int
    start: int
    stop: int


class Layout(BaseModel):
    """One model inside an engine, over all ranks."""

    shards: list[Shard]
    opaque: dict[str, str] = {}
    """The dtypes of parameters that are no plain slice of a checkpoint, such as quantised ones."""
    opaque_bytes: int = 0
    unsliced: dict[str, str] = {}
    """The checkpoint tensors known to go into those, each with its parameter's dtype."""
    shared: list[str] = []
    """In a draft: the names under which it uses the target's tensors."""


class Layouts(BaseModel):
    roles: dict[Role, Layout]


class Digests(BaseModel):
    shards: list[str]
    """In the order of the layout's."""
    opaque: dict[str, str]


class WeightDigests(BaseModel):
    roles: dict[Role, Digests]
    unproved: list[Role]
    """Written by a push that never finished or did not verify, whichever trainer sent it."""
    in_mid_push: bool
    """Some client has begun an update and not ended it."""


class Done(BaseModel):
    done: bool


class HandshakeQuery(BaseModel):
    ask: Literal["handshake"] = "handshake"


class LayoutsQuery(BaseModel):
    ask: Literal["layouts"] = "layouts"


class DigestsQuery(BaseModel):
    ask: Literal["holdings"] = "holdings"


class FolderQuery(BaseModel):
    """Does every rank see this folder?"""

    ask: Literal["look"] = "look"
    folder: str


class StagedFiles(BaseModel):
    """Open and vet a whole model while generation goes on. Asked again until it is done."""

    ask: Literal["stage"] = "stage"
    role: Role
    files: list[str]


class JoinGroup(BaseModel):
    """Become ranks 1 and up of a broadcast group, in place of any earlier one."""

    ask: Literal["join"] = "join"
    group: str
    backend: Backend
    host: str
    port: int
    deadline_s: float


Query = Annotated[
    HandshakeQuery | LayoutsQuery | DigestsQuery | FolderQuery | StagedFiles | JoinGroup,
    Field(discriminator="ask"),
]


class TensorSpec(BaseModel):
    name: str
    dtype: str
    shape: tuple[int, ...]


class BroadcastBucket(BaseModel):
    ask: Literal["broadcast"] = "broadcast"
    role: Role
    tensors: list[TensorSpec]
    group: str


class CudaIpcBucket(BaseModel):
    ask: Literal["cuda-ipc"] = "cuda-ipc"
    role: Role
    tensors: list[TensorSpec]
    gpu: str
    handles: list[list[int | bool | str | None]]
    """One for each rank."""


WeightBucket = Annotated[StagedFiles | BroadcastBucket | CudaIpcBucket, Field(discriminator="ask")]


class UpdateWeightsRequest(BaseModel):
    """Part or all of a push into a paused engine."""

    push: str
    parcels: list[WeightBucket] = []
    seals: dict[Role, str] | None = None
    """Ends the push. For each role, the `combined_digest` that the trainer expects."""
