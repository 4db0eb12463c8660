"""Sets each decode step's number of draft steps, under `--speculative-adaptive`.

SGLang drops that flag under DP attention, where its ranks would disagree. Here they agree.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from sglang.srt import runtime_context
from sglang.srt.distributed import get_tp_group

from sglang_bridge import versions
from sglang_bridge.adaptive_steps import CONFIG_KEY, FIXING_THE_STEPS, AdaptiveStepPolicy, Choice
from sglang_bridge.hooks import Hook
from sglang_bridge.plugin import ranks, speculation
from sglang_bridge.protocol import PIN_PARAMETER

_WORKER = "speculative.eagle_worker_v2.EAGLEWorkerV2"

policy: AdaptiveStepPolicy | None = None


def is_pinned(request: Any) -> bool:
    """Returns whether a request is a probe's, which must get the most draft steps."""
    parameters = request.sampling_params.custom_params
    return isinstance(parameters, dict) and PIN_PARAMETER in parameters


def _wants_policy(server_args: Any) -> bool:
    file = server_args.speculative_adaptive_config
    return bool(file and json.loads(Path(file).read_bytes()).get(CONFIG_KEY))


@cache
def _has_dp_ranks() -> bool:
    return bool(runtime_context.get_parallel().attn_dp_size > 1)


def _adapt_under_dp_attention(
    original: Hook, worker: Any, server_args: Any, *args: Any, **kwargs: Any
) -> None:
    """Turns the flag back on. The process that dropped it may not have loaded the plugin."""
    has_bags = versions.installed().has_config_bags
    flags = runtime_context.get_spec() if has_bags else server_args
    is_fixed = any(getattr(server_args, name, False) for name in FIXING_THE_STEPS)
    is_chain = flags.speculative_eagle_topk == 1 and not is_fixed and server_args.pp_size == 1
    if is_chain and _has_dp_ranks() and _wants_policy(server_args):
        if has_bags:
            runtime_context.get_context().override("specroll", speculative_adaptive=True)
        else:
            server_args.speculative_adaptive = True
    original(worker, server_args, *args, **kwargs)


@cache
def _make_policy(worker: Any, overlaps: bool) -> None:
    global policy
    if _wants_policy(worker.server_args):
        gather = get_tp_group().all_gather_object if ranks.count() > 1 else None
        policy = AdaptiveStepPolicy(
            worker.adaptive_controller.candidate_steps, gather, overlaps=overlaps
        )


def _load(batch: Any) -> list[int]:
    """Returns the size of the largest batch that runs in this step, and whether any has a probe."""
    load = [len(batch.reqs), any(map(is_pinned, batch.reqs))]
    if not _has_dp_ranks():
        return load
    shared = torch.tensor(load, device="cpu")
    dist.all_reduce(shared, dist.ReduceOp.MAX, get_tp_group().cpu_group)
    return shared.tolist()


@contextmanager
def chosen(worker: Any, batch: Any, *, overlaps: bool) -> Iterator[Choice | None]:
    """Sets the depth of a batch, and yields the policy's choice if it made one."""
    controller, draft = worker.adaptive_controller, speculation.info()
    if controller is None or draft is None:
        yield None
        return
    _make_policy(worker, overlaps)
    decodes = not (batch.forward_mode.is_extend() or batch.is_extend_in_batch)
    size, has_probe = _load(batch) if decodes else (0, False)
    choice = policy.choose(size) if policy and size and not has_probe else None
    if choice or has_probe:
        controller._activate(choice.steps if choice else draft.steps)
    if policy or has_probe:
        worker.adaptive_controller = None  # or it would change the depth again
    try:
        yield choice
    finally:
        worker.adaptive_controller = controller


def on_new_draft() -> None:
    """Tells the policy, if there is one, that the draft's weights have changed."""
    if policy:
        policy.on_new_draft()


def _skip_if_policy_is_active(original: Hook, *args: Any, **kwargs: Any) -> None:
    if policy is None:
        original(*args, **kwargs)


HOOKS: dict[str, Hook] = {
    f"{_WORKER}.__init__": _adapt_under_dp_attention,
    f"{_WORKER}.on_verify_complete_cpu": _skip_if_policy_is_active,
}
