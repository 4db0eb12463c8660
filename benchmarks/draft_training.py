"""The speed and memory of a draft's training step: specroll against SpecForge 0.2.0.

    python -m benchmarks.draft_training --specforge PYTHON [--tokens N]

PYTHON belongs to an environment that has SpecForge. Both sides get the same weights and the same
sequence, in SmolLM2-135M's shapes, in processes of their own that take turns. A step is the
teacher, 3 draft steps, the backward pass, clipping and AdamW. Exits with 1 unless the losses agree
and specroll has twice the speed in half the memory.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

STEPS, DECAY, DRAFT_VOCAB_SIZE = 3, 0.8, 8192
TARGET = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "num_hidden_layers": 30,
    "vocab_size": 49152,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e5,
    "max_position_embeddings": 32768,
    "dtype": "float32",
}


def make_inputs(folder, length):
    """The two sides drop different positions where a token is outside the draft's vocabulary, so
    here none is: each sampled token is in it, and is the target's likeliest.
    """
    from draft import Draft, VocabMap
    from draft.eagle3.config import DraftConfig

    torch.manual_seed(0)
    width, size = TARGET["hidden_size"], TARGET["vocab_size"]
    matrix = torch.randn(size, width) / width**0.5
    vocab = VocabMap(torch.randperm(size)[:DRAFT_VOCAB_SIZE].sort().values, size)
    Draft.untrained(DraftConfig.for_target(TARGET, len(vocab)), vocab, matrix).save(folder)
    tokens = vocab.token_ids[torch.randint(len(vocab), (length,))]
    final = 8 * matrix[tokens.roll(-1)] + 0.3 * torch.randn(length, width)
    data = {
        "matrix": matrix,
        "tokens": tokens,
        "aux": torch.randn(length, 3 * width),
        "final": final,
    }
    save_file(data, folder / "inputs.tensors")


def specroll_step(folder, data):
    from draft import Draft, Features, TokenMasks
    from draft.drafting import Drafting, LossConfig
    from draft.eagle3.loss import Objective
    from draft.training.trainer import DraftTrainer

    # SpecForge trains every step of every chain, so do the same work.
    Objective._is_accepted = lambda self, logits, target, wanted: wanted >= 0
    target = SimpleNamespace(embedding=data["matrix"], head=data["matrix"])
    trainer = DraftTrainer(Draft.load(folder), target, LossConfig(Drafting(STEPS), 1.0))
    sampled = torch.arange(1, len(data["tokens"]))
    masks = TokenMasks.unconstrained(len(sampled))
    features = Features(data["tokens"], data["aux"], sampled, data["final"][:-1], masks)
    return lambda: trainer.update([features], 1e-4, max_anchors=len(sampled))


def specforge_step(folder, data):
    from specforge.algorithms.eagle3.model import OnlineEagle3Model
    from specforge.core import loss
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3
    from transformers import LlamaConfig

    loss.LogSoftmaxLoss.apply = loss._compute_loss  # its own stand-in for a Triton kernel
    config = LlamaConfig.from_pretrained(folder)
    draft = LlamaForCausalLMEagle3(config, attention_backend="sdpa")
    weights = load_file(folder / "model.safetensors") | {"embed_tokens.weight": data["matrix"]}
    draft.load_state_dict(weights)
    draft.freeze_embedding()
    model = OnlineEagle3Model(draft, length=STEPS, attention_backend="sdpa")
    trained = [parameter for parameter in draft.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, (0.9, 0.95), weight_decay=0, fused=True)
    length = len(data["tokens"])
    inputs = {
        "input_ids": data["tokens"].roll(-1)[None],
        "attention_mask": None,
        "target": None,
        "loss_mask": (torch.arange(length) < length - 2).long()[None, :, None],
        "hidden_states": data["aux"][None],
        "target_hidden_for_compact": data["final"].roll(-1, 0)[None],
        "target_head_weight": data["matrix"],
    }
    # It averages over all positions, and we over those that count.
    scale = length / sum(DECAY**step * (length - 2 - step) for step in range(STEPS))

    def step():
        total = scale * sum(DECAY**i * part for i, part in enumerate(model(**inputs)[0]))
        total.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total.item()

    return step


def megabytes(key):
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def work(side, folder, steps):
    data = {name: t.clone() for name, t in load_file(folder / "inputs.tensors").items()}
    step = {"specroll": specroll_step, "SpecForge": specforge_step}[side](folder, data)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    idle, losses, seconds = megabytes("VmRSS"), [], []
    for _ in range(steps):
        started = time.perf_counter()
        losses.append(step())
        seconds.append(time.perf_counter() - started)
    print(json.dumps({"losses": losses, "seconds": seconds[1:], "peak": megabytes("VmHWM") - idle}))


def compare(pythons, length, rounds):
    runs = {side: [] for side in pythons}
    with tempfile.TemporaryDirectory() as folder:
        make_inputs(Path(folder), length)
        for _ in range(rounds):
            for side, python in pythons.items():
                command = [python, "-m", "benchmarks.draft_training", "--work", side, folder]
                quiet = os.environ | {"TORCHDYNAMO_DISABLE": "1"}
                output = subprocess.run(
                    command, env=quiet, check=True, stdout=subprocess.PIPE
                ).stdout
                runs[side].append(json.loads(output.splitlines()[-1]))
    print(f"{length} tokens\n\n| | Loss at each step | Tokens/s | Peak above idle, MB |")
    print("|---|---|---|---|")
    found = {}
    for side, results in runs.items():
        speed = length / median(time for result in results for time in result["seconds"])
        found[side] = (results[0]["losses"], speed, median(result["peak"] for result in results))
        losses = ", ".join(f"{loss:.5f}" for loss in found[side][0])
        print(f"| {side} | {losses} | {speed:.0f} | {found[side][2]:.0f} |")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--specforge", metavar="PYTHON", help="without it, only specroll runs")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        return work(options.work[0], Path(options.work[1]), steps=3)
    pythons = {"specroll": sys.executable} | (
        {"SpecForge": options.specforge} if options.specforge else {}
    )
    found = compare(pythons, options.tokens, options.rounds)
    if not options.specforge:
        return 0
    (losses, speed, peak), (their_losses, their_speed, their_peak) = found.values()
    print(f"\n{speed / their_speed:.2f} times the speed, in {peak / their_peak:.2f} of the memory")
    agree = torch.allclose(torch.tensor(losses), torch.tensor(their_losses), rtol=1e-4)
    return not (agree and speed >= 2 * their_speed and 2 * peak <= their_peak)


if __name__ == "__main__":
    sys.exit(main())
