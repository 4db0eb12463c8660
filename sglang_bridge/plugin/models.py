"""Validates, loads and digests the target and the EAGLE3 draft of this scheduler process."""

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
    """A model in the engine, with its layout and whether its weights are verified.

    Every rank must make the same calls, because most of them contain a collective.
    """

    def __init__(self, module: Any, static_experts: bool) -> None:
        self.module = module
        self.is_unverified = False
        self.is_in_mid_push = False
        """Whether another client has written, and has yet to flush the cache or resume."""
        self._rewritten: set[str] = set()
        self._static_experts = static_experts
        self._traced_at: list[int] = []
        self._tracing = layout.Tracing()
        local = ranks.run_on_all_ranks(self._trace)
        opaque = {name: dtype_name(data.dtype) for name, data in local.opaque.items()}
        shards = [s for rank in ranks.gather([shard for shard, _ in local.views]) for s in rank]
        self.validator = WeightValidator(
            Layout(
                shards=shards,
                opaque=opaque,
                opaque_bytes=sum(ranks.gather(sum(data.nbytes for data in local.opaque.values()))),
                unsliced=layout.checkpoint_names(module, opaque),
                shared=self._shared_names(),
            )
        )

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

    def _parameter_names(self) -> dict[str, str]:
        """Maps each parameter that belongs to this model to its name in a checkpoint."""
        return {name: name for name, _ in self.module.named_parameters()}

    def _shared_names(self) -> list[str]:
        return []

    def _trace(self) -> layout.Tracing:
        addresses = [parameter.data_ptr() for parameter in self.module.parameters()]
        if addresses != self._traced_at:  # post-processing can give a parameter new memory
            self._tracing = layout.trace(self.module, self._parameter_names(), self._static_experts)
            self._traced_at = addresses
        return self._tracing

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
        if not layout.is_traced(self.module):  # a dry run misses writes from a loader's threads
            return
        untraced = {name: t for name, t in tensors.items() if not self.validator.knows(name)}
        written = ranks.run_on_all_ranks(
            lambda: dry_run_load(self.module, untraced) if untraced else set()
        )
        if strict and untraced:
            # Checkpoints carry KV-cache scales that an engine may have no use for.
            needed = {name for name in untraced if not name.endswith("_scale")}
            if unknown := needed.difference(*ranks.gather(written)):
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

    def digests(self) -> Digests:
        """Digests the live weights on every rank, and returns the digests of all ranks."""

        def local_digests() -> tuple[list[str], dict[str, str]]:
            tracing = self._trace()
            opaque = dict(zip(tracing.opaque, digests(tracing.opaque.values()), strict=True))
            return digests(view for _, view in tracing.views), opaque

        per_rank = ranks.gather(ranks.run_on_all_ranks(local_digests))
        return Digests(
            shards=[digest for shards, _ in per_rank for digest in shards],
            opaque={
                n: combined_digest(opaque.get(n, "") for _, opaque in per_rank)
                for n in per_rank[0][1]
            },
        )


def _draft_name(name: str) -> str:
    return name.removeprefix("model.").replace("layers.0.", "midlayer.")


class LiveEagle3(LiveModel):
    """An EAGLE3 draft with its vocabulary map, less the tensors that it shares with the target."""

    def __init__(self, draft: live_draft.LiveDraft, target: Any) -> None:
        self._draft = draft
        self._target = target
        super().__init__(draft.model, static_experts=False)

    def _names(self, *, shared: bool) -> dict[str, str]:
        targets = {parameter.data_ptr() for parameter in self._target.parameters()}
        return {
            name: _draft_name(name)
            for name, parameter in self.module.named_parameters(remove_duplicate=False)
            if (parameter.data_ptr() in targets) == shared
        }

    def _parameter_names(self) -> dict[str, str]:
        return self._names(shared=False)

    def _shared_names(self) -> list[str]:
        return list(self._names(shared=True).values())

    def _trace(self) -> layout.Tracing:
        weights, d2t = super()._trace(), self._draft.d2t()
        return layout.Tracing([*weights.views, layout.shard_view("d2t", d2t)], weights.opaque)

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
        runner = manager.tp_worker.model_runner
        args = manager.scheduler.server_args
        moved = args.enable_eplb or args.ep_num_redundant_experts
        static_experts = not moved and args.init_expert_location == "trivial"
        found: dict[Role, LiveModel] = {"target": LiveModel(runner.model, static_experts)}
        if draft := live_draft.current():
            found["draft"] = LiveEagle3(draft, runner.model)
        _models.update(found)
    return _models


def one(manager: Any, role: Role) -> LiveModel:
    """Returns the model with this role, or raises `Refusal` if the engine has none."""
    if role not in of(manager):
        raise ranks.Refusal("this engine was started without an EAGLE3 draft")
    return of(manager)[role]


def require_awake(manager: Any) -> None:
    """Raises `Refusal` if the engine's weights are offloaded."""
    if "weights" in manager.offload_tags:  # on a GPU, touching them would kill the engine
        raise ranks.Refusal("the engine's weights are released; resume their memory first")


def end_external_push() -> None:
    """Records that another client's push into the target has ended."""
    if "target" in _models:
        _models["target"].is_in_mid_push = False


def weight_digests(manager: Any, roles: Collection[Role]) -> WeightDigests:
    """Returns the digests of the models in `roles`, and the push state of all models."""
    require_awake(manager)
    if roles:
        linear.refresh_copies()  # packed copies of weights, which only a CPU engine has
    in_session = versions.installed().has_update_sessions and manager._session is not None
    return WeightDigests(
        roles={role: one(manager, role).digests() for role in roles},
        unproved=[role for role, model in of(manager).items() if model.is_unverified],
        in_mid_push=in_session or one(manager, "target").is_in_mid_push,
    )
