"""Answers the client's queries, which arrive on `/weights_checker`. None changes a weight."""

import uuid
from typing import Any

import torch
from pydantic import BaseModel, TypeAdapter
from sglang.srt.environ import envs
from sglang.srt.managers.io_struct import CheckWeightsReqOutput
from sglang.version import __version__ as sglang_version

from sglang_bridge import hooks, protocol, versions
from sglang_bridge.hooks import MANAGER, Hook
from sglang_bridge.plugin import (
    coupling,
    first_load,
    models,
    proposals,
    ranks,
    receiver,
    routes,
    scans,
    speculation,
    staged,
    steps,
)
from sglang_bridge.protocol import Done, Handshake, Layouts, Query, Rank
from sglang_bridge.weights import cuda_ipc
from sglang_bridge.weights.digest import summary_of

_QUERY: TypeAdapter[Query] = TypeAdapter(Query)
# A trainer tests its push with these. The push is for the target, and would not restore the draft.
_PUSH_TEST_ACTIONS = ("snapshot", "reset_tensors", "compare")
_instance: str | None = None


def _this_rank(runner: Any) -> Rank:
    if runner.device != "cuda":
        return Rank(hardware=runner.device, gpu=None, visible_gpus=[])
    gpus = cuda_ipc.visible_gpus()
    return Rank(
        hardware=torch.cuda.get_device_name(),
        gpu=gpus[torch.cuda.current_device()],
        visible_gpus=gpus,
    )


def _handshake(manager: Any) -> Handshake:
    global _instance
    _instance = _instance or uuid.uuid4().hex  # not at import, which forked engines share
    runner = manager.tp_worker.model_runner
    all_ranks = ranks.gather(ranks.run_on_all_ranks(lambda: _this_rank(runner)))
    histogram, idle_steps = steps.totals()
    return Handshake(
        version=protocol.VERSION,
        sglang_version=sglang_version,
        live_hooks=hooks.live(),
        failed_hooks=hooks.failed(),
        instance=ranks.gather(_instance)[0],
        served=first_load.describe_target(runner),
        ranks=all_ranks,
        reaches_all_ranks=ranks.are_all_reached(),
        staging_dir=staged.staging_dir(),
        group=receiver.group_name(),
        draft=speculation.info(),
        accept_histogram=histogram,
        alone_histogram=proposals.alone_histogram(),
        idle_steps=idle_steps,
        drafting_s=steps.drafting_s(),
        decode_stats=steps.decode_stats(),
        released=sorted(manager.offload_tags),
        simulates_acceptance=envs.SGLANG_SIMULATE_ACC_LEN.get() > 0,
    )


def _digests(manager: Any, query: protocol.DigestsQuery) -> protocol.WeightDigests:
    roles = [role for role in models.of(manager) if query.roles is None or role in query.roles]
    if query.scan:
        reply = scans.advance(manager, query.scan, roles)
    else:
        reply = models.weight_digests(manager, roles)
    reply.summaries = {role: summary_of(model) for role, model in reply.roles.items()}
    return reply.model_copy(update={"roles": {}}) if query.brief else reply


def _answer(manager: Any, query: Query) -> BaseModel:
    match query:
        case protocol.HandshakeQuery():
            return _handshake(manager)
        case protocol.LayoutsQuery(known=known, brief=brief):
            layouts = {role: model.validator.layout for role, model in models.of(manager).items()}
            return Layouts(
                roles={r: one for r, one in layouts.items() if not (brief or one.id in known)},
                ids={role: one.id for role, one in layouts.items()},
            )
        case protocol.DigestsQuery():
            return _digests(manager, query)
        case protocol.FolderQuery(folder=folder):
            seen = ranks.run_on_all_ranks(lambda: staged.inside_staging_dir(folder).is_dir())
            return Done(done=all(ranks.gather(seen)))
        case protocol.StagedFiles(role=role):
            return Done(done=staged.is_ready(query, models.one(manager, role)))
        case protocol.JoinGroup():
            receiver.join_group(query)
            return Done(done=True)


def _check_weights(original: Hook, manager: Any, request: Any) -> Any:
    """Answers a specroll query, and passes any other request on to SGLang."""
    if request.action in _PUSH_TEST_ACTIONS:
        return routes.without_own_draft(original, manager, request)
    if not request.action.startswith(protocol.QUERY_PREFIX):
        return original(manager, request)
    try:
        query = _QUERY.validate_json(request.action.removeprefix(protocol.QUERY_PREFIX))
        answer = _answer(manager, query)
    except ranks.Refusal as refusal:
        message = ranks.said_once(f"{protocol.REFUSED} {refusal}.")
        return CheckWeightsReqOutput(success=False, message=message)
    except Exception as error:  # whatever escapes a handler kills the engine
        return CheckWeightsReqOutput(
            success=False, message=f"{protocol.REFUSED} {ranks.describe(error)}."
        )
    return CheckWeightsReqOutput(success=True, message=ranks.said_once(answer.model_dump_json()))


def _with_traits(original: Hook, scheduler: Any) -> Any:
    """Lists this SGLang's traits in `/server_info`, since a fork's version would mislead."""
    traits = versions.installed().model_dump()
    return original(scheduler) | {
        versions.INFO_KEY: traits,
        "specroll_reproducible": coupling.is_on,
    }


HOOKS: dict[str, Hook] = {
    f"{MANAGER}.check_weights": _check_weights,
    "managers.scheduler.Scheduler.get_init_info": _with_traits,
}
