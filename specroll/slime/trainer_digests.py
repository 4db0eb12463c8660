"""Computes the digests that engines should report, from the weights in slime's train actors."""

from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from transformers import AutoConfig

from sglang_bridge.protocol import Role, TargetModelInfo
from specroll.console import note
from specroll.slime import framework, shared_store
from specroll.slime.settings import KEY, SlimeSettings
from specroll.slime.shared_store import FleetInfo, LayoutDigests
from specroll.user_code import load_function
from weight_sync import SourceError
from weight_sync.distributed import broadcast_from_rank0
from weight_sync.sources.base import Named
from weight_sync.sources.megatron import Converter, MegatronSource, named_weights
from weight_sync.verify import ANY, expectation_of

_WRAPPERS = "module.module."


def _slimes_converter(args: Namespace) -> Converter | None:
    """Returns slime's converter and quantiser for this model, in one of its train actors."""
    if (to_hf := framework.converter(args)) is None:
        return None
    config = AutoConfig.from_pretrained(args.hf_checkpoint, trust_remote_code=True)  # as slime does
    family = args.model_name or type(config).__name__.lower()
    quantisation = getattr(config, "quantization_config", None)

    def convert(name: str, tensor: Tensor) -> Iterable[Named]:
        converted: list[Named] = to_hf(args, family, _WRAPPERS + name, tensor, quantisation)
        return converted

    return convert


class TrainerDigests:
    """Digests the target and its MTP layers. Every rank must make the same calls."""

    def __init__(self, args: Namespace, settings: SlimeSettings, model: Sequence[Any]) -> None:
        self._args, self._model = args, model
        own = load_function(settings.converter) if settings.converter else None
        self._converters = [one for one in (own, _slimes_converter(args)) if one]
        self.failed: set[Role] = set()
        """The models whose parameters could not be converted."""

    def _convert(self, name: str, tensor: Tensor) -> Iterable[Named] | None:
        results = (convert(name, tensor) for convert in self._converters)
        return next((result for result in results if result is not None), None)

    def _weights(self) -> Iterable[Named]:
        if (named := framework.named_weights(self._args, self._model)) is not None:
            return ((name.removeprefix(_WRAPPERS), tensor) for name, tensor in named)
        return named_weights(self._model)

    def _digests(self, role: Role, served: TargetModelInfo, ids: Sequence[str]) -> LayoutDigests:
        """Returns the digests for each layout on rank 0. The other ranks only send their shards."""
        if not ids or role in self.failed:
            return {}
        layouts = [shared_store.layout(key) for key in ids if dist.get_rank() == 0]
        weights = [one for one in self._weights() if ("mtp.layers." in one[0]) == (role == "draft")]
        found, failure = {}, None
        try:
            if source := MegatronSource(self._model, self._convert, weights):
                expected = expectation_of(role, source, served, layouts)
                found = {layout.id: expected.digests(layout) for layout in layouts}
        except SourceError as error:
            failure = str(error)
        if failure := broadcast_from_rank0(failure):
            self.failed.add(role)
            note(
                f"The engines' {role} is not compared with the trainer's. {failure} Set "
                f"{KEY}.converter, or watch slime's train/train_rollout_logprob_abs_diff."
            )
        return {} if failure else found

    def of_target(self, fleet: FleetInfo) -> LayoutDigests:
        return self._digests("target", fleet.served, fleet.layouts)

    def of_mtp(self, fleet: FleetInfo) -> LayoutDigests:
        """Digests only the MTP parameters, although an engine's draft may load others too."""
        found = self._digests("draft", fleet.served, fleet.mtp_layouts)
        return {key: [digest or ANY for digest in digests] for key, digests in found.items()}
