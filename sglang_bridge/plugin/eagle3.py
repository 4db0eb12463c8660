"""What an EAGLE3 draft has beside its weights: a map, and a gate and settings that SGLang skips."""

from typing import Any

import torch
from torch import Tensor

from sglang_bridge.hooks import Hook
from sglang_bridge.plugin import first_load, proposals
from sglang_bridge.plugin.live_model import LiveDraft
from sglang_bridge.protocol import TensorSpec
from sglang_bridge.weights.digest import BESIDE_WEIGHTS, MAP_TENSOR
from sglang_bridge.weights.tensors import Tensors, specs_of
from specroll_core.model_config import window_in
from specroll_core.proposal import GATE_TENSOR
from specroll_core.vocab import VocabMap


class LiveEagle3(LiveDraft):
    """An EAGLE3 draft with its vocabulary map and its gate."""

    loads_whole = True

    def __init__(self, worker: Any, runner: Any, target: Any) -> None:
        self._mapped_ids: Tensor | None = worker.draft_worker.hot_token_id
        self._vocab_size = target.config.vocab_size
        super().__init__(worker, runner, target)

    def _spelling(self, name: str) -> str:
        if MAP_TENSOR in name:  # SGLang takes any such name for the map
            return MAP_TENSOR
        return name.removeprefix("model.").replace("layers.0.", "midlayer.")

    def _checkpoint(self, runner: Any) -> list[TensorSpec]:
        # SGLang starts from a checkpoint that lacks a norm, and a push must still bring that.
        specs = specs_of({n: p for n, p in self.module.named_parameters() if "norm" in n})
        named = {self._spelling(s.name): s for s in specs + first_load.checkpoint_of(runner)}
        return [
            spec.model_copy(update={"name": name})
            for name, spec in named.items()
            if name not in BESIDE_WEIGHTS and "t2d" not in name
        ]

    def _d2t(self) -> Tensor:
        ids = self._mapped_ids
        if ids is None:
            return torch.zeros(self.module.lm_head.org_vocab_size, dtype=torch.long)
        return ids - torch.arange(len(ids), device=ids.device)

    def state(self) -> Tensors:
        return {MAP_TENSOR: self._d2t(), GATE_TENSOR: proposals.gate}

    def check(self, tensors: Tensors, *, strict: bool, whole: bool) -> None:
        d2t = self._canonical(tensors).get(MAP_TENSOR)
        if d2t is None and self._mapped_ids is None:
            tensors = tensors | {MAP_TENSOR: self._d2t()}
        super().check(tensors, strict=strict, whole=whole)
        if d2t is not None:
            if self._mapped_ids is None and d2t.any():
                raise ValueError("d2t cannot be added to a draft that started without a map")
            VocabMap.from_d2t(d2t.cpu(), self._vocab_size)

    def load(self, tensors: Tensors) -> None:
        # SGLang moves pushed tensors to the GPU, and then adds a CPU range to the map.
        super().load({name: t.cpu() if MAP_TENSOR in name else t for name, t in tensors.items()})
        # SGLang gives the worker the map only at start-up. CUDA graphs hold that tensor's address.
        if self._mapped_ids is not None:
            self._mapped_ids.copy_(self.module.hot_token_id)
            proposals.on_new_vocabulary()
        proposals.gate.copy_(self._canonical(tensors).get(GATE_TENSOR, proposals.gate))


def _norm_before_residual(layer: Any) -> None:
    """Makes a layer's residual stream start from its normalised input, which SGLang cannot do."""
    normalised: list[Tensor] = []
    layer.hidden_norm.register_forward_hook(lambda _, inputs, output: normalised.append(output))
    layer.post_attention_layernorm.register_forward_pre_hook(
        lambda _, inputs: (inputs[0], normalised.pop())
    )


def _require_window(runner: Any) -> None:
    """Refuses to run a draft that has a sliding window without one, which only long texts show."""
    window = window_in(runner.model.config.to_dict())
    if window and not runner.sliding_window_size:
        raise RuntimeError(
            "This draft has a sliding window, beyond which it would accept little. Add "
            f"--speculative-draft-window-size {window - 1}."
        )


def _at_start(original: Hook, worker: Any) -> None:
    """Completes an EAGLE3 draft, or refuses its weights under another algorithm."""
    model = worker.draft_runner.model
    if worker.speculative_algorithm.is_eagle3():
        if getattr(model.config, "norm_before_residual", False):
            _norm_before_residual(model.model.layers[0])
        _require_window(worker.draft_runner)
    elif "Eagle3" in type(model).__name__:
        raise RuntimeError(
            "This draft is an EAGLE3 checkpoint, and under any other algorithm it accepts almost "
            "nothing. Use --speculative-algorithm EAGLE3."
        )
    original(worker)


HOOKS: dict[str, Hook] = {"speculative.eagle_worker_v2.EagleDraftWorker.init_lm_head": _at_start}
