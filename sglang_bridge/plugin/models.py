"""This scheduler's target and EAGLE3 draft, as things to vet, load and digest."""

from collections.abc import Callable, Collection
from typing import Any

from draft import VocabMap
from sglang_bridge import versions
from sglang_bridge.cpu import linear
from sglang_bridge.plugin import layout, live_draft, ranks, steps
from sglang_bridge.plugin.dry_run import dry_run_load
from sglang_bridge.protocol import Digests, Layout, Role, WeightDigests
from sglang_bridge.weights.digest import combined_digest, digests
from sglang_bridge.weights.tensors import Tensors, dtype_name
from sglang_bridge.weights.validate import WeightValidator, peaks


class LiveModel:
    """Every rank makes the same calls, because the ranks confer in most of them."""

    def __init__(self, module: Any, experts_stay: bool) -> None:
        self.module = module
        self.unproved = False
        self.is_in_mid_push = False
        """Of another client, which has yet to flush the cache or resume the engine."""
        self._rewritten: set[str] = set()
        self._experts_stay = experts_stay
        self._traced_at: list[int] = []
        self._tracing = layout.Tracing()
        mine = ranks.run_on_all_ranks(self._trace)
        opaque = {name: dtype_name(held.dtype) for name, held in mine.opaque.items()}
        shards = [s for rank in ranks.gather([shard for shard, _ in mine.pieces]) for s in rank]
        self.validator = WeightValidator(
            Layout(
                shards=shards,
                opaque=opaque,
                opaque_bytes=sum(ranks.gather(sum(held.nbytes for held in mine.opaque.values()))),
                unsliced=layout.checkpoint_names(module, opaque),
                shared=self._shared_names(),
            )
        )

    def mark_dirty(self) -> None:
        self.unproved = True
        self._rewritten.clear()

    def finish_update(self, *, verified: bool) -> None:
        self.unproved, self.is_in_mid_push = not verified, False

    def note_rewritten(self, tensors: Tensors) -> None:
        """Once another client has replaced all of it, it is that client's to vouch for."""
        if self.unproved:
            self._rewritten.update(self._canonical(tensors))
            self.unproved = bool(self.validator.missing(self._rewritten))

    def _own_names(self) -> dict[str, str]:
        return {name: name for name, _ in self.module.named_parameters()}

    def _shared_names(self) -> list[str]:
        return []

    def _trace(self) -> layout.Tracing:
        addresses = [parameter.data_ptr() for parameter in self.module.parameters()]
        if addresses != self._traced_at:  # post-processing can give a parameter new memory
            self._tracing = layout.trace(self.module, self._own_names(), self._experts_stay)
            self._traced_at = addresses
        return self._tracing

    def _canonical(self, tensors: Tensors) -> Tensors:
        """Under the layout's names, from the other spellings that SGLang's loader takes."""
        return {
            f"model.{n}" if self.validator.knows(f"model.{n}") else n: t for n, t in tensors.items()
        }

    def check(self, tensors: Tensors, *, ours: bool, whole: bool) -> None:
        """On this rank alone, and without touching the model, so any thread may call it."""
        named = tensors if ours else self._canonical(tensors)
        self.validator.check(named, peaks(named), strict=ours)
        if whole:
            self.validator.check_complete(named)

    def dry_run_load(self, tensors: Tensors, *, ours: bool) -> None:
        """Refuses what `check` could not place, if SGLang's loader would trip over it."""
        if not layout.is_traced(self.module):  # some loaders write from threads, out of our sight
            return
        unplaced = {name: t for name, t in tensors.items() if not self.validator.knows(name)}
        written = ranks.run_on_all_ranks(
            lambda: dry_run_load(self.module, unplaced) if unplaced else set()
        )
        if ours and unplaced:
            # Checkpoints carry KV-cache scales that an engine may have no use for.
            needed = {name for name in unplaced if not name.endswith("_scale")}
            if unknown := needed.difference(*ranks.gather(written)):
                raise ranks.Refusal(f"the engine has no tensor named {min(unknown)}")

    def load(self, tensors: Tensors) -> None:
        type(self.module).load_weights(self.module, tensors.items())

    def write(self, load: Callable[[], object]) -> None:
        try:
            ranks.run_on_all_ranks(load)
        except ranks.Refusal as refusal:
            self.mark_dirty()
            raise ranks.Refusal(f"the load failed with some weights written: {refusal}") from None

    def digests(self) -> Digests:
        def mine() -> tuple[list[str], dict[str, str]]:
            tracing = self._trace()
            opaque = dict(zip(tracing.opaque, digests(tracing.opaque.values()), strict=True))
            return digests(held for _, held in tracing.pieces), opaque

        everyone = ranks.gather(ranks.run_on_all_ranks(mine))
        return Digests(
            shards=[digest for shards, _ in everyone for digest in shards],
            opaque={
                n: combined_digest(opaque.get(n, "") for _, opaque in everyone)
                for n in everyone[0][1]
            },
        )


def _draft_name(name: str) -> str:
    return name.removeprefix("model.").replace("layers.0.", "midlayer.")


class LiveEagle3(LiveModel):
    """The draft's own tensors and its map. Whatever it shares belongs to the target."""

    def __init__(self, draft: live_draft.LiveDraft, target: Any) -> None:
        self._draft = draft
        self._target = target
        super().__init__(draft.model, experts_stay=False)

    def _names(self, *, shared: bool) -> dict[str, str]:
        targets = {parameter.data_ptr() for parameter in self._target.parameters()}
        return {
            name: _draft_name(name)
            for name, parameter in self.module.named_parameters(remove_duplicate=False)
            if (parameter.data_ptr() in targets) == shared
        }

    def _own_names(self) -> dict[str, str]:
        return self._names(shared=False)

    def _shared_names(self) -> list[str]:
        return list(self._names(shared=True).values())

    def _trace(self) -> layout.Tracing:
        weights, d2t = super()._trace(), self._draft.d2t()
        return layout.Tracing([*weights.pieces, layout.piece("d2t", d2t)], weights.opaque)

    def _canonical(self, tensors: Tensors) -> Tensors:
        # SGLang takes any name that contains "d2t" for the map.
        return {"d2t" if "d2t" in n else _draft_name(n): t for n, t in tensors.items()}

    def check(self, tensors: Tensors, *, ours: bool, whole: bool) -> None:
        if not self._draft.has_map and "d2t" not in self._canonical(tensors):
            tensors = tensors | {"d2t": self._draft.d2t()}
        super().check(tensors, ours=ours, whole=whole)
        if (d2t := self._canonical(tensors).get("d2t")) is not None:
            if not self._draft.has_map and d2t.any():
                raise ValueError("d2t cannot be added to a draft that started without a map")
            VocabMap.from_d2t(d2t.cpu(), self._target.config.vocab_size)

    def load(self, tensors: Tensors) -> None:
        # SGLang moves pushed tensors to the GPU, and then adds a CPU range to the map.
        super().load({name: t.cpu() if "d2t" in name else t for name, t in tensors.items()})
        self._draft.refresh_map()
        steps.note_new_draft()


_models: dict[Role, LiveModel] = {}


def of(manager: Any) -> dict[Role, LiveModel]:
    if not _models:
        runner = manager.tp_worker.model_runner
        args = manager.scheduler.server_args
        moved = args.enable_eplb or args.ep_num_redundant_experts
        stay = not moved and args.init_expert_location == "trivial"
        found: dict[Role, LiveModel] = {"target": LiveModel(runner.model, stay)}
        if draft := live_draft.current():
            found["draft"] = LiveEagle3(draft, runner.model)
        _models.update(found)
    return _models


def one(manager: Any, role: Role) -> LiveModel:
    if role not in of(manager):
        raise ranks.Refusal("this engine was started without an EAGLE3 draft")
    return of(manager)[role]


def require_awake(manager: Any) -> None:
    if "weights" in manager.offload_tags:  # on a GPU, touching them would kill the engine
        raise ranks.Refusal("the engine's weights are released; resume their memory first")


def end_foreign_push() -> None:
    if "target" in _models:
        _models["target"].is_in_mid_push = False


def weight_digests(manager: Any, roles: Collection[Role]) -> WeightDigests:
    require_awake(manager)
    if roles:
        linear.refresh_copies()  # of which only the CPU engine has any
    in_session = versions.installed().has_update_sessions and manager._session is not None
    return WeightDigests(
        roles={role: one(manager, role).digests() for role in roles},
        unproved=[role for role, model in of(manager).items() if model.unproved],
        in_mid_push=in_session or one(manager, "target").is_in_mid_push,
    )
