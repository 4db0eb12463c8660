"""Reads a megatron-core GPTModel under tensor, pipeline, expert and data parallelism.

Every rank lists the shards that it holds. Then one owner of each shard sends it to rank 0, in
batches, so no other rank allocates anything and the kind of parallelism doesn't matter.
"""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sglang_bridge.protocol import TargetModelInfo
from specroll_core.megatron_utils import unwrapped
from weight_sync.errors import SourceError
from weight_sync.sources.base import Named, sharded_signature
from weight_sync.sources.megatron_names import UNSUPPORTED, VOCABULARY, BuiltInConverter

Converter = Callable[[str, Tensor], Iterable[Named] | None]
"""Turns one whole Megatron parameter into Hugging Face tensors. None asks for the built-in way."""

_BATCH_BYTES = 128 * 2**20
_LAYER = re.compile(r"^decoder\.layers\.(\d+)")
_EXPERT_FORMS = (
    re.compile(r"\.experts\.local_experts\.(?P<index>\d+)\.(?P<kind>linear_fc[12]\.[a-z]+)$"),
    re.compile(r"\.experts\.(?P<kind>linear_fc[12]\.[a-z]+)(?P<index>\d+)$"),  # grouped GEMM
)


@dataclass(frozen=True)
class _Shard:
    """Slice `index` of the `count` tensor-parallel slices of one parameter, along `dim`."""

    name: str
    dim: int
    index: int
    count: int
    shape: tuple[int, ...]
    dtype: torch.dtype


def is_megatron(module: nn.Module) -> bool:
    """Returns whether `module` is a `GPTModel`, wrapped or not, without importing Megatron."""
    gpt = sys.modules.get("megatron.core.models.gpt")  # whoever has such a model has imported it
    return gpt is not None and isinstance(unwrapped(module), gpt.GPTModel)


def _global_name(model: Any, name: str) -> str:
    """Numbers a local parameter's layer and expert as in the whole model."""
    from megatron.core import parallel_state as state

    layers = model.decoder.layers
    name = _LAYER.sub(
        lambda found: f"decoder.layers.{layers[int(found[1])].layer_number - 1}", name
    )
    per_rank = (model.config.num_moe_experts or 0) // state.get_expert_model_parallel_world_size()
    for form in _EXPERT_FORMS:
        if found := form.search(name):
            expert = state.get_expert_model_parallel_rank() * per_rank + int(found["index"])
            return f"{name[: found.start()]}.experts.{found['kind']}{expert}"
    return name


def named_weights(chunks: Sequence[Any]) -> Iterator[Named]:
    """Yields this rank's parameters and router biases, under their names in the whole model."""
    for model in map(unwrapped, chunks):
        biases = (named for named in model.named_buffers() if named[0].endswith("expert_bias"))
        for name, tensor in (*model.named_parameters(), *biases):
            if name != "output_layer.weight" or not model.share_embeddings_and_output_weights:
                yield _global_name(model, name), tensor


def _shard_of(name: str, tensor: Any) -> _Shard:
    from megatron.core import parallel_state as state

    is_split = getattr(tensor, "tensor_model_parallel", False)
    if not is_split or getattr(tensor, "parallel_mode", None) == "duplicated":
        return _Shard(name, 0, 0, 1, tuple(tensor.shape), tensor.dtype)
    if ".experts." in name:
        group = state.get_expert_tensor_parallel_group()
    else:
        group = state.get_tensor_model_parallel_group()
    dim = 1 if "linear_fc2.weight" in name else tensor.partition_dim  # grouped experts say 0
    return _Shard(name, dim, group.rank(), group.size(), tuple(tensor.shape), tensor.dtype)


class MegatronSource:
    """A source that gathers a Megatron model's chunks on rank 0. Every rank must construct it.

    `converter` comes before the built-in one. `weights` replaces `named_weights(chunks)`.
    """

    repeatable = True
    collective = True

    def __init__(
        self,
        chunks: Sequence[Any],
        converter: Converter | None = None,
        weights: Iterable[Named] | None = None,
    ) -> None:
        self._config, self._converter = unwrapped(chunks[0]).config, converter
        for chunk in chunks:
            # Such a model gets the optimizer's last step only during its next forward pass.
            if hasattr(chunk, "start_param_sync") and chunk.ddp_config.overlap_param_gather:
                chunk.start_param_sync(force_sync=True)
        self.device = next(chunks[0].parameters()).device
        named = named_weights(chunks) if weights is None else weights
        self._local = {_shard_of(name, tensor): tensor.detach() for name, tensor in named}

        per_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(per_rank, list(self._local))
        self._owners: dict[str, dict[_Shard, int]] = defaultdict(dict)
        for rank, shards in enumerate(per_rank):
            for shard in shards:
                self._owners[shard.name].setdefault(shard, rank)
        if converter is None:  # so that every rank fails, and before any transfer
            for name in self._owners:
                self._require_known(name)

    def __len__(self) -> int:
        """Returns the number of parameters on all ranks together."""
        return len(self._owners)

    def signature(self) -> str | None:
        return sharded_signature({shard.name: tensor for shard, tensor in self._local.items()})

    def _require_known(self, name: str) -> None:
        advice = "Give a converter function, or the model's tensors under their Hugging Face names."
        if options := [option for option in UNSUPPORTED if getattr(self._config, option, False)]:
            raise SourceError(f"specroll cannot convert a model with {options[0]}. {advice}")
        if BuiltInConverter(self._config).name_of(name) is None:
            raise SourceError(f"Megatron's {name} has no Hugging Face name here. {advice}")

    def _batches(self) -> Iterator[list[str]]:
        """Groups the parameters into runs of about `_BATCH_BYTES`, alike on every rank."""
        names, size = [], 0
        for name, owners in self._owners.items():
            names.append(name)
            size += sum(math.prod(shard.shape) * shard.dtype.itemsize for shard in owners)
            if size >= _BATCH_BYTES:
                yield names
                names, size = [], 0
        yield names

    def _exchange(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Moves some parameters to rank 0, and returns there each one's stack of shards."""
        rank, stacks, transfers = dist.get_rank(), {}, []
        for name in names:
            owners = self._owners[name]
            if rank:
                own = (self._local[shard] for shard, owner in owners.items() if owner == rank)
                transfers += [dist.P2POp(dist.isend, shard.contiguous(), 0) for shard in own]
            elif (first := next(iter(owners))).count == 1 and first in self._local:
                stacks[name] = self._local[first][None]
            else:
                shape = (first.count, *first.shape)
                stacks[name] = stack = torch.empty(shape, dtype=first.dtype, device=self.device)
                for shard, owner in owners.items():
                    if owner == 0:
                        stack[shard.index] = self._local[shard]
                    else:
                        transfers.append(dist.P2POp(dist.irecv, stack[shard.index], owner))
        # In a batch they use the group's communicator. Alone, each pair of ranks would make one.
        for work in dist.batch_isend_irecv(transfers) if transfers else ():
            work.wait()
        return stacks

    def _joined(self, name: str, stack: Tensor) -> Tensor:
        """Returns the whole parameter of which `stack` has the shards."""
        first = next(iter(self._owners[name]))
        if first.count == 1:
            return stack[0]
        if re.search(r"linear_fc1\.(weight|bias)", first.name) and self._config.gated_linear_unit:
            # Each rank holds its gate rows, and then its up rows.
            return torch.cat([half.flatten(0, 1) for half in stack.chunk(2, 1)])
        return stack.movedim(0, first.dim).flatten(first.dim, first.dim + 1)

    def _convert(self, name: str, tensor: Tensor, served: TargetModelInfo) -> list[Named]:
        if name.endswith(tuple(VOCABULARY)):
            tensor = tensor[: served.vocab_size]
        try:
            if self._converter and (converted := self._converter(name, tensor)) is not None:
                return list(converted)
        except Exception as error:
            raise SourceError(f"The converter failed on Megatron's {name}: {error!r}") from error
        self._require_known(name)
        return BuiltInConverter(self._config, served.architecture)(name, tensor) or []

    def tensors(self, served: TargetModelInfo) -> Iterator[Named]:
        failure = None
        for stacks in map(self._exchange, self._batches()):
            for name in list(stacks):
                whole = self._joined(name, stacks.pop(name))
                try:
                    yield from () if failure else self._convert(name, whole, served)
                except SourceError as error:  # the other ranks go on sending
                    failure = error
        if failure:
            raise failure
