"""The messages between the client and the engine plugin.

SGLang ignores request fields that it doesn't know, so messages travel in existing fields, and stay
behind SGLang's authentication. A query goes in the `action` of `/weights_checker`. A weight update
is an `/update_weights_from_tensor` request whose `load_format` is `LOAD_FORMAT`. Both are answered
in the reply's `message`.

The JSON field names and the `ask` values are the wire format. Changing one needs a new `VERSION`.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Literal

from pydantic import BaseModel, Field

VERSION = 4
QUERY_PREFIX = "specroll:"
REFUSED = "Refused by specroll:"
LOAD_FORMAT = "specroll"
RESUME_PARAMETER = "specroll_resume"
"""In `custom_params`: how many of the last input tokens the request's grammar has seen already."""
PIN_PARAMETER = "specroll_pin_steps"
"""In `custom_params`: draft with the network alone, and as deep as the engine started with."""
STAGING_DIR_VARIABLE = "SPECROLL_STAGING_DIR"
ADMIN_KEY_VARIABLE = "SPECROLL_ADMIN_KEY"
API_KEY_VARIABLE = "SPECROLL_API_KEY"
REPRODUCIBLE_VARIABLE = "SPECROLL_REPRODUCIBLE"
"""If it is 1, an engine samples from each request's seed alone, whatever its draft."""
LIVENESS_ROUTE = "health_specroll"
"""SGLang asks for no key on a route that begins so."""

Role = Literal["target", "draft"]
"""A model in an engine. Its draft is a model of its own, or the target's MTP layers."""
DraftWeights = Literal["own", "in_target", "none"]
Backend = Literal["gloo", "nccl"]
Geometry = tuple[tuple[int, ...], tuple[int, ...], int]
"""The shape, the strides and the offset of a view."""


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
    fp8_block: tuple[int, int] | None = None
    """The rows and columns that share a scale, if the target is quantised to block FP8."""


class Liveness(BaseModel, frozen=True):
    """What an engine's HTTP server knows about it, without asking the scheduler."""

    stopped: str | None = None
    """What shows that the engine has stopped without exiting, if it has."""
    is_paused: bool = False


class DecodeStats(BaseModel, frozen=True):
    """An engine's estimates of what its draft gains."""

    speedups: dict[int, dict[int, float]]
    """If it adapts: throughput relative to depth 0, by batch size (an upper bound) and depth."""
    spent_s: float
    """The time since the engine started of decoding, without stalls, and of the draft's prefill."""
    plain_s: float
    """The time that the same tokens would have taken without speculation."""


class DraftInfo(BaseModel, frozen=True):
    """How an engine was started to speculate."""

    algorithm: str
    """SGLang's name for it, after aliases: NEXTN is EAGLE."""
    weights: DraftWeights
    """Where the draft's weights come from. A target's push reaches only those `in_target`."""
    is_digested: bool
    """Whether the draft is one model, and so has the role `draft`."""
    steps: int
    """The most passes of the draft in a verify step."""
    topk: int
    tokens: int
    """The tokens that a step verifies at that depth, including the one that is not drafted."""
    rule: str
    """The name of the acceptance rule: `greedy`, `rejection` or `coupled`."""
    adapts: bool = False
    """Whether the number of steps varies. Under DP attention, SGLang's flags deny that."""
    lookup: bool = False
    """Whether lookup is mixed into the draft, for all requests but a probe's."""
    blocks: bool = False
    """Whether rejection sampling is by block verification."""
    fallback: str | None = None
    """Why the engine drafts as stock SGLang does, if it was asked to do otherwise."""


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
    """Whether control requests reach every rank. Among the kinds of data parallelism, they do only
    under DP attention, and under pipeline parallelism they don't."""
    staging_dir: str | None
    """The folder from which the engine accepts weight files, if it has one."""
    group: str | None
    """The broadcast group that the engine is in."""
    draft: DraftInfo | None
    """None if the engine does not speculate."""
    accept_histogram: list[int]
    """Entry k counts the verify steps since the engine started that accepted k draft tokens."""
    alone_histogram: list[int] = []
    """Under lookup, how often the network alone would have had 0 and 1 first tokens accepted."""
    idle_steps: int
    """The steps since the engine started in which adaptive speculation drafted nothing."""
    drafting_s: float = 0.0
    """The seconds since then of the decode steps that a better draft would have made fewer."""
    simulates_acceptance: bool
    """Whether `SGLANG_SIMULATE_ACC_LEN` makes the engine fake its accept length."""
    decode_stats: DecodeStats | None
    """None unless SGLang's EAGLE worker runs the draft."""
    released: list[str]
    """The tags of the memory that the engine has offloaded, such as `weights`."""

    def digests_draft(self, weights: DraftWeights) -> bool:
        """Returns whether the engine has the role `draft`, with weights of this origin."""
        return self.draft is not None and self.draft.is_digested and self.draft.weights == weights


class Shard(BaseModel, frozen=True):
    """The slice `start:stop` along `dim` of a checkpoint tensor, as one rank holds it."""

    name: str
    full_shape: tuple[int, ...]
    dtype: str
    dim: int
    start: int
    stop: int
    views: tuple[Geometry, ...] = ()
    """For a part that is no plain slice: views to take in turn, each of a contiguous tensor."""

    @property
    def numel(self) -> int:
        if self.views or not self.full_shape:
            return math.prod(self.views[-1][0] if self.views else ())
        return math.prod(self.full_shape) // self.full_shape[self.dim] * (self.stop - self.start)


class Layout(BaseModel):
    """How the parameters of one model in an engine, over all ranks, map to checkpoint tensors."""

    id: str = ""
    """A hash that stands in for the other fields, which for a large MoE are tens of megabytes."""
    shards: list[Shard]
    opaque: dict[str, str] = {}
    """The dtype of each tensor that cannot be compared with a checkpoint's."""
    reasons: dict[str, str] = {}
    """Why each opaque tensor is so."""
    opaque_bytes: int = 0
    unsliced: dict[str, str] = {}
    """The checkpoint tensors known to load into opaque parameters, each with the latter's dtype."""
    shared: list[str] = []
    """The names of a draft's parameters that share memory with the target's."""
    ignored: list[str] = []
    """The tensors of the engine's checkpoint that this model's loader skips, such as MTP layers."""
    groups: list[list[str]] = []
    """Checkpoint tensors that the loader combines, and skips unless it gets all at once."""
    unloadable: str | None = None
    """A parameter that SGLang has rearranged for good, so that the model takes no update."""

    @cached_property
    def positions(self) -> dict[str, list[int]]:
        """The indices into `shards`, by the name of the checkpoint tensor."""
        found = defaultdict(list)
        for index, shard in enumerate(self.shards):
            found[shard.name].append(index)
        return dict(found)


class Layouts(BaseModel):
    """The reply to `LayoutsQuery`."""

    roles: dict[Role, Layout]
    """The layouts that the client does not know yet."""
    ids: dict[Role, str] = {}


class Digests(BaseModel):
    """The digests of one model's live weights."""

    shards: list[str]
    """One digest for each entry of `Layout.shards`, in the same order."""
    opaque: dict[str, str]
    """One digest for each opaque parameter, combined over all ranks."""
    stale: list[str] = []
    """The tensors that the loader derives from weights, and that no longer follow from them."""


class WeightDigests(BaseModel):
    """The digests of an engine's models, and the state of any push into them."""

    roles: dict[Role, Digests]
    unverified: list[Role]
    """The models to which some trainer's push wrote, and was cut off or wrong."""
    in_mid_push: bool
    """Whether some client has begun a weight update and not ended it."""
    stale_cache: bool = False
    """Whether the prefix cache holds keys and values that an earlier target computed."""
    summaries: dict[Role, str] = {}
    """One digest of each model's `Digests`, which a brief reply has in place of `roles`."""
    is_partial: bool = False
    """Whether a scan is still under way, so that the other fields say nothing yet."""


class Done(BaseModel):
    """A yes-or-no reply to `FolderQuery`, `StagedFiles` or `JoinGroup`."""

    done: bool


class HandshakeQuery(BaseModel):
    """Asks for the engine's `Handshake`."""

    ask: Literal["handshake"] = "handshake"


class LayoutsQuery(BaseModel):
    """Asks for the engine's `Layouts`."""

    ask: Literal["layouts"] = "layouts"
    known: list[str] = []
    """The ids of the layouts that the client has."""
    brief: bool = False
    """Whether to reply with ids alone."""


class DigestsQuery(BaseModel):
    """Asks for the engine's `WeightDigests`."""

    ask: Literal["digests"] = "digests"
    roles: Sequence[Role] | None = None
    """The models to digest, as far as the engine has them. None means all."""
    scan: str | None = None
    """With an id here, the engine works briefly, and is asked again while its reply is partial."""
    brief: bool = False
    """Whether to leave out the digest of each shard, of which a large MoE has megabytes."""


class FolderQuery(BaseModel):
    """Asks whether every rank sees a folder inside the engine's staging folder."""

    ask: Literal["folder"] = "folder"
    folder: str


class StagedFiles(BaseModel):
    """The files of one push of a model, in the engine's staging folder.

    As a query, it has the engine open and validate them while generation goes on, and is repeated
    until the reply is done. As a bucket, it has the engine load them.
    """

    ask: Literal["stage"] = "stage"
    role: Role
    files: list[str]
    push: str = ""
    """The id of the push, because the next one overwrites the same files."""


class JoinGroup(BaseModel):
    """Asks the engine to join a broadcast group, and to leave any earlier one."""

    ask: Literal["join"] = "join"
    group: str
    backend: Backend
    host: str
    port: int
    deadline_s: float
    first_rank: int = 1
    """The group rank of the engine's first rank. The trainer is rank 0."""
    size: int = 2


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


class UpdateWeightsRequest(BaseModel):
    """Part or all of a push into a paused engine."""

    push: str
    """An id that all requests of one push share."""
    buckets: list[WeightBucket] = []
    expected_digests: dict[Role, str] | None = None
    """The `combined_digest` that the trainer expects for each role. Setting it ends the push."""
