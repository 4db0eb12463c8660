"""What miles needs on a CPU beyond slime's patches, since it has no accelerator interface."""

import sys
from types import SimpleNamespace
from typing import Any

from specroll.rehearsal.cpu.import_hooks import After, Before

_BACKEND = "miles.backends.megatron_utils"
_P2P = f"{_BACKEND}.update_weight.update_weight_from_distributed.p2p"


def _without_rdma() -> None:
    """The train actor imports this transport in any case, and it needs a GPU's driver."""
    stand_in: Any = SimpleNamespace(UpdateWeightP2P=None)
    sys.modules[_P2P] = stand_in


def _gloo_for_nccl(c10d: Any) -> None:
    """miles names NCCL, also in what it asks of the engines."""
    new_group = c10d._new_process_group_helper

    def new_gloo_group(
        size: int, rank: int, ranks: Any, backend: str, *args: Any, **kwargs: Any
    ) -> Any:
        backend = c10d.Backend("gloo") if backend == "nccl" else backend
        return new_group(size, rank, ranks, backend, *args, **kwargs)

    c10d._new_process_group_helper = new_gloo_group


def _load_tiny_model(ddp_model: Any, optimizer: Any, args: Any, load_path: str) -> tuple[int, int]:
    """Loads a Hugging Face folder, for which miles would need Megatron Bridge or a conversion.

    Each weight's elements are numbered and sent the way of a push, which shows where they belong.
    """
    import torch
    from safetensors.torch import load_file

    common = sys.modules[f"{_BACKEND}.update_weight.common"]
    convert = sys.modules[f"{_BACKEND}.megatron_to_hf"].convert_to_hf
    config = sys.modules["miles.utils.hf_config"].load_hf_config(load_path)
    family, tensors = (
        args.model_name or type(config).__name__,
        load_file(f"{load_path}/model.safetensors"),
    )
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    for name, weight in common.named_params_and_buffers(args, ddp_model):
        size = weight.numel()
        first = torch.distributed.get_rank() * size
        numbers = torch.arange(first, first + size).view_as(weight)
        vars(numbers).update(vars(weight))  # how it is split among the ranks
        flat = weight.data.view(-1).zero_()
        for part, places in convert(
            args, family, name, common.all_gather_param(args, name, numbers)
        ):
            is_mine = (first <= places) & (places < first + size)
            flat[places[is_mine] - first] = tensors[part][is_mine].to(flat.dtype)
    if optimizer is not None:
        optimizer.reload_model_params()
    return 0, 0


def _load_without_bridge(checkpoint: Any) -> None:
    checkpoint._load_checkpoint_hf = _load_tiny_model


BEFORE_IMPORT: Before = {f"{_BACKEND}.actor": _without_rdma}
AFTER_IMPORT: After = {
    f"{_BACKEND}.checkpoint": _load_without_bridge,
    "torch.distributed.distributed_c10d": _gloo_for_nccl,
}
