"""Watches SGLang load a model at start-up, and changes nothing.

It records the checkpoint's names and shapes, a draft's gate, and which parameters are repacked for
a kernel after they are loaded. A repacked parameter is no longer a slice of the checkpoint.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from sglang_bridge import versions
from sglang_bridge.hooks import Hook
from sglang_bridge.protocol import TargetModelInfo, TensorSpec
from sglang_bridge.weights.digest import digests
from sglang_bridge.weights.tensors import specs_of
from specroll_core.proposal import GATE_TENSOR, default_gate
from specroll_core.weight_files import map_files, weight_files

_HEAD = "lm_head.weight"

_checkpoints: WeakKeyDictionary[nn.Module, list[TensorSpec]] = WeakKeyDictionary()
_gates: WeakKeyDictionary[nn.Module, Tensor] = WeakKeyDictionary()
_repacked: WeakKeyDictionary[nn.Module, dict[str, bool]] = WeakKeyDictionary()
"""Each module's repacked parameters, and whether each can still be loaded."""


def _record_checkpoint(
    original: Hook, loader: Any, config: Any, model: nn.Module, *args: Any, **kwargs: Any
) -> Iterator[tuple[str, Tensor]]:
    specs = _checkpoints[model] = []
    for name, tensor in original(loader, config, model, *args, **kwargs):
        specs += specs_of({name: tensor})
        if name == GATE_TENSOR and tensor.shape == default_gate().shape:
            _gates[model] = tensor.to("cpu", torch.float32, copy=True)
        yield name, tensor


def _fingerprints(module: nn.Module) -> dict[str, tuple[Any, str]]:
    """Returns the form and the digest of each of a module's own parameters."""
    parameters = {n: p for n, p in module.named_parameters(recurse=False) if not p.is_meta}
    forms = ((p.shape, p.stride(), p.dtype) for p in parameters.values())
    prints = zip(forms, digests(parameters.values()), strict=True)
    return dict(zip(parameters, prints, strict=True))


def _can_restore(method: Any) -> bool:
    """Returns whether SGLang unpacks a quantisation method's weights before an update."""
    owners = [c for c in type(method).__mro__ if "restore_weights_before_loading" in vars(c)]
    return versions.installed().has_update_sessions and len(owners) > 1  # one is the base class


def _watch_post_processing(method: Any) -> None:
    process = method.process_weights_after_loading

    def watched(module: nn.Module) -> Any:
        if module in _repacked:
            return process(module)
        before = _fingerprints(module)
        result = process(module)
        _repacked[module] = {
            name: name not in before
            or before[name][0] == after[0]
            or hasattr(getattr(module, name), "weight_loader")
            or _can_restore(method)
            for name, after in _fingerprints(module).items()
            if after != before.get(name) and getattr(module, name).numel() > 1
        }
        return result

    method.process_weights_after_loading = watched


def _watch_model(original: Hook, *args: Any, **kwargs: Any) -> Any:
    model = original(*args, **kwargs)
    methods = (getattr(module, "quant_method", None) for module in model.modules())
    for method in {id(method): method for method in methods}.values():
        if hasattr(method, "process_weights_after_loading"):
            _watch_post_processing(method)
    return model


def repacked(module: nn.Module) -> dict[str, bool]:
    """Returns a module's own repacked parameters, and whether each can still be loaded."""
    return _repacked.get(module, {})


def has_repacked(model: nn.Module) -> bool:
    return any(map(repacked, model.modules()))


def recorded_checkpoint(model: nn.Module) -> list[TensorSpec]:
    """Returns the tensors that SGLang's default loader gave a model, if that loaded it."""
    return _checkpoints.get(model, [])


def gate_of(model: nn.Module) -> Tensor:
    """Returns the gate in a draft's checkpoint, which SGLang skips, or else the default."""
    return _gates.get(model, default_gate())


def recorded_names(model: nn.Module) -> set[str]:
    return {spec.name for spec in recorded_checkpoint(model)}


def checkpoint_of(runner: Any) -> list[TensorSpec]:
    """Returns the tensors of a model's checkpoint, even under a load format such as `dummy`."""
    if specs := recorded_checkpoint(runner.model):
        return specs
    path = runner.model_config.model_path
    if files := weight_files(Path(path)):
        return specs_of(map_files(files))
    try:
        with torch.device("meta"):
            config = AutoConfig.from_pretrained(path, trust_remote_code=False)
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except (OSError, ValueError):  # transformers does not know it, so all of it is opaque
        return []
    return specs_of(model.state_dict())


def _is_tied(runner: Any) -> bool:
    config = runner.model_config
    asked = any(
        getattr(c, "tie_word_embeddings", False) for c in (config.hf_config, config.hf_text_config)
    )
    has_own_head = any(name == _HEAD for name, _ in runner.model.named_parameters())
    return asked and not (has_own_head and _HEAD in recorded_names(runner.model))


def pushed_tensors(runner: Any) -> list[TensorSpec]:
    """Returns the tensors that a push of a model has, which never include a tied head."""
    is_tied = _is_tied(runner)
    return [spec for spec in checkpoint_of(runner) if not (is_tied and spec.name == _HEAD)]


def describe_target(runner: Any) -> TargetModelInfo:
    quantisation = getattr(runner.model_config.hf_config, "quantization_config", None)
    fp8_block = None
    if isinstance(quantisation, dict) and quantisation.get("quant_method") == "fp8":
        fp8_block = quantisation.get("weight_block_size")
    return TargetModelInfo(
        architecture=type(runner.model).__name__,
        vocab_size=runner.model_config.vocab_size,
        tied=_is_tied(runner),
        fp8_block=fp8_block,
    )


HOOKS: dict[str, Hook] = {
    "model_loader.loader._initialize_model": _watch_model,
    "model_loader.loader.DefaultModelLoader._get_all_weights": _record_checkpoint,
}
