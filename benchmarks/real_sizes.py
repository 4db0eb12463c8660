"""What specroll costs in the shapes of real models, on meta tensors and synthetic data.

    python -m benchmarks.real_sizes

It exits with 1 if a target is missed.
"""

import os
import sys
import tempfile
import time
import weakref
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, Qwen3Config

from benchmarks.slime_iteration import Deployment, seconds_per_iteration
from benchmarks.targets import report
from draft import OnlineSettings, TokenMasks
from draft.capture.hf import ForwardPass
from draft.features import FeatureBuffer
from draft.windows import WindowChooser
from sglang_bridge.launch.ray_instance import ray_instance
from sglang_bridge.weights.packing import StagedFile
from sglang_bridge.weights.validate import peaks
from specroll.trainer.batch import Part
from specroll.trainer.packing import HuggingFacePacker
from specroll_core.log_probs import LogitTransform

# Qwen3-8B, Qwen3-30B-A3B and GLM-4.5.
MODELS = [
    Deployment("8B", 4096, 36, 1, 12_288, tensor_parallel=2, engines=2, trainer_ranks=8),
    Deployment("30B", 2048, 48, 128, 768, tensor_parallel=4, engines=2, trainer_ranks=8),
    Deployment("355B", 5120, 92, 160, 1536, tensor_parallel=8, engines=16, trainer_ranks=64),
]
VOCAB_SIZE, PROMPT, RESPONSE, SEQUENCES = 152_000, 200, 16_000, 256


class MetaMemory(TorchDispatchMode):
    """Tracks the peak bytes of the meta tensors that the block makes, in a GPU's block sizes."""

    def __init__(self, *existing):
        super().__init__()
        self._existing = [tensor.untyped_storage() for tensor in existing]
        self._alive, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            return torch.zeros(args[0].shape, dtype=args[0].dtype)  # the logged gaps
        result = op(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                self._alive.add(tensor.untyped_storage())
        made = (storage for storage in self._alive if storage not in self._existing)
        self.peak = max(self.peak, sum(storage.nbytes() for storage in made))
        return result


def long_episode():
    generator = torch.Generator().manual_seed(0)
    bitmasks = torch.randint(2**31, (4, VOCAB_SIZE // 32), generator=generator, dtype=torch.int32)
    return SimpleNamespace(
        tokens=[1] * (PROMPT + RESPONSE),
        sampled_positions=list(range(PROMPT, PROMPT + RESPONSE)),
        response_length=RESPONSE,
        loss_mask=[1] * RESPONSE,
        rollout_log_probs=[0.0] * RESPONSE,
        masks=TokenMasks(bitmasks, torch.arange(RESPONSE) % 4),
        supports=[],
    )


def log_prob_memory(model):
    """Returns the peak of each form's forward and backward pass, as a multiple of the logits."""
    config = Qwen3Config(vocab_size=VOCAB_SIZE, hidden_size=model.hidden, num_hidden_layers=1)
    with torch.device("meta"):
        policy = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    packer, head = HuggingFacePacker(policy, False), policy.lm_head.weight
    packer.target.logit_transform = LogitTransform()  # which meta tensors cannot measure
    part = Part([long_episode()], [1.0], packer, 1.0)
    logits = head.new_empty(1, RESPONSE, VOCAB_SIZE, requires_grad=True)
    hidden = head.new_empty(1, PROMPT + RESPONSE, model.hidden, requires_grad=True)
    with MetaMemory(logits) as first:
        torch.autograd.grad(part.log_probs(logits).sum(), logits)
    with MetaMemory(hidden, head) as second:
        torch.autograd.grad(part.log_probs_from_hidden(hidden, head).sum(), [hidden, head])
    # Neither counts the head's own gradient, which any way of training it needs.
    ratios = 1 + first.peak / logits.nbytes, (second.peak - head.nbytes) / logits.nbytes
    print(
        f"{model.name}: log-probs take {ratios[0]:.2f} times the logits, or {ratios[1]:.2f} from "
        f"hidden states, beside {head.nbytes / logits.nbytes:.2f} for the head's gradient"
    )
    return ratios


def sequences_in_a_round(model):
    """Captures as under slime, which also keeps one sequence whole, with the default memory."""
    settings, length = OnlineSettings(), PROMPT + RESPONSE
    chooser = WindowChooser(settings.capture_bytes // (8 * model.hidden), SEQUENCES, one_whole=True)
    for number in range(SEQUENCES):
        chooser.offer(number, length)
    aux = torch.ones(1, 3 * model.hidden, dtype=torch.bfloat16).expand(length, -1)
    forward = ForwardPass(torch.ones(1, length).long(), aux, aux[:, : model.hidden], None)
    buffer, sampled = FeatureBuffer(settings.buffer_mb * 2**20), torch.arange(PROMPT, length)
    for window in chooser.kept.values():
        buffer.add(forward.features(torch.arange(length), sampled, long_episode().masks, window))
    tokens = sum(len(item.sampled) for item in buffer.items)
    print(
        f"{model.name}: a round sees {len(buffer.items)} sequences, and {tokens:,} sampled tokens"
    )
    return len(buffer.items)


def checking_rates(folder):
    """Returns GB/s over staged files of 355B's experts, on one thread as in a GPU engine."""
    torch.set_num_threads(1)
    expert, mapped, rates = torch.randn(MODELS[-1].intermediate, MODELS[-1].hidden), {}, {}
    for dtype in (torch.bfloat16, torch.float8_e4m3fn):
        experts = dict.fromkeys(map(str, range(128 // dtype.itemsize)), expert.to(dtype))
        StagedFile(folder / str(dtype)).write(experts)
        mapped[dtype], rates[dtype] = StagedFile(folder / str(dtype)).read(), []
    for _ in range(5):
        for dtype, tensors in mapped.items():
            started = time.perf_counter()
            peaks(tensors)
            size = sum(tensor.nbytes for tensor in tensors.values())
            rates[dtype].append(size / (time.perf_counter() - started) / 1e9)
    bf16, fp8 = map(median, rates.values())
    print(f"Checking files: {bf16:.1f} GB/s in bf16, and {fp8:.1f} in FP8")
    return bf16, fp8


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as work:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        with ray_instance(Path(work, "ray")):
            small, _, large = map(seconds_per_iteration, MODELS)
        dist.destroy_process_group()
        from_logits, from_hidden = map(max, zip(*map(log_prob_memory, MODELS), strict=True))
        sequences = min(map(sequences_in_a_round, MODELS))
        bf16, fp8 = checking_rates(Path(work))
    return report(
        {
            "A slime iteration's overhead at 355B, of that at 8B": (large / small, 10),
            "Peak memory of log-probs, of the logits": (from_logits, 2.1),
            "The same from hidden states": (from_hidden, 0.25),
        },
        {
            "Sequences that a draft round sees": (sequences, 32),
            "Rate of checking FP8, of that for bf16": (fp8 / bf16, 0.5),
        },
    )


if __name__ == "__main__":
    sys.exit(main())
