"""This scheduler's EAGLE3 draft, if it has one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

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
        if live is not None and live.shape == loaded.shape:
            live.copy_(loaded)


_current: LiveDraft | None = None


def current() -> LiveDraft | None:
    return _current


def _remember(original: Hook, worker: Any) -> None:
    global _current
    original(worker)
    if worker.speculative_algorithm.is_eagle3():
        _current = LiveDraft(worker)


HOOKS: dict[str, Hook] = {"speculative.eagle_worker_v2.EagleDraftWorker.init_lm_head": _remember}
