"""Proves specroll's paths on your own stack: on one GPU if there is one, and otherwise on CPU.

    python examples/acceptance.py [CONFIG] [--out DIR]

By default it uses the quickstart's 135M model, and needs no slime. It prints a line per check, and
exits with 1 if any fails.
"""

import argparse
import asyncio
import base64
import os
import pickle
import secrets
import sys
from dataclasses import replace
from importlib.metadata import version
from types import SimpleNamespace

import torch

from draft import Draft, VocabMap
from sglang_bridge import versions
from sglang_bridge.client import EngineClient
from sglang_bridge.probe import Probe, reading
from specroll import Session, load_config
from specroll.cli import QUICKSTART
from specroll.hub import load_model, local_folder
from specroll.task import Task
from weight_sync import Verdict, WeightSync

ON_GPU = torch.cuda.is_available()
failures = []


def check(name, holds, figure):
    print(f"{'ok  ' if holds else 'FAIL'} {name}: {figure}", flush=True)
    failures.extend([] if holds else [name])


def nudge(policy):
    """So that each push has something new to deliver."""
    policy.model.norm.weight.data *= 1.01


def train(session, policy, prompts):
    batch = session.rollout(prompts)
    with session.capture(batch):
        for part in batch.split(4):
            part.log_probs(policy(**part.inputs).logits).mean().backward()
    policy.zero_grad()
    nudge(policy)
    return batch, session.sync()


async def push_as_slime(engine, policy, dtype):
    """One flattened bucket with no routing, as in colocated mode. On a GPU it goes by CUDA IPC."""
    tensors = {name: tensor.detach().to(dtype) for name, tensor in policy.named_parameters()}
    metadata, start = [], 0
    for name, tensor in tensors.items():
        span = {
            "start_idx": start,
            "end_idx": (start := start + tensor.nbytes),
            "numel": tensor.nbytes,
        }
        metadata.append(SimpleNamespace(name=name, shape=tensor.shape, dtype=dtype, **span))
    flat = torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors.values()])
    bucket = {"flattened_tensor": flat, "metadata": metadata}
    if ON_GPU:
        from sglang.srt.utils import MultiprocessingSerializer
        from sglang.srt.utils.patch_torch import monkey_patch_torch_reductions

        monkey_patch_torch_reductions()
        payload = MultiprocessingSerializer.serialize(bucket, output_str=True)
    else:
        payload = base64.b64encode(pickle.dumps(bucket)).decode()
    body = {"serialized_named_tensors": [payload], "load_format": "flattened_bucket"}
    calls = [("update_weights_from_tensor", body)]
    if versions.installed().has_update_sessions:
        calls = [("begin_weight_update", {}), *calls, ("end_weight_update", {})]
    for route, fields in [("pause_generation", {}), *calls, ("continue_generation", {})]:
        await engine.post(route, fields)


async def check_pushes(url, policy, draft, probe):
    engine = EngineClient(url, os.environ["SPECROLL_ADMIN_KEY"])

    async def accept_length():
        return reading(await probe.run(engine)).accept_length

    for transport in ("file", "gloo", *(["cuda-ipc"] if ON_GPU else [])):
        nudge(policy)
        (report,) = await WeightSync([url], transport=transport).sync(target=policy)
        check(f"push by {transport}", report.verdict is Verdict.VERIFIED, f"{report.pause_s:.2f} s")

    before = await accept_length()
    head, ids = draft.weights["lm_head.weight"].roll(7, 0), draft.vocab.token_ids.roll(7)
    weights = {**draft.weights, "lm_head.weight": head}
    vocab = VocabMap(ids, draft.vocab.target_size)
    await WeightSync([url]).sync(draft=replace(draft, weights=weights, vocab=vocab))
    after = await accept_length()
    check("a new vocabulary map", after > max(1.1, 0.9 * before), f"{before:.2f}, then {after:.2f}")

    held = await engine.weight_digests()
    nudge(policy)
    await push_as_slime(engine, policy, torch.bfloat16 if ON_GPU else torch.float32)
    now = await engine.weight_digests()
    moved = [role for role in held.roles if held.roles[role] != now.roles[role]]
    check("slime's push reaches the target alone", moved == ["target"], moved)

    zeros = {name: torch.zeros_like(tensor) for name, tensor in draft.weights.items()}
    await WeightSync([url]).sync(target=policy, draft=replace(draft, weights=zeros))
    dead = await accept_length()
    check("a zeroed draft shows in the probe", dead < 1.1, f"{dead:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config", nargs="?", default=QUICKSTART)
    parser.add_argument("--out")
    args = parser.parse_args()
    os.environ.setdefault("SPECROLL_ADMIN_KEY", secrets.token_hex())
    # A cap on reasoning would need a newer xgrammar than slime's image has.
    settings = [
        "wandb.mode=offline",
        "engine.count=1",
        "monitor.probe_tokens=32",
        "rollout.max_reasoning_chars=null",
    ]
    config = load_config(args.config, settings)
    task, device = Task.load(config), "cuda" if ON_GPU else "cpu"
    policy = load_model(local_folder(config.model_name), torch.float32).to(device)
    print(f"SGLang {version('sglang')}, torch {torch.__version__}, on {device}", flush=True)

    with Session(
        config, policy=policy, tools=task.tools, reward=task.reward, out=args.out
    ) as session:
        for step in range(2):
            batch, row = train(session, policy, task.prompts[2 * step : 2 * step + 2])
        check("digests", row["sync/verified_engines"] == 1, "policy and draft")
        check("speculation", row["spec/accept_length"] > 1.3, f"{row['spec/accept_length']:.2f}")
        probed, expected = row["spec/probe_accept_length"], row["spec/expected_accept_length"]
        check(
            "the probe", abs(probed / expected - 1) < 0.2, f"{probed:.2f}, expected {expected:.2f}"
        )
        gap = row["train/logprob_gap"]
        check("log-probs under the grammar", gap < (0.1 if ON_GPU else 1e-3), f"{gap:.1e} apart")

        probe = Probe([group[0].prompt_tokens for group in batch.groups])
        asyncio.run(
            check_pushes(session.engines[0], policy, Draft.load(session.out / "draft"), probe)
        )
        _, row = train(session, policy, task.prompts[:2])
        is_repaired = row["health/repairs"] > 0 and row["spec/accept_length"] > 1.3
        check("repair", is_repaired, f"{row['spec/accept_length']:.2f}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
