"""Separates MTP layers from a target's tensors. Engines hold them as their draft."""

from collections.abc import Iterable, Iterator, Sequence

from sglang_bridge.protocol import Layout, TargetModelInfo
from sglang_bridge.weights.tensors import Tensors
from weight_sync.sources.base import Named, Source
from weight_sync.sources.hf_names import adapt_to_sglang
from weight_sync.sources.tensors import TensorSource


def names_in(layouts: Iterable[Layout]) -> set[str]:
    """Returns the checkpoint tensors that models with these layouts load."""
    return {n for layout in layouts for n in (*(s.name for s in layout.shards), *layout.unsliced)}


class MtpLayers:
    """Collects the tensors of the `drafts` layouts, on the host, from a pass over a target."""

    def __init__(self, targets: Sequence[Layout], drafts: Sequence[Layout]) -> None:
        self.layouts = drafts
        self._names = names_in(drafts)
        self._own = self._names - names_in(targets) if drafts else set()
        self._found: Tensors = {}

    def taken_from(self, tensors: Iterable[Named]) -> Iterator[Named]:
        """Yields the tensors that the target loads, and keeps those that MTP layers do."""
        for name, tensor in tensors:
            if name in self._names and name not in self._found:
                self._found[name] = tensor.cpu()
            if name not in self._own:
                yield name, tensor

    def source(self, fallback: Source | None, served: TargetModelInfo) -> Source | None:
        """Returns the layers that the target had, or else those in `fallback`, if there are any."""
        if self._own and self._own.isdisjoint(self._found) and fallback:
            adapted = adapt_to_sglang(fallback.tensors(served), served, self.layouts)
            self._found |= {name: tensor for name, tensor in adapted if name in self._own}
        return None if self._own.isdisjoint(self._found) else TensorSource(self._found.items())
