"""This scheduler's EAGLE3 draft, if it has one."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from draft import DraftError, VocabMap
from sglang_bridge.hooks import Hook


@dataclass(frozen=True)
class LiveDraft:
    worker: Any

    @property
    def model(self) -> Any:
        return self.worker.draft_runner.model

    @property
    def steps(self) -> int:
        return int(self.worker.speculative_num_steps)

    def d2t(self) -> Tensor | None:
        """The map that the draft loop really uses, in the checkpoint's form."""
        ids: Tensor | None = self.worker.hot_token_id
        return None if ids is None else ids - torch.arange(len(ids), device=ids.device)

    def refresh_map(self) -> None:
        """SGLang copies the map once at start-up. Write in place: CUDA graphs hold its address."""
        live, loaded = self.worker.hot_token_id, self.model.hot_token_id
        if loaded is None:
            return
        self.model.hot_token_id = live  # so that a refused map is not tried again
        if live is None or live.shape != loaded.shape:
            raise DraftError("The vocabulary map (d2t) must keep the size that it had at start-up")
        live.copy_(VocabMap(loaded, self.model.config.vocab_size).token_ids)


_current: LiveDraft | None = None


def current() -> LiveDraft | None:
    return _current


def _remember(original: Hook, worker: Any) -> None:
    global _current
    if worker.speculative_algorithm.is_eagle3():
        _current = LiveDraft(worker)
    elif "Eagle3" in type(worker.draft_runner.model).__name__:
        raise RuntimeError(
            "This draft is an EAGLE3 checkpoint, and under any other algorithm it accepts almost "
            "nothing. Use --speculative-algorithm EAGLE3."
        )
    original(worker)


def _load_map_on_host(original: Hook, model: Any, weights: Iterable[tuple[str, Tensor]]) -> Any:
    # SGLang moves pushed tensors to the GPU, and then adds a CPU range to this one.
    return original(model, ((name, t.cpu() if "d2t" in name else t) for name, t in weights))


HOOKS: dict[str, Hook] = {
    "speculative.eagle_worker_v2.EagleDraftWorker.init_lm_head": _remember,
    "models.llama_eagle3.LlamaForCausalLMEagle3.load_weights": _load_map_on_host,
}
