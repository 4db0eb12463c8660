"""Validates, loads and digests one model of this scheduler process."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from sglang_bridge.plugin import depth, first_load, layout, ranks
from sglang_bridge.protocol import Digests, TensorSpec
from sglang_bridge.tracing.trace import loaded_names
from sglang_bridge.weights import delta
from sglang_bridge.weights.digest import combined_digest, digests
from sglang_bridge.weights.host_loops import Change
from sglang_bridge.weights.tensors import Tensors, in_batches, specs_of
from sglang_bridge.weights.validate import WeightValidator, peaks

_STEP_BYTES, _CPU_SCAN_BYTES = 2**30, 64 * 2**20


class LiveModel:
    """A model in the engine, with its layout and whether its weights are verified.

    `specs` describes its checkpoint. A draft has a `target`, whose tensors it may share, and a push
    must not carry the names in `shared`. Every rank must make the same calls, because most of them
    contain a collective.
    """

    loads_whole = False
    """Whether a push must bring all its tensors, and is loaded at once or not at all."""

    def __init__(
        self,
        module: Any,
        specs: Sequence[TensorSpec],
        target: Any = None,
        shared: Sequence[str] = (),
    ) -> None:
        self.module = module
        self.is_unverified = False
        self.is_in_mid_push = False
        """Whether another client has written, and has yet to flush the cache or resume."""
        self.is_repacked = any(ranks.gather(first_load.has_repacked(module)))
        self._rewritten: set[str] = set()
        self._tracing = ranks.run_on_all_ranks(lambda: layout.trace_rank(module, specs, target))
        self._untraceable = {n: s for r in ranks.gather(self._tracing.failed) for n, s in r.items()}
        self.validator = WeightValidator(
            layout.gather_layout(self._tracing, specs, self.state(), shared)
        )
        self._is_cpu = next(module.parameters()).is_cpu
        is_processed = self.is_repacked or getattr(module, "quant_config", None) is not None
        is_plain = not (is_processed or self._tracing.derived)
        self.takes_deltas_last = all(ranks.gather(self._is_cpu and is_plain))
        """Whether the weights are on the host, and no tensor is computed from them."""

    def state(self) -> Tensors:
        """Returns the tensors that are pushed and digested with the weights, and held elsewhere."""
        return {}

    def mark_dirty(self) -> None:
        """Marks the weights as unverified, because a write is about to start or has failed."""
        self.is_unverified = True
        self._rewritten.clear()

    def finish_update(self, *, verified: bool) -> None:
        """Ends a push, and records whether its digests matched the trainer's."""
        self.is_unverified = not verified
        self.is_in_mid_push = False

    def record_rewritten(self, tensors: Tensors) -> None:
        """Records tensors that another client wrote, and clears the unverified mark once all are.

        From then on, that client is responsible for the weights.
        """
        if self.is_unverified:
            self._rewritten.update(self._canonical(tensors))
            self.is_unverified = bool(self.validator.missing(self._rewritten))

    def _spelling(self, name: str) -> str:
        """Returns the layout's name for a tensor, which SGLang's loader may take under others."""
        return f"model.{name}" if self.validator.knows(f"model.{name}") else name

    def _canonical(self, tensors: Tensors) -> Tensors:
        return {self._spelling(name): tensor for name, tensor in tensors.items()}

    def check(self, tensors: Tensors, *, strict: bool, whole: bool) -> None:
        """Raises a `ValueError` if the tensors do not match this model's layout.

        `strict` is for specroll's pushes, which must use the layout's exact names. `whole` requires
        every tensor of the model. There is no collective and no write, so any thread may call this.
        """
        named = tensors if strict else self._canonical(tensors)
        self.validator.check(named, peaks(named), strict=strict)
        if whole:
            self.validator.check_complete(named)

    def dry_run_load(self, tensors: Tensors, *, strict: bool) -> None:
        """Tries the tensors that the layout does not cover on SGLang's loader, without writing.

        It raises `Refusal` if the loader would fail or, with `strict`, would skip a tensor.
        """
        untraced = [
            spec
            for spec in specs_of({n: t for n, t in tensors.items() if not self.validator.knows(n)})
            if self._untraceable.get(spec.name) != spec.shape
            and not self.validator.ignores(spec.name)
        ]
        written = ranks.run_on_all_ranks(
            lambda: loaded_names(self.module, untraced) if untraced else set()
        )
        if strict and untraced:
            # Checkpoints carry KV-cache scales that an engine may have no use for.
            needed = {spec.name for spec in untraced if not spec.name.endswith("_scale")}
            if unknown := needed.difference(self.validator.layout.unsliced, *ranks.gather(written)):
                raise ranks.Refusal(f"the engine has no tensor named {min(unknown)}")

    def load(self, tensors: Tensors) -> None:
        """Loads tensors with SGLang's loader, even while `ExternalUpdate` intercepts it."""
        type(self.module).load_weights(self.module, tensors.items())

    def write(self, load: Callable[[], object]) -> None:
        """Runs `load` on every rank. If any fails, marks the model dirty and raises `Refusal`."""
        try:
            ranks.run_on_all_ranks(load)
        except ranks.Refusal as refusal:
            self.mark_dirty()
            raise ranks.Refusal(f"the load failed with some weights written: {refusal}") from None

    def apply(self, deltas: Sequence[delta.Delta]) -> None:
        """Writes this rank's part of some deltas, and computes the derived tensors again."""
        delta.apply(self._changes(deltas).values())
        self._tracing.derive()

    def apply_last(self, deltas: Sequence[delta.Delta]) -> Digests:
        """Ends a push with some deltas, if `takes_deltas_last`, and returns this rank's digests.

        One pass over memory writes and reads back, which proves the weights as no write follows.
        """
        known: dict[int, str] = {}
        self.write(lambda: known.update(delta.apply_and_digest(self._changes(deltas))))
        return self._digest_at_once(known)

    def _changes(self, deltas: Sequence[delta.Delta]) -> dict[int, Change]:
        """Returns the changes to this rank's shards, by their index."""
        return {
            index: (self._tracing.shards[index][1].view(), positions, values)
            for found in deltas
            for key, positions, values in found.by_shard()
            for index in self._indices_by_key.get(key, ())
        }

    @cached_property
    def _indices_by_key(self) -> dict[int, list[int]]:
        found = defaultdict(list)
        for index, (shard, _) in enumerate(self._tracing.shards):
            found[delta.shard_key(shard)].append(index)
        return found

    def digest_gradually(self, found: Digests) -> Iterator[None]:
        """Fills `found` from this rank's weights, and yields after every few milliseconds."""
        return self._digest(found, _CPU_SCAN_BYTES if self._is_cpu else _STEP_BYTES, {})

    def _digest_at_once(self, known: Mapping[int, str]) -> Digests:
        found = Digests(shards=[], opaque={})
        ranks.run_on_all_ranks(lambda: list(self._digest(found, _STEP_BYTES, known)))
        return found

    def _digest(self, found: Digests, step: int, known: Mapping[int, str]) -> Iterator[None]:
        slots, shards = self._tracing.opaque, self._tracing.shards
        views = (region.view() for at, (_, region) in enumerate(shards) if at not in known)
        tensors = chain((slot.tensor for slot in slots), views, self.state().values())
        every: list[str] = []
        for batch in in_batches(tensors, step):
            every += digests(batch)
            yield
        read = iter(every[len(slots) :])
        found.shards = [known.get(at) or next(read) for at in range(len(shards))] + list(read)
        found.opaque = {slot.name: digest for slot, digest in zip(slots, every, strict=False)}
        found.stale = self._tracing.stale()

    def digests(self, local: Digests | None = None) -> Digests:
        """Returns the digests of all ranks. Each computes its own, unless they are in `local`."""
        per_rank = ranks.gather(local or self._digest_at_once({}))
        return Digests(
            shards=[digest for rank in per_rank for digest in rank.shards],
            opaque={
                name: combined_digest(rank.opaque.get(name, "") for rank in per_rank)
                for name in self.validator.layout.opaque
            },
            stale=sorted({name for rank in per_rank for name in rank.stale}),
        )


class LiveDraft(LiveModel):
    """A draft with weights of its own, less the tensors that it shares with the target.

    A subclass is needed only if `worker`, SGLang's for the algorithm, holds state beside them.
    """

    def __init__(self, worker: Any, runner: Any, target: Any) -> None:
        self.module = runner.model
        shared = layout.shared_names(self.module, target)
        specs = [spec for spec in self._checkpoint(runner) if spec.name not in shared]
        super().__init__(self.module, specs, target, shared)

    def _checkpoint(self, runner: Any) -> list[TensorSpec]:
        """Returns the tensors that SGLang's loader must be given."""
        return first_load.pushed_tensors(runner)

    def load(self, tensors: Tensors) -> None:
        super().load(tensors)
        depth.on_new_draft()
