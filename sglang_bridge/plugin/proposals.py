"""Has a `Proposer` choose the tokens of an EAGLE3 or MTP draft's chains, and rank a tree's.

SGLang's draft side runs as for a greedy chain, and its choices are replaced. It is never told of
rejection sampling, which it refuses for a reduced vocabulary. Only verification is, when it has
the distributions from which the tokens were drawn.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from sglang.srt import runtime_context
from sglang.srt.distributed import get_tp_group
from sglang.srt.utils.torch_memory_saver_adapter import TorchMemorySaverAdapter
from torch import Tensor

from sglang_bridge import hooks, versions
from sglang_bridge.coupled_tree import noisy_logits
from sglang_bridge.hooks import Hook
from sglang_bridge.plugin import coupling, first_load, ranks, speculation
from sglang_bridge.plugin.depth import is_pinned
from sglang_bridge.proposer import Chain, Proposer, Request, probs_buffer, self_test
from specroll_core.proposal import default_gate

_log = logging.getLogger(__name__)
_WORKER = "speculative.eagle_worker_v2.EagleDraftWorker"

gate = default_gate()
"""The weights of the draft's gate. A push changes them in place, even where nothing uses them."""
_proposer: Proposer | None = None
_samples = False
_for_good = ExitStack()


def _rejection_sampling(is_on: bool) -> Any:
    flags = {"speculative_use_rejection_sampling": is_on}
    if versions.installed().verifies_blocks:
        flags["speculative_use_block_verification"] = is_on
    return runtime_context.get_spec().override(**flags)


def _obstacle(scheduler: Any) -> str | None:
    """Returns why the hooks cannot work in this engine, if they cannot."""
    if missing := hooks.unapplied(SPARABLE_HOOKS):
        return f"SGLang has no {missing[0]}"
    if scheduler.server_args.pp_size > 1:
        return "pipeline stages relay their own drafts"
    if versions.installed().has_megakernel and scheduler.server_args.enable_nvidia_megakernel:
        return "a megakernel drafts by itself"
    return None


def _new_proposer(scheduler: Any, looks_up: bool) -> Proposer:
    worker, target = scheduler.draft_worker, scheduler.tp_worker.model_runner
    draft, vocab_size = worker.draft_worker, target.model_config.vocab_size
    slots = len(draft.req_to_token_pool.req_to_token)
    token_ids = draft.hot_token_id
    if token_ids is None:
        width = vocab_size
        if worker.speculative_algorithm.is_eagle3():
            width = min(width, draft.draft_runner.model.lm_head.org_vocab_size)
        token_ids = torch.arange(width, device=gate.device)
    counts = worker.adaptive_controller.candidate_steps if worker.adaptive_controller else []
    steps = max([worker.speculative_num_steps, *counts]) if draft.topk == 1 else 0
    # Each step fills it anew, so it can be freed with the cache while the engine sleeps.
    saver = TorchMemorySaverAdapter.create(scheduler.server_args.enable_memory_saver)
    with saver.region("kv_cache"):
        probs = probs_buffer(steps, slots, vocab_size, gate.device)
    proposer = Proposer(token_ids, vocab_size, gate, probs, looks_up=looks_up)
    proposer.couples = coupling.is_on
    self_test(proposer)
    return proposer


def _takes_proposals(scheduler: Any) -> bool:
    info = speculation.info()
    if info is None or not versions.installed().takes_proposals:
        return False
    if info.topk > 1 and not coupling.is_on:
        return False
    return type(scheduler.draft_worker).__name__ == "EAGLEWorkerV2"


def _set_up(original: Hook, scheduler: Any) -> None:
    """Makes the proposer before graphs are captured. If that fails, SGLang drafts greedily."""
    global gate, _proposer, _samples
    if speculation.runners:
        runner = speculation.runners[0]
        gate = first_load.gate_of(runner.model).to(runner.device)
    coupling.set_up(scheduler)
    if not _takes_proposals(scheduler):
        original(scheduler)
        return
    flags = runtime_context.get_spec()
    samples = flags.speculative_use_rejection_sampling
    looks_up = flags.speculative_ngram_max_trie_depth > 0  # which SGLang ignores under EAGLE
    looks_up &= flags.speculative_eagle_topk == 1
    _for_good.enter_context(_rejection_sampling(False))
    original(scheduler)
    if not (samples or looks_up or coupling.is_on):
        return
    proposer, failure = None, _obstacle(scheduler)
    try:
        proposer = None if failure else _new_proposer(scheduler, looks_up)
    except Exception as error:
        _log.exception("specroll's proposal failed its self-test")
        failure = f"its self-test failed with {error!r}"
    if failure := next(filter(None, get_tp_group().all_gather_object(failure)), None):
        _log.warning("specroll leaves drafting to SGLang, greedy and without lookup: %s", failure)
        speculation.amend(rule="greedy", fallback=failure)
        return
    _proposer, _samples = proposer, samples
    has_blocks = gate.is_cpu or versions.installed().verifies_blocks
    speculation.amend(lookup=looks_up, blocks=samples and has_blocks)
    if coupling.is_on:
        speculation.amend(rule="coupled")


def on_new_vocabulary() -> None:
    """Follows a change of the worker's vocabulary map."""
    if _proposer:
        _proposer.invert_vocabulary()


def _seed_of(request: Any) -> int:
    """Returns the request's own seed where SGLang honours it, and otherwise a new one."""
    if coupling.is_on:
        return coupling.seed_of(request)
    seed = request.sampling_params.sampling_seed
    if runtime_context.get_exec().deterministic.enable_deterministic_inference:
        return int(seed or 0)
    if seed is not None and versions.installed().honours_any_seed:
        return int(seed)
    return coupling.new_seed()


def _start(proposer: Proposer, slots: Tensor, requests: Sequence[Any]) -> None:
    def described(request: Any) -> Request:
        sampling = request.sampling_params
        # SGLang turns temperature 0 into top-k 1.
        samples = (_samples or coupling.is_on) and sampling.top_k > 1
        tokens = request.origin_input_ids + request.output_ids
        temperature = sampling.temperature if samples else 0.0
        return Request(tokens, temperature, _seed_of(request), not is_pinned(request))

    if requests:
        proposer.start(slots[: len(requests)], [described(request) for request in requests])


@contextmanager
def _intercepted(owner: Any, method: str, hook: Hook) -> Iterator[None]:
    original = getattr(owner, method)
    setattr(owner, method, lambda *args, **kwargs: hook(original, *args, **kwargs))
    try:
        yield
    finally:
        setattr(owner, method, original)


def _extend(proposer: Proposer, worker: Any, batch: Any, extend: Callable[[], Any]) -> Any:
    """Runs the draft over the accepted tokens, and keeps its logits for the next one."""
    outputs = []

    def eagerly(forward: Hook, *args: Any, **kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        outputs.append(result.logits_output)
        return result

    def in_graph(execute: Hook, *args: Any, **kwargs: Any) -> Any:
        outputs.append(execute(*args, **kwargs))
        return outputs[-1]

    with ExitStack() as watching:
        watching.enter_context(_intercepted(worker.draft_runner, "forward", eagerly))
        if graphs := worker.cuda_graph_runner_for_draft_extend:
            watching.enter_context(_intercepted(graphs, "execute", in_graph))
        result = extend()
    for output in outputs:  # by now SGLang has cut it down to each request's last accepted token
        proposer.remember(batch.req_pool_indices, output.next_token_logits)
    return result


def _after_prefill(
    original: Hook, worker: Any, batch: Any, states: Any, tokens: Tensor, *args: Any, **kwargs: Any
) -> Any:
    def extend() -> Any:
        return original(worker, batch, states, tokens, *args, **kwargs)

    if _proposer is None or batch.forward_mode.is_idle():
        return extend()
    # Requests that only decode come last. Each chunk of a prompt starts its request anew.
    starting = len(batch.reqs) - len(batch.decoding_reqs or ())
    _start(_proposer, batch.req_pool_indices, batch.reqs[:starting])
    _proposer.append(batch.req_pool_indices, batch.seq_lens, tokens[:, None])
    return _extend(_proposer, worker, batch, extend)


def _after_decode(original: Hook, worker: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    def extend() -> Any:
        return original(worker, batch, *args, **kwargs)

    if _proposer is None or batch.forward_mode.is_idle():
        return extend()
    return _extend(_proposer, worker, batch, extend)


def _after_transfer(original: Hook, batch: Any, *args: Any, **kwargs: Any) -> Any:
    """Starts requests that another engine has prefilled, which sends only its likeliest token."""
    draft_input = original(batch, *args, **kwargs)
    if _proposer:
        _start(_proposer, batch.req_pool_indices, batch.reqs)
        logits = _proposer.logits.new_full((len(batch.reqs), _proposer.logits.shape[1]), -1e4)
        _proposer.remember(batch.req_pool_indices, logits.scatter_(1, draft_input.topk_index, 0.0))
    return draft_input


def _draft_tree(proposer: Proposer, worker: Any, batch: Any, draft: Callable[[], Any]) -> Any:
    """Leaves the tree's shape to SGLang, and adds noise to the logits that it goes by."""
    slots, positions, first = batch.req_pool_indices, batch.seq_lens + 1, batch.spec_info
    logits = noisy_logits(proposer, slots, positions, proposer.logits[slots])
    first.topk_p, first.topk_index = logits.softmax(1).topk(worker.topk)
    slots, positions = (each.repeat_interleave(worker.topk) for each in (slots, positions))

    def one_pass(forward: Hook, batch: Any) -> Any:
        result = forward(batch)
        logits = result.logits_output.next_token_logits[: len(slots)]
        logits = noisy_logits(proposer, slots, positions.add_(1), logits)
        result.logits_output.next_token_logits = logits
        return result

    with _intercepted(worker.draft_runner, "forward", one_pass):
        return draft()


def _draft_chain(original: Hook, worker: Any, batch: Any, **kwargs: Any) -> Any:
    """Replaces the token that each pass is given. Under CUDA graphs this runs only at capture."""
    if _proposer is None or batch.forward_mode.is_idle():
        return original(worker, batch, **kwargs)
    if worker.topk > 1:
        return _draft_tree(_proposer, worker, batch, lambda: original(worker, batch, **kwargs))
    # The latest token is not in the cache yet.
    slots, lengths = batch.req_pool_indices, batch.seq_lens + 1
    chain = Chain(_proposer, slots, lengths, worker.speculative_num_steps)

    def one_pass(forward: Hook, batch: Any) -> Any:
        batch.input_ids = chain.tokens[-1]
        result = forward(batch)
        output = result.logits_output
        chain.extend(output.next_token_logits)
        if slots.is_cpu:  # where SGLang's own argmax, which nothing reads, is slow
            output.next_token_logits = output.next_token_logits[:, :1]
        return result

    with _intercepted(worker.draft_runner, "forward", one_pass):
        parents, order, _, _ = original(worker, batch, **kwargs)
    return parents, order, torch.stack(chain.tokens, 1), None


def _note_guesses(original: Hook, worker: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    if _proposer and _proposer.window and not batch.forward_mode.is_idle():
        rows = batch.spec_info.topk_index[:, 0]  # SGLang's own choice
        _proposer.guesses.pending = _proposer.vocabulary.token_ids[rows]
    return original(worker, batch, *args, **kwargs)


def alone_histogram() -> list[int]:
    """Returns how often the network's own first token was wrong and right. It is a collective."""
    own = _proposer.guesses.histogram() if _proposer and ranks.leads_requests() else (0, 0)
    return [sum(counts) for counts in zip(*ranks.gather(own), strict=True)]


def _verify(original: Hook, worker: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    if _proposer is None or batch.forward_mode.is_idle():
        return original(worker, batch, *args, **kwargs)
    slots, positions, steps = batch.req_pool_indices, batch.seq_lens + 1, batch.spec_info.spec_steps
    if _samples and steps:
        batch.spec_info.draft_probs = _proposer.drafted_probs(len(slots), steps)
    result = original(worker, batch, *args, **kwargs)
    tokens = result.next_token_ids.view(len(slots), -1)
    _proposer.append(slots, positions, tokens)  # those not accepted are overwritten before a use
    _proposer.guesses.settle(tokens[:, 0])
    return result


def _accept(original: Hook, verify_input: Any, *args: Any, **kwargs: Any) -> Any:
    if _proposer is None or verify_input.draft_probs is None:
        return original(verify_input, *args, **kwargs)
    with _rejection_sampling(True):
        return original(verify_input, *args, **kwargs)


HOOKS: dict[str, Hook] = {"managers.scheduler.Scheduler.init_memory_pools": _set_up}
SPARABLE_HOOKS: dict[str, Hook] = {
    f"{_WORKER}._draft_extend_for_prefill": _after_prefill,
    f"{_WORKER}._draft_extend_for_decode": _after_decode,
    f"{_WORKER}.draft": _note_guesses,
    f"{_WORKER}.draft_forward": _draft_chain,
    "speculative.eagle_worker_v2.EAGLEWorkerV2.verify": _verify,
    "speculative.eagle_utils.eagle_sample": _accept,
    "speculative.eagle_disaggregation.build_eagle_disagg_draft_input": _after_transfer,
}
"""An engine runs without these, as stock SGLang does."""
