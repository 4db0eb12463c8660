"""Holds the target and the draft of this scheduler process, by role."""

from collections.abc import Collection, Mapping
from typing import Any

from sglang_bridge import versions
from sglang_bridge.cpu import linear
from sglang_bridge.plugin import first_load, prefix_cache, ranks, speculation
from sglang_bridge.plugin.eagle3 import LiveEagle3
from sglang_bridge.plugin.live_model import LiveDraft, LiveModel
from sglang_bridge.protocol import Digests, Role, WeightDigests

DRAFTS_WITH_STATE: dict[str, type[LiveDraft]] = {"EAGLE3": LiveEagle3}
"""By SGLang's algorithm, the drafts that have more than weights. Any other is a `LiveDraft`."""

_models: dict[Role, LiveModel] = {}


def of(manager: Any) -> dict[Role, LiveModel]:
    """Returns the engine's models by role. The first call traces them, which is a collective."""
    if not _models:
        require_awake(manager)
        target, draft = manager.tp_worker.model_runner, speculation.info()
        specs = first_load.pushed_tensors(target)
        found: dict[Role, LiveModel] = {"target": LiveModel(target.model, specs)}
        if draft and draft.is_digested:
            (runner,) = speculation.runners
            if draft.weights == "own":
                kind = DRAFTS_WITH_STATE.get(draft.algorithm, LiveDraft)
                found["draft"] = kind(manager.scheduler.draft_worker, runner, target.model)
            else:
                specs = first_load.recorded_checkpoint(runner.model) or specs
                found["draft"] = LiveModel(runner.model, specs, target.model)
        _models.update(found)
    return _models


def one(manager: Any, role: Role) -> LiveModel:
    """Returns the model with this role, or raises `Refusal` if the engine has none."""
    if role not in of(manager):
        raise ranks.Refusal("this engine has no draft that can be digested")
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
    manager: Any, roles: Collection[Role], local: Mapping[Role, Digests] | None = None
) -> WeightDigests:
    """Returns the digests of the models in `roles`, and the push state of all models.

    `local` has this rank's digests of any models that have just been read.
    """
    require_awake(manager)
    if roles:
        linear.refresh_copies()  # packed copies of weights, which only a CPU engine has
    return WeightDigests(
        roles={role: one(manager, role).digests((local or {}).get(role)) for role in roles},
        unverified=[role for role, model in of(manager).items() if model.is_unverified],
        in_mid_push=is_in_session(manager) or one(manager, "target").is_in_mid_push,
        stale_cache=prefix_cache.is_stale(),
    )
