"""Finds the draft model of this scheduler process, and keeps its map and buffers right."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sglang_bridge import versions
from sglang_bridge.hooks import MANAGER, Hook


@dataclass(frozen=True)
class LiveDraft:
    """SGLang's EAGLE3 draft worker, with access to its model and vocabulary map."""

    worker: Any
    steps: int
    """The number of draft steps at launch. Adaptive speculation changes the worker's value."""
    draft_tokens: int
    """The tokens that a step verifies at that depth."""

    @property
    def model(self) -> Any:
        return self.worker.draft_runner.model

    @property
    def has_map(self) -> bool:
        return self.worker.hot_token_id is not None

    def d2t(self) -> Tensor:
        """Returns the vocabulary map that the worker uses, as a checkpoint's `d2t` offsets."""
        if not self.has_map:
            return torch.zeros(self.model.lm_head.org_vocab_size, dtype=torch.long)
        ids: Tensor = self.worker.hot_token_id
        return ids - torch.arange(len(ids), device=ids.device)

    def refresh_map(self) -> None:
        """Copies the model's vocabulary map to the worker, which SGLang does only at start-up.

        The copy is in place, because CUDA graphs hold the tensor's address.
        """
        if self.has_map:
            self.worker.hot_token_id.copy_(self.model.hot_token_id)


_current: LiveDraft | None = None
_workers: list[Any] = []
_stashed: list[tuple[Tensor, Tensor]] = []


def current() -> LiveDraft | None:
    """Returns the engine's EAGLE3 draft, or None if it has none."""
    return _current


def mtp_models(manager: Any) -> list[Any]:
    """Returns the MTP drafts, whose weights come with the target's checkpoint and pushes."""
    if versions.installed().lists_update_runners and manager.draft_worker is not None:
        drafts = [runner.model for _, runner in manager.draft_worker.weight_update_runners()]
    else:
        drafts = [worker.draft_runner.model for worker in _workers]
    return [model for model in drafts if re.search("MTP|NextN", type(model).__name__)]


def _norm_before_residual(layer: Any) -> None:
    """Makes a layer's residual stream start from its normalised input, which SGLang cannot do."""
    normalised: list[Tensor] = []
    layer.hidden_norm.register_forward_hook(lambda _, inputs, output: normalised.append(output))
    layer.post_attention_layernorm.register_forward_pre_hook(
        lambda _, inputs: (inputs[0], normalised.pop())
    )


def _record_draft(original: Hook, worker: Any) -> None:
    """Records a draft worker at start-up, and refuses EAGLE3 weights under another algorithm."""
    global _current
    model = worker.draft_runner.model
    if worker.speculative_algorithm.is_eagle3():
        _current = LiveDraft(
            worker, worker.speculative_num_steps, worker.speculative_num_draft_tokens
        )
        if getattr(model.config, "norm_before_residual", False):
            _norm_before_residual(model.model.layers[0])
    elif "Eagle3" in type(model).__name__:
        raise RuntimeError(
            "This draft is an EAGLE3 checkpoint, and under any other algorithm it accepts almost "
            "nothing. Use --speculative-algorithm EAGLE3."
        )
    _workers.append(worker)
    original(worker)


def _stash_buffers(original: Hook, manager: Any, request: Any) -> Any:
    """Copies the draft's buffers to the host before an offload. SGLang saves only the target's."""
    if "weights" in (request.tags or ["weights"]) and "weights" not in manager.offload_tags:
        buffers = (b for worker in _workers for b in worker.draft_runner.model.buffers())
        _stashed[:] = [(buffer, buffer.to("cpu", copy=True)) for buffer in buffers]
    return original(manager, request)


def _restore_buffers(original: Hook, manager: Any, request: Any) -> Any:
    reply = original(manager, request)
    with torch.inference_mode():
        while _stashed and "weights" not in manager.offload_tags:
            buffer, saved = _stashed.pop()
            buffer.copy_(saved)
    return reply


HOOKS: dict[str, Hook] = {
    "speculative.eagle_worker_v2.EagleDraftWorker.init_lm_head": _record_draft,
    f"{MANAGER}.release_memory_occupation": _stash_buffers,
    f"{MANAGER}.resume_memory_occupation": _restore_buffers,
}
