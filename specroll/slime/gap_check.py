"""Measures the log-prob gap under slime, on a few samples of each batch: the engines' side."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from sglang_bridge.scoring import Excerpt, raw_log_probs
from specroll.asyncio_utils import run_sync
from specroll.slime import framework, samples, shared_store
from specroll.slime.engines import SlimeEngines
from specroll.slime.settings import GENERATE, Chain
from specroll.slime.shared_store import GAP, ScoreRequest, Scores

_SAMPLES = 4


@dataclass
class _Batch:
    version: int
    """The engines' weight version that is the trainer's when it begins this batch."""
    excerpts: dict[bytes, Excerpt]
    log_probs: dict[bytes, list[float]] | None = None
    """The engines' log-probs under that version, once they are known."""


class GapCheck:
    """Compares the trainer's log-probs in a batch's first step with the engines' of those weights.

    Where a sample's own log-probs are of other weights or of another distribution, as in an
    asynchronous run or under top-p, an engine scores it anew, and both sides use no mask.
    """

    def __init__(self, args: Namespace, chain: Chain, engines: SlimeEngines) -> None:
        self._args, self._engines = args, engines
        self._is_stock = not (chain.rollout_function or getattr(args, GENERATE, None))
        self._first: tuple[int, int] | None = None
        """The job's first rollout, and the engines' version in it."""
        self._batches: dict[int, _Batch] = {}
        GAP.take_all()  # which are a failed job's

    def _version(self) -> int:
        return run_sync(self._engines.weight_version()) or 0

    def trainers_version(self, rollout_id: int) -> int | None:
        """Counts slime's pushes. It returns None if the trainer's weights are never pushed."""
        self._first = self._first or (rollout_id, self._version())
        first_id, first_version = self._first
        interval: int = getattr(self._args, "update_weights_interval", 1)
        if rollout_id != first_id and rollout_id % interval:
            return None
        return first_version + rollout_id // interval - first_id // interval

    def _has_own_log_probs(self, sample: Any, version: int) -> bool:
        """Returns whether a sample's log-probs are those that the trainer should compute too."""
        args = self._args
        is_cut = getattr(args, "rollout_top_p", 1) < 1 or getattr(args, "rollout_top_k", -1) > 0
        is_known = self._is_stock or bool(samples.own_data(sample))
        is_current = set(framework.versions_of(sample)) == {str(version)}
        return is_known and is_current and not is_cut and bool(sample.rollout_log_probs)

    def request(self, rollout_id: int, finished: Sequence[Any]) -> None:
        """Asks the trainer for the log-probs of the first samples, which its first step covers."""
        version = self.trainers_version(rollout_id)
        sound = [one for one in finished if one.response_length and not samples.has_failed(one)]
        chosen = [sample for sample in sound[:_SAMPLES] if samples.sampled_positions(sample)]
        if version is None or not chosen:
            return
        is_raw = not all(self._has_own_log_probs(sample, version) for sample in chosen)
        has_images = any(getattr(sample, "multimodal_train_inputs", None) for sample in chosen)
        if is_raw and (has_images or self._engines.is_disaggregated):
            return  # no engine could score the tokens alone
        batch, own = _Batch(version, {}), {}
        for sample in chosen:
            key, length = shared_store.key_of(sample.tokens), len(sample.tokens)
            excerpt = Excerpt.of(sample.tokens, samples.sampled_positions(sample))
            batch.excerpts[key] = excerpt
            if not is_raw:
                own[key] = [sample.rollout_log_probs[at - length] for at in excerpt.positions]
        batch.log_probs = own or None
        self._batches[rollout_id] = batch
        positions = {key: excerpt.positions for key, excerpt in batch.excerpts.items()}
        GAP.ask(ScoreRequest(rollout_id, positions, is_raw))
        self.rescore()

    def rescore(self) -> None:
        """Has the engines score the batches that wait for the weights which they now hold."""
        waiting = [batch for batch in self._batches.values() if batch.log_probs is None]
        version = self._version() if waiting else None
        clients = list(map(self._engines.client, self._engines.serving))
        for batch in waiting:
            if batch.version == version:
                found = run_sync(raw_log_probs(clients, list(batch.excerpts.values())))
                batch.log_probs = {k: v for k, v in zip(batch.excerpts, found, strict=True) if v}

    def _gaps(self, batch: _Batch, trainers: Scores) -> list[float]:
        return [
            abs(trainers[key, at][0] - log_prob)
            for key, log_probs in (batch.log_probs or {}).items()
            for at, log_prob in zip(batch.excerpts[key].positions, log_probs, strict=True)
            if (key, at) in trainers
        ]

    def take(self, rollout_id: int) -> float | None:
        """Returns the mean gap of the batches that the trainer has scored since the last call."""
        scored, gaps = GAP.take_all(), []
        for batch_id in scored.keys() & self._batches.keys():
            gaps += self._gaps(self._batches.pop(batch_id), scored[batch_id])
        self._batches.pop(rollout_id - shared_store.ROLLOUTS_KEPT, None)
        return fmean(gaps) if gaps else None
