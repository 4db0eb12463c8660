"""Validates, loads and digests the target and the draft of this scheduler process."""

from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, cast

from torch import Tensor

from sglang_bridge import versions
from sglang_bridge.cpu import linear
from sglang_bridge.plugin import first_load, layout, live_draft, prefix_cache, ranks, steps
from sglang_bridge.protocol import Digests, Role, Shard, TensorSpec, WeightDigests
from sglang_bridge.tracing.memory import Region
from sglang_bridge.tracing.trace import loaded_names
from sglang_bridge.weights import delta
from sglang_bridge.weights.digest import MAP_TENSOR, combined_digest, digests
from sglang_bridge.weights.tensors import Tensors, in_batches, specs_of
from sglang_bridge.weights.validate import WeightValidator, peaks
from specroll_core.vocab import VocabMap

_STEP_BYTES_ON_CPU, _STEP_BYTES_ON_GPU = 64 * 2**20, 2**30


class LiveModel:
    """A model in the engine, with its layout and whether its weights are verified.

    `specs` describes its checkpoint. A draft has a `target`, whose tensors it may share. Every rank
    must make the same calls, because most of them contain a collective.
    """

    def __init__(self, module: Any, specs: Sequence[TensorSpec], target: Any = None) -> None:
        self.module = module
        self.is_unverified = False
        self.is_in_mid_push = False
        """Whether another client has written, and has yet to flush the cache or resume."""
        self.is_repacked = any(ranks.gather(first_load.has_repacked(module)))
        self._rewritten: set[str] = set()
        self._tracing = ranks.run_on_all_ranks(lambda: layout.trace_rank(module, specs, target))
        self._untraceable = {n: s for r in ranks.gather(self._tracing.failed) for n, s in r.items()}
        self.validator = WeightValidator(layout.gather_layout(self._tracing, specs))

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

    def _views(self) -> Iterator[Tensor]:
        """Yields the live memory of each of this rank's shards."""
        return (region.view() for _, region in self._tracing.shards)

    def _canonical(self, tensors: Tensors) -> Tensors:
        """Renames tensors from the other spellings that SGLang's loader takes to the layout's."""
        return {
            f"model.{n}" if self.validator.knows(f"model.{n}") else n: t for n, t in tensors.items()
        }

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
        for key, positions, values in (one for found in deltas for one in found.by_shard()):
            for region in self._regions_by_key.get(key, ()):
                delta.apply(region.view(), positions, values)
        self._tracing.derive()

    @cached_property
    def _regions_by_key(self) -> dict[int, list[Region]]:
        found = defaultdict(list)
        for shard, region in self._tracing.shards:
            found[delta.shard_key(shard)].append(region)
        return found

    def digest_gradually(self) -> Generator[None, None, Digests]:
        """Digests this rank's live weights, and yields after every few milliseconds of work."""
        slots, found = self._tracing.opaque, []
        step = _STEP_BYTES_ON_CPU if next(self.module.parameters()).is_cpu else _STEP_BYTES_ON_GPU
        for batch in in_batches(chain((slot.tensor for slot in slots), self._views()), step):
            found += digests(batch)
            yield
        return Digests(
            shards=found[len(slots) :],
            opaque={slot.name: digest for slot, digest in zip(slots, found, strict=False)},
            stale=self._tracing.stale(),
        )

    def _local_digests(self) -> Digests:
        steps = self.digest_gradually()
        try:
            while True:
                next(steps)
        except StopIteration as finished:
            return cast(Digests, finished.value)

    def digests(self, local: Digests | None = None) -> Digests:
        """Returns the digests of all ranks. Each computes its own, unless they are in `local`."""
        per_rank = ranks.gather(local or ranks.run_on_all_ranks(self._local_digests))
        return Digests(
            shards=[digest for rank in per_rank for digest in rank.shards],
            opaque={
                name: combined_digest(rank.opaque.get(name, "") for rank in per_rank)
                for name in self.validator.layout.opaque
            },
            stale=sorted({name for rank in per_rank for name in rank.stale}),
        )


def _draft_name(name: str) -> str:
    return name.removeprefix("model.").replace("layers.0.", "midlayer.")


class LiveEagle3(LiveModel):
    """An EAGLE3 draft with its vocabulary map, less the tensors that it shares with the target."""

    def __init__(self, draft: live_draft.LiveDraft, target: Any) -> None:
        self._draft = draft
        self._target = target
        parameters = dict(draft.model.named_parameters(remove_duplicate=False))
        shared = [_draft_name(n) for n, p in parameters.items() if layout.is_shared(p, target)]
        # SGLang starts from a checkpoint that lacks a norm, and a push must still bring that.
        specs = specs_of({n: p for n, p in parameters.items() if "norm" in n})
        specs += first_load.checkpoint_of(draft.worker.draft_runner)
        named = {_draft_name(spec.name): spec for spec in specs}
        own = [
            spec.model_copy(update={"name": name})
            for name, spec in named.items()
            if not (name in shared or "d2t" in name or "t2d" in name)
        ]
        super().__init__(draft.model, own, target)
        size = len(draft.d2t())
        d2t = Shard(name=MAP_TENSOR, full_shape=(size,), dtype="int64", dim=0, start=0, stop=size)
        self.validator = WeightValidator(
            layout.gather_layout(self._tracing, own, extra=[d2t], shared=shared)
        )

    def _views(self) -> Iterator[Tensor]:
        return chain(super()._views(), [self._draft.d2t()])

    def _canonical(self, tensors: Tensors) -> Tensors:
        # SGLang takes any name that contains "d2t" for the map.
        return {"d2t" if "d2t" in n else _draft_name(n): t for n, t in tensors.items()}

    def check(self, tensors: Tensors, *, strict: bool, whole: bool) -> None:
        if not self._draft.has_map and "d2t" not in self._canonical(tensors):
            tensors = tensors | {"d2t": self._draft.d2t()}
        super().check(tensors, strict=strict, whole=whole)
        if (d2t := self._canonical(tensors).get("d2t")) is not None:
            if not self._draft.has_map and d2t.any():
                raise ValueError("d2t cannot be added to a draft that started without a map")
            VocabMap.from_d2t(d2t.cpu(), self._target.config.vocab_size)

    def load(self, tensors: Tensors) -> None:
        # SGLang moves pushed tensors to the GPU, and then adds a CPU range to the map.
        super().load({name: t.cpu() if "d2t" in name else t for name, t in tensors.items()})
        self._draft.refresh_map()
        steps.on_new_draft()


_models: dict[Role, LiveModel] = {}


def of(manager: Any) -> dict[Role, LiveModel]:
    """Returns the engine's models by role. The first call traces them, which is a collective."""
    if not _models:
        require_awake(manager)
        runner, mtp = manager.tp_worker.model_runner, live_draft.mtp_models(manager)
        specs = first_load.target_checkpoint(runner)
        found: dict[Role, LiveModel] = {"target": LiveModel(runner.model, specs)}
        if draft := live_draft.current():
            found["draft"] = LiveEagle3(draft, runner.model)
        elif len(mtp) == 1:
            specs = first_load.recorded_checkpoint(mtp[0]) or specs
            found["draft"] = LiveModel(mtp[0], specs, runner.model)
        _models.update(found)
    return _models


def one(manager: Any, role: Role) -> LiveModel:
    """Returns the model with this role, or raises `Refusal` if the engine has none."""
    if role not in of(manager):
        raise ranks.Refusal("this engine was started without a draft")
    return of(manager)[role]


def require_awake(manager: Any) -> None:
    """Raises `Refusal` if the engine's weights are offloaded."""
    if "weights" in manager.offload_tags:  # on a GPU, touching them would kill the engine
        raise ranks.Refusal("the engine's weights are released; resume their memory first")


def is_in_session(manager: Any) -> bool:
    """Returns whether one of SGLang's weight-update sessions is open."""
    if versions.installed().flags_open_sessions:
        return bool(manager._weight_update_in_progress)
    return versions.installed().has_update_sessions and manager._session is not None


def end_external_push() -> None:
    """Records that another client's push into the target has ended."""
    if "target" in _models:
        _models["target"].is_in_mid_push = False


def weight_digests(
    manager: Any, roles: Collection[Role], scanned: Mapping[Role, Digests] | None = None
) -> WeightDigests:
    """Returns the digests of the models in `roles`, and the push state of all models.

    `scanned` has this rank's digests, if a scan has computed them.
    """
    require_awake(manager)
    if roles:
        linear.refresh_copies()  # packed copies of weights, which only a CPU engine has
    return WeightDigests(
        roles={
            role: one(manager, role).digests(scanned[role] if scanned else None) for role in roles
        },
        unproved=[role for role, model in of(manager).items() if model.is_unverified],
        in_mid_push=is_in_session(manager) or one(manager, "target").is_in_mid_push,
        stale_cache=prefix_cache.is_stale(),
    )
