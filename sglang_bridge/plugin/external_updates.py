"""Validates weight updates from other clients, such as slime, just before SGLang loads them."""

import math
from collections.abc import Iterable, Iterator, Sized
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sglang_bridge.hooks import Hook
from sglang_bridge.plugin import ranks
from sglang_bridge.plugin.live_model import LiveModel
from sglang_bridge.weights.tensors import Tensors
from sglang_bridge.weights.validate import WeightMismatchError, peaks
from specroll_core.weight_files import map_files, weight_files

_BATCH_BYTES = 2**28


class ExternalUpdate:
    """One update request from another client, whose load is made to validate first."""

    def __init__(self, model: LiveModel) -> None:
        self._model = model
        self._whole = model.loads_whole
        self._has_synced_ranks = False

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Validates the weights on all ranks and loads them, in place of the model's method.

        A custom loader may stream a whole target, which no rank could hold. Only the first batch
        of that is validated before any write, and each later one just before it is loaded.
        """
        stream = iter(weights)
        limit = math.inf if self._whole or isinstance(weights, Sized) else _BATCH_BYTES

        def next_batch() -> Tensors:
            tensors, size = {}, 0
            for name, tensor in stream:
                tensors[name] = tensor
                size += tensor.nbytes
                if size >= limit:
                    break
            self._model.check(tensors, strict=False, whole=self._whole)
            return tensors

        self._has_synced_ranks = True
        first = ranks.run_on_all_ranks(next_batch)
        self._model.dry_run_load(first, strict=False)
        names = list(first)

        def streamed(batch: Tensors) -> Iterator[tuple[str, Tensor]]:
            while batch:  # with no collective, since ranks may get different tensors
                yield from batch.items()
                batch.clear()
                batch = next_batch()
                names.extend(batch)

        module = self._model.module
        if limit == math.inf:
            self._model.write(lambda: self._model.load(first))
        else:  # in one call, since a loader pairs tensors that it fuses
            self._model.write(lambda: type(module).load_weights(module, streamed(first)))
        self._model.record_rewritten(dict.fromkeys(names, torch.empty(0)))

    def load_directly(self, original: Hook, weights: list[tuple[str, Tensor]]) -> None:
        """Validates and loads the `direct` format, whose tensors are already this rank's slices."""

        def check() -> None:
            if self._whole:
                raise WeightMismatchError(
                    "a draft needs its map, which the direct format cannot carry"
                )
            parameters = dict(self._model.module.named_parameters())
            for name, tensor in weights:
                if name not in parameters or tensor.shape != parameters[name].shape:
                    raise WeightMismatchError(
                        f"no parameter is {name} of shape {tuple(tensor.shape)}"
                    )
            peaks(dict(weights))

        self._has_synced_ranks = True
        ranks.run_on_all_ranks(check)
        self._model.write(lambda: original(self._model.module, weights))

    def run(self, original: Hook, manager: Any, request: Any) -> Any:
        """Runs SGLang's handler for `request` with loads intercepted, and returns its reply.

        A rank that never reaches the load still joins the collective that the load begins with, so
        that no other rank waits for it.
        """
        global _active
        _active, self._model.module.load_weights = self, self.load_weights
        try:
            reply = original(manager, request)
        except Exception as error:
            if not self._has_synced_ranks:  # other ranks may have got as far as the load
                ranks.raise_if_any_failed(ranks.describe(error))
            raise
        finally:
            _active = None
            del self._model.module.load_weights
        if not self._has_synced_ranks:
            ranks.raise_if_any_failed(None if reply.success else reply.message)
        return reply


_active: ExternalUpdate | None = None


def load_directly(original: Hook, model: Any, weights: list[tuple[str, Tensor]]) -> None:
    """Hooks SGLang's `direct` loader, to validate its weights during an `ExternalUpdate`."""
    if _active is None:
        original(model, weights)
    else:
        _active.load_directly(original, weights)


def validate_checkpoint(target: LiveModel, request: Any) -> Tensors:
    """Validates the checkpoint of an update from disk, and returns its memory-mapped tensors.

    This must run before SGLang's handler, which unpacks quantised weights before it opens a file.
    Formats other than safetensors are not read, and give no tensors.
    """

    def checked() -> Tensors:
        readable = request.load_format in (None, "auto", "safetensors")
        tensors = map_files(weight_files(Path(request.model_path))) if readable else {}
        target.check(tensors, strict=False, whole=False)
        return tensors

    tensors = ranks.run_on_all_ranks(checked)
    if not target.validator.layout.opaque:
        target.dry_run_load(tensors, strict=False)
    return tensors
