"""The messages between the client and the engine plugin.

SGLang ignores request fields that it doesn't know, so messages travel in existing fields, and stay
behind SGLang's authentication. A query goes in the `action` of `/weights_checker`. A weight update
is an `/update_weights_from_tensor` request whose `load_format` is `LOAD_FORMAT`. Both are answered
in the reply's `message`.

The JSON field names and the `ask` values are the wire format. Changing one needs a new `VERSION`.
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
TRACED_ARCHITECTURES = (
    "LlamaForCausalLM",
    "LlamaForCausalLMEagle3",
    "MiMoForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
)
"""The models whose `Layout` has shards. Other loaders may rename, pad or transform a tensor."""

Role = Literal["target", "draft"]
Backend = Literal["gloo", "nccl"]


class Rank(BaseModel):
    """The hardware of one tensor-parallel rank of an engine."""

    hardware: str
    gpu: str | None
    """The UUID of its GPU, which unlike an index is the same in every process. None on CPU."""
    visible_gpus: list[str]


class TargetModelInfo(BaseModel, frozen=True):
    """What a weight source must know about the engine's target to name and trim its tensors."""

    architecture: str
    vocab_size: int
    tied: bool
    """Whether the output head shares the embedding's weight."""


class DecodeStats(BaseModel, frozen=True):
    """The throughput estimates of an engine that chooses its number of draft steps adaptively."""

    speedups: dict[int, dict[int, float]]
    """Throughput relative to no speculation, by batch size (an upper bound) and step count."""
    spent_s: float
    """The decode time since the engine started, estimated from the timed cost of each step."""
    plain_s: float
    """The time that the same tokens would have taken without speculation."""


class Handshake(BaseModel):
    """The plugin's description of its engine: versions, hooks, ranks and speculation counters."""

    version: int
    """The plugin's protocol `VERSION`."""
    sglang_version: str
    live_hooks: list[str]
    failed_hooks: list[str]
    instance: str
    """A random id that changes when the engine restarts."""
    served: TargetModelInfo
    ranks: list[Rank]
    reaches_all_ranks: bool
    """Whether control requests reach every rank. False under pipeline or data parallelism."""
    staging_dir: str | None
    """The folder from which the engine accepts weight files, if it has one."""
    group: str | None
    """The broadcast group that the engine is in."""
    draft_steps: int | None
    """Tokens drafted per verify step; None without an EAGLE3 draft."""
    accept_histogram: list[int]
    """Entry k counts the verify steps since the engine started that accepted k draft tokens."""
    idle_steps: int
    """The steps since the engine started in which adaptive speculation drafted nothing."""
    simulates_acceptance: bool
    """Whether `SGLANG_SIMULATE_ACC_LEN` makes the engine fake its accept length."""
    pace: DecodeStats | None
    """The adaptive step policy's estimates, or None if the engine does not use that policy."""
    released: list[str]
    """The tags of the memory that the engine has offloaded, such as `weights`."""


class Shard(BaseModel, frozen=True):
    """The slice `start:stop` along `dim` of a checkpoint tensor, as one rank holds it."""

    name: str
    full_shape: tuple[int, ...]
    dtype: str
    dim: int
    start: int
    stop: int


class Layout(BaseModel):
    """How the parameters of one model in an engine, over all ranks, map to checkpoint tensors."""

    shards: list[Shard]
    opaque: dict[str, str] = {}
    """The dtype of each parameter that is not a plain checkpoint slice, such as a quantised one."""
    opaque_bytes: int = 0
    unsliced: dict[str, str] = {}
    """The checkpoint tensors known to load into opaque parameters, each with the latter's dtype."""
    shared: list[str] = []
    """The names of a draft's parameters that share memory with the target's."""


class Layouts(BaseModel):
    """The reply to `LayoutsQuery`."""

    roles: dict[Role, Layout]


class Digests(BaseModel):
    """The digests of one model's live weights."""

    shards: list[str]
    """One digest for each entry of `Layout.shards`, in the same order."""
    opaque: dict[str, str]
    """One digest for each opaque parameter, combined over all ranks."""


class WeightDigests(BaseModel):
    """The digests of an engine's models, and the state of any push into them."""

    roles: dict[Role, Digests]
    unproved: list[Role]
    """The unverified models: a push from any trainer wrote to them, and was cut off or wrong."""
    in_mid_push: bool
    """Whether some client has begun a weight update and not ended it."""


class Done(BaseModel):
    """A yes-or-no reply to `FolderQuery`, `StagedFiles` or `JoinGroup`."""

    done: bool


class HandshakeQuery(BaseModel):
    """Asks for the engine's `Handshake`."""

    ask: Literal["handshake"] = "handshake"


class LayoutsQuery(BaseModel):
    """Asks for the engine's `Layouts`."""

    ask: Literal["layouts"] = "layouts"


class DigestsQuery(BaseModel):
    """Asks for the engine's `WeightDigests`."""

    ask: Literal["holdings"] = "holdings"


class FolderQuery(BaseModel):
    """Asks whether every rank sees a folder inside the engine's staging folder."""

    ask: Literal["look"] = "look"
    folder: str


class StagedFiles(BaseModel):
    """The safetensors files of one whole model, in the engine's staging folder.

    As a query, it has the engine open and validate them while generation goes on, and is repeated
    until the reply is done. As a bucket, it has the engine load them.
    """

    ask: Literal["stage"] = "stage"
    role: Role
    files: list[str]


class JoinGroup(BaseModel):
    """Asks the engine to join a broadcast group as ranks 1 and up, and to leave any earlier one."""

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
    """The name, dtype and shape of a tensor whose data travels separately."""

    name: str
    dtype: str
    shape: tuple[int, ...]


class BroadcastBucket(BaseModel):
    """A bucket of tensors that the trainer broadcasts in `group`, in this order."""

    ask: Literal["broadcast"] = "broadcast"
    role: Role
    tensors: list[TensorSpec]
    group: str


class CudaIpcBucket(BaseModel):
    """A bucket of tensors packed into one buffer on the GPU whose UUID is `gpu`."""

    ask: Literal["cuda-ipc"] = "cuda-ipc"
    role: Role
    tensors: list[TensorSpec]
    gpu: str
    handles: list[list[int | bool | str | None]]
    """One CUDA IPC handle of the buffer for each rank."""


WeightBucket = Annotated[StagedFiles | BroadcastBucket | CudaIpcBucket, Field(discriminator="ask")]


class UpdateWeightsRequest(BaseModel, populate_by_name=True):
    """Part or all of a push into a paused engine.

    Serialise it with `by_alias=True`, because two fields have other names on the wire.
    """

    push: str
    """An id that all requests of one push share."""
    buckets: list[WeightBucket] = Field(
        default=[], validation_alias="parcels", serialization_alias="parcels"
    )
    expected_digests: dict[Role, str] | None = Field(
        default=None, validation_alias="seals", serialization_alias="seals"
    )
    """The `combined_digest` that the trainer expects for each role. Setting it ends the push."""
