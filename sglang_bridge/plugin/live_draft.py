"""This scheduler's draft, if it has one."""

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
        if self.worker.hot_token_id is not None:
            self.worker.hot_token_id.copy_(self.model.hot_token_id)


_current: LiveDraft | None = None
_mtp: Any = None


def current() -> LiveDraft | None:
    """The EAGLE3 draft."""
    return _current


def mtp() -> Any:
    """The draft's model if it is part of the target's checkpoint, and so of its pushes."""
    return _mtp


def _remember(original: Hook, worker: Any) -> None:
    global _current, _mtp
    model = worker.draft_runner.model
    kind = type(model).__name__
    if worker.speculative_algorithm.is_eagle3():
        _current = LiveDraft(worker)
    elif "Eagle3" in kind:
        raise RuntimeError(
            "This draft is an EAGLE3 checkpoint, and under any other algorithm it accepts almost "
            "nothing. Use --speculative-algorithm EAGLE3."
        )
    elif "MTP" in kind or "NextN" in kind:
        _mtp = model
    original(worker)


HOOKS: dict[str, Hook] = {"speculative.eagle_worker_v2.EagleDraftWorker.init_lm_head": _remember}
