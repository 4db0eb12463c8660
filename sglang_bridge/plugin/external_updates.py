"""Vets the pushes of other clients, at the moment when SGLang would load them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from draft.weight_files import map_files, weight_files
from sglang_bridge.hooks import Hook
from sglang_bridge.plugin import ranks
from sglang_bridge.plugin.models import LiveModel
from sglang_bridge.weights.tensors import Tensors
from sglang_bridge.weights.validate import WeightMismatchError, peaks


class ExternalUpdate:
    def __init__(self, model: LiveModel, *, whole: bool) -> None:
        self._model = model
        self._whole = whole
        self._conferred = False

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        def checked() -> Tensors:
            tensors = dict(weights)
            self._model.check(tensors, ours=False, whole=self._whole)
            return tensors

        self._conferred = True
        tensors = ranks.run_on_all_ranks(checked)
        self._model.dry_run_load(tensors, ours=False)
        self._model.write(lambda: self._model.load(tensors))
        self._model.note_rewritten(tensors)

    def load_directly(self, original: Hook, weights: list[tuple[str, Tensor]]) -> None:
        """The `direct` format, which has each parameter as this rank holds it."""

        def check() -> None:
            if self._whole:
                raise WeightMismatchError(
                    "a draft needs its map, which the direct format cannot carry"
                )
            held = dict(self._model.module.named_parameters())
            for name, tensor in weights:
                if name not in held or tensor.shape != held[name].shape:
                    raise WeightMismatchError(
                        f"no parameter is {name} of shape {tuple(tensor.shape)}"
                    )
            peaks(dict(weights))

        self._conferred = True
        ranks.run_on_all_ranks(check)
        self._model.write(lambda: original(self._model.module, weights))

    def run(self, stock: Hook, manager: Any, request: Any) -> Any:
        try:
            with self._standing_in():
                reply = stock(manager, request)
        except Exception as error:
            if not self._conferred:  # other ranks may have got as far as the load
                ranks.vote(ranks.describe(error))
            raise
        if not self._conferred:
            ranks.vote(None if reply.success else reply.message)
        return reply

    @contextmanager
    def _standing_in(self) -> Iterator[None]:
        global _active
        _active, self._model.module.load_weights = self, self.load_weights
        try:
            yield
        finally:
            _active = None
            del self._model.module.load_weights


_active: ExternalUpdate | None = None


def load_directly(original: Hook, model: Any, weights: list[tuple[str, Tensor]]) -> None:
    if _active is None:
        original(model, weights)
    else:
        _active.load_directly(original, weights)


def validate_checkpoint(target: LiveModel, request: Any) -> Tensors:
    """Ahead of SGLang, which unpacks quantised weights before it opens a file."""

    def checked() -> Tensors:
        readable = request.load_format in (None, "auto", "safetensors")
        tensors = map_files(weight_files(Path(request.model_path))) if readable else {}
        target.check(tensors, ours=False, whole=False)
        return tensors

    tensors = ranks.run_on_all_ranks(checked)
    if not target.validator.layout.opaque:
        target.dry_run_load(tensors, ours=False)
    return tensors
