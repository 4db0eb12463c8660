"""Exact sampling for CPU verification, which stock SGLang does by argmax at any temperature.

A node of the draft chooses the token that follows it, and the greedy check then accepts a draft
token where it equals that choice. Each choice has the target's distribution, so each emitted token
does too, whatever the draft proposed. Only the nodes that a request reaches are worked on.
"""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_parallel
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sglang_bridge import versions
from sglang_bridge.hooks import Hook
from sglang_bridge.noise import Noise, truncated
from sglang_bridge.plugin import coupling


def _truncated(probs: Tensor, top_k: float, top_p: float, min_p: float) -> Tensor:
    if top_k >= len(probs) and top_p >= 1 and min_p <= 0:
        return probs
    kept = truncated(probs[None], torch.tensor([[top_k, top_p, min_p]]), int(top_k))[0]
    return kept.div_(kept.sum())


def _draw(weights: Tensor) -> int:
    # One random number, where `multinomial` makes one per token of the vocabulary.
    totals = weights.cumsum(0, dtype=torch.float64)
    point = torch.rand((), dtype=torch.float64) * totals[-1]
    return min(int(torch.searchsorted(totals, point, right=True)), len(weights) - 1)


def _draw_under_noise(weights: Tensor, key: Tensor) -> int:
    return int(Noise(key[None], torch.tensor([False])).pick(weights[None]))


def _residual(target: Tensor, draft: Tensor) -> Tensor:
    """Returns the weights from which a token is drawn in place of a rejected one."""
    return (target - draft).clamp_(min=0)


class _Nodes:
    """The target's distribution at each node of one request, computed when it is first needed."""

    def __init__(self, logits: Tensor, temperature: float, limits: list[float]) -> None:
        self._logits, self._temperature, self._limits = logits, temperature, limits
        self._known: dict[int, tuple[Tensor, Tensor]] = {}

    def target(self, node: int) -> Tensor:
        if node not in self._known:
            probs = (self._logits[node] / self._temperature).softmax(0)
            self._known[node] = probs, _truncated(probs, *self._limits)
        return self._known[node][1]

    def log_prob(self, node: int, token: int) -> float:
        return float(self._known[node][0][token].log())


def _verify_block(nodes: _Nodes, draft: Tensor, proposed: list[int]) -> list[int]:
    """Returns the accepted start of a sampled chain, and one more token.

    This is block verification (arXiv 2403.10444). A token that the target likes more than the draft
    did can make up for an earlier one, which would be rejected alone.
    """
    weights = [1.0]
    for node, token in enumerate(proposed):
        if weights[-1] > 0:
            ratio = float(nodes.target(node)[token] / draft[node, token])
            weights.append(min(1.0, weights[-1] * ratio))
    coins = torch.rand(len(weights), dtype=torch.float64).tolist()
    for length, weight in reversed(list(enumerate(weights))):
        if coins[length] >= weight:
            continue
        if length == len(proposed):
            return [*proposed, _draw(nodes.target(length))]
        residual = _residual(weight * nodes.target(length), draft[length])
        mass = float(residual.sum())
        if coins[length] * (mass + 1 - weight) < mass:
            return [*proposed[:length], _draw(residual)]
    return []  # rounding has left no residual


class _NoArgmax(TorchFunctionMode):
    """Skips the argmax over all logits, which is slow and whose result the draws replace."""

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.argmax and args[0] is self._logits:
            return torch.zeros(len(self._logits), dtype=torch.long)
        return op(*args, **kwargs or {})


@dataclass
class _Step:
    """A verify step in which some request samples."""

    verify_input: Any
    sampling: Any
    output: Any
    keys: Tensor | None
    """Under coupled sampling, the noise's key at each node of each request."""
    before_draws: ExitStack = field(default_factory=ExitStack)
    log_probs: list[list[float]] = field(default_factory=list)
    """Those of each request's emitted tokens, before top-k and top-p as in SGLang."""

    def draw(self, candidates: Tensor, first_children: Tensor, siblings: Tensor) -> Tensor:
        """Returns the token that follows each node, for the nodes on each request's path."""
        # By now SGLang has written the grammar mask and the penalties into these logits.
        logits = self.output.next_token_logits.unflatten(0, candidates.shape)
        draft, sampling = self.verify_input.draft_probs, self.sampling
        all_limits = torch.stack([sampling.top_ks, sampling.top_ps, sampling.min_ps], 1)
        columns = (candidates, first_children, siblings, sampling.temperatures[:, 0], all_limits)
        drawn = torch.zeros_like(candidates, dtype=torch.long).tolist()
        requests = zip(*(column.tolist() for column in columns), strict=True)
        for request, (drafted, first_child, sibling, temperature, limits) in enumerate(requests):
            node, log_probs, nodes = 0, [], _Nodes(logits[request], temperature, limits)
            chain = [] if draft is None else _verify_block(nodes, draft[request], drafted[1:])
            while node >= 0:
                if self.keys is not None:
                    token = _draw_under_noise(nodes.target(node), self.keys[request, node])
                else:
                    token = chain[node] if node < len(chain) else _draw(nodes.target(node))
                drawn[request][node], child = token, first_child[node]
                log_probs.append(nodes.log_prob(node, token))
                while child >= 0 and drafted[child] != token:
                    child = sibling[child]
                node = child
            self.log_probs.append(log_probs)
        return torch.tensor(drawn)


_step: _Step | None = None


def _remember_step(
    original: Hook, verify_input: Any, batch: Any, output: Any, *args: Any, **kwargs: Any
) -> Any:
    global _step
    _step = None
    # SGLang turns temperature 0 into top-k 1.
    if batch.forward_mode.is_idle() or not (batch.sampling_info.top_ks > 1).any():
        return original(verify_input, batch, output, *args, **kwargs)
    _step = _Step(verify_input, batch.sampling_info, output, coupling.take_keys())
    with _step.before_draws:
        _step.before_draws.enter_context(_NoArgmax(output.next_token_logits))
        return original(verify_input, batch, output, *args, **kwargs)


def _verify_against_draws(original: Hook, *, candidates: Tensor, **kwargs: Any) -> Any:
    if _step:
        _step.before_draws.close()  # since a mode slows every op
        drawn = _step.draw(
            candidates, kwargs["retrieve_next_token"], kwargs["retrieve_next_sibling"]
        )
        get_parallel().attn_tp_group.broadcast(drawn, src=0)  # ranks that drew apart would deadlock
        kwargs["target_predict"] = drawn
    return original(candidates=candidates, **kwargs)


def _report_log_probs(original: Hook, batch: Any, output: Any, *args: Any, **kwargs: Any) -> None:
    """Reports the log-probs that the draws found, where SGLang would go over every node again."""
    wants_more = any(batch.top_logprobs_nums or ()) or any(batch.token_ids_logprobs or ())
    if _step is None or wants_more or envs.SGLANG_RETURN_ORIGINAL_LOGPROB.get():
        original(batch, output, *args, **kwargs)
        return
    depth = _step.verify_input.max_tree_depth
    padded = [own + [0.0] * (depth - len(own)) for own in _step.log_probs]
    output.next_token_logprobs = torch.tensor(padded)


HOOKS: dict[str, Hook] = {
    "speculative.eagle_utils.eagle_sample": _remember_step,
    "speculative.eagle_utils.verify_tree_greedy_func": _verify_against_draws,
}
if versions.installed().has_spec_log_probs:
    HOOKS["layers.logprob_processor.compute_spec_logprobs"] = _report_log_probs
