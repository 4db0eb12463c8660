"""Answers the handshake, and says what the engine holds."""

from typing import Any

import torch.distributed as dist
from pydantic import BaseModel
from sglang.srt.managers.io_struct import CheckWeightsReqOutput

from sglang_bridge import hooks, protocol
from sglang_bridge.digest import digest
from sglang_bridge.hooks import Hook
from sglang_bridge.plugin import live_draft
from sglang_bridge.plugin.layout import Layout, draft_layout, target_layout
from sglang_bridge.plugin.staged import staging_dir
from sglang_bridge.plugin.updates import MANAGER
from sglang_bridge.protocol import EngineHoldings, Handshake, Holdings


def _handshake() -> Handshake:
    draft = live_draft.current()
    return Handshake(
        version=protocol.VERSION,
        failed_hooks=hooks.failed(),
        staging_dir=staging_dir(),
        draft_steps=draft.steps if draft else None,
    )


def _on_all_ranks(layout: Layout, group: Any) -> Holdings:
    ranks: list[Any] = [None] * group.size()
    dist.all_gather_object(ranks, [(s, digest(held)) for s, held in layout.pieces], group=group)
    return Holdings(digests=[entry for rank in ranks for entry in rank], opaque=layout.opaque)


def _holdings(manager: Any) -> EngineHoldings:
    target, draft = manager.tp_worker.model_runner.model, live_draft.current()
    group = manager.tp_cpu_group
    return EngineHoldings(
        target=_on_all_ranks(target_layout(target), group),
        draft=_on_all_ranks(draft_layout(draft, target), group) if draft else None,
    )


def _answer(original: Hook, manager: Any, request: Any) -> Any:
    answer: BaseModel
    if request.action == protocol.HANDSHAKE_ACTION:
        answer = _handshake()
    elif request.action == protocol.HOLDINGS_ACTION:
        answer = _holdings(manager)
    else:
        return original(manager, request)
    return CheckWeightsReqOutput(success=True, message=answer.model_dump_json())


HOOKS: dict[str, Hook] = {f"{MANAGER}.check_weights": _answer}
