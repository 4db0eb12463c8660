"""Makes slime's train actors and Megatron run on a CPU."""

import gc
import sys
from collections.abc import Callable
from contextlib import nullcontext
from copy import copy
from types import SimpleNamespace
from typing import Any

from specroll.rehearsal.cpu.import_hooks import After, Before, in_slime_and_miles

_FACTORIES = ("tensor", "zeros", "ones", "empty", "empty_like", "zeros_like", "arange", "full")
_PRETENDED_MEMORY = 80 * 2**30
PACKED_TOKENS = 256


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _returning(answer: object) -> Callable[..., object]:
    """Makes a new function each time, since Dynamo refuses one that has two of torch's names."""
    return lambda *_, **__: answer


def _register_cpu(accelerator: Any) -> None:
    import torch

    methods: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(("set_device", "synchronize", "current_stream", "empty_cache"), _nothing),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda *_: 0),
        **dict.fromkeys(("device_name", "current_device"), lambda *_: "cpu"),
        "distributed_device_id": _nothing,
        "is_available": lambda _: True,
        "device": lambda *_: torch.device("cpu"),
        "device_count": lambda _: 1,
        "mem_get_info": lambda *_: (_PRETENDED_MEMORY, _PRETENDED_MEMORY),
    }
    names = {"name": "cpu", "device_type": "cpu", "communication_backend_name": "gloo"}
    cpu = type("Cpu", (accelerator.Accelerator,), names | methods)
    # With a backend named, slime destroys and rebuilds its groups at each offload, as with NCCL.
    accelerator.register_accelerator("cpu", cpu, communication_backends=("gloo",))


def _on_cpu(make: Callable[..., Any]) -> Callable[..., Any]:
    def make_on_cpu(*args: Any, pin_memory: bool = False, **options: Any) -> Any:
        if str(options.get("device")).startswith("cuda"):
            options["device"] = "cpu"
        return make(*args, **options)

    return make_on_cpu


class _Stream:
    """A CUDA stream or event, on which all work is done already."""

    __init__ = wait_stream = wait_event = synchronize = _nothing

    def record_event(self) -> "_Stream":
        return self


def _torch_without_cuda() -> None:
    """Megatron names CUDA in many places where any device would do."""
    import torch

    module: Any = torch
    cuda, tensor = module.cuda, module.Tensor
    for name in _FACTORIES:
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    answers = {
        **dict.fromkeys(
            ("synchronize", "empty_cache", "ipc_collect", "set_device", "set_rng_state")
        ),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), 0),
        "mem_get_info": (_PRETENDED_MEMORY, _PRETENDED_MEMORY),
        "current_device": "cpu",
    }
    for name, answer in answers.items():
        setattr(cuda, name, _returning(answer))
    module._C._host_emptyCache = _returning(None)
    cuda.get_rng_state = cuda.random.get_rng_state = lambda *_, **__: torch.get_rng_state()
    cuda.get_device_properties = lambda *_: SimpleNamespace(major=9, minor=0)
    cuda.Stream, cuda.stream = _Stream, lambda *_: nullcontext()
    cuda.current_stream = cuda.default_stream = lambda *_: _Stream()
    tensor.cuda = tensor.pin_memory = lambda self, *_, **__: self
    type_of = tensor.type

    def cuda_type(self: Any, *args: Any, **options: Any) -> Any:
        """Megatron's optimizer insists on such names as `torch.cuda.FloatTensor`."""
        found = type_of(self, *args, **options)
        is_megatron = sys._getframe(1).f_globals["__name__"].startswith("megatron.")
        is_name = is_megatron and isinstance(found, str)
        return found.replace("torch.", "torch.cuda.") if is_name else found

    def folded_matmul(left: Any, right: Any) -> Any:
        """Or else a CPU may copy the output layer's weight once for each token."""
        if (left.dim(), right.dim()) == (3, 2):
            return torch.matmul(left.flatten(0, 1), right).unflatten(0, left.shape[:2])
        return torch.matmul(left, right)

    tensor.type, tensor.matmul = cuda_type, folded_matmul


def _without_cuda_random_state(random: Any) -> None:
    random._set_cuda_rng_state = _nothing


def _use_stand_in_provider(module: Any) -> None:
    def provider(**_: Any) -> Any:
        from specroll.rehearsal.cpu import layers

        return layers.SpecProvider()

    module.TESpecProvider = provider


def _use_stand_in_layers(specs: Any) -> None:
    def layer_spec(**options: Any) -> Any:
        from specroll.rehearsal.cpu import layers

        return layers.layer_spec(**options)

    specs.get_gpt_layer_with_transformer_engine_spec = layer_spec
    _use_stand_in_provider(specs)


def _resume_torch_adam(distributed: Any) -> None:
    """Megatron's checkpoints are made for Apex's Adam, which has no `step` for each parameter."""
    import torch

    optimizer = distributed.DistributedOptimizer
    state_dict, set_states = optimizer.state_dict, optimizer._set_main_param_and_optimizer_states

    def state_dict_before_a_step(self: Any) -> Any:
        for group in self.optimizer.param_groups:
            for weight in group["params"]:
                moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                self.optimizer.state.setdefault(weight, {"step": torch.tensor(0.0), **moments})
        return state_dict(self)

    def set_states_but_step(self: Any, weight: Any, loaded: dict[str, Any]) -> None:
        set_states(self, weight, self._get_main_param_and_optimizer_states(weight) | loaded)

    optimizer.state_dict = state_dict_before_a_step
    optimizer._set_main_param_and_optimizer_states = set_states_but_step


def _route_without_transformer_engine(moe_utils: Any) -> None:
    moe_utils.te_general_gemm = None  # the router asks for it even where it was not imported


def _no_inference_layers(inference_layers: Any) -> None:
    """MTP layers ask this, and without Transformer Engine its classes are only mocks."""
    inference_layers.is_inference_column_parallel_linear = lambda _: False


def _pack_few_tokens(dp_schedule: Any) -> None:
    """Keeps the logits small. The flag stays, since users' code takes it for its context."""
    build = dp_schedule.build_dp_schedule

    def build_small(args: Any, *others: Any, **options: Any) -> Any:
        small = copy(args)
        small.max_tokens_per_gpu = PACKED_TOKENS
        return build(small, *others, **options)

    dp_schedule.build_dp_schedule = build_small


def _make_collections_cheap(_: Any) -> None:
    gc.freeze()  # slime collects garbage at each sleep and wake


BEFORE_IMPORT: Before = {"megatron.core": _torch_without_cuda}
AFTER_IMPORT: After = {
    "slime.utils.accelerator": _register_cpu,
    **in_slime_and_miles("backends.megatron_utils.actor", _make_collections_cheap),
    **in_slime_and_miles("utils.dp_schedule", _pack_few_tokens),
    "megatron.core.optimizer.distrib_optimizer": _resume_torch_adam,
    "megatron.core.transformer.moe.moe_utils": _route_without_transformer_engine,
    "megatron.core.tensor_parallel.inference_layers": _no_inference_layers,
    "megatron.core.tensor_parallel.random": _without_cuda_random_state,
    "megatron.core.extensions.transformer_engine_spec_provider": _use_stand_in_provider,
    "megatron.core.models.gpt.gpt_layer_specs": _use_stand_in_layers,
}
