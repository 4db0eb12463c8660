"""How long generation stands still for a policy update: specroll's sync against slime's sequences.

    python -m benchmarks.sync_pause [--scale 10]

Both sides get the same bf16 weights, changed before every push, on CPU engines, in interleaved
rounds. slime's engine is stock SGLang with no draft, which its disk route would kill. Ours has the
plugin and a draft. At scale 1, it exits with 1 if our pause is over half of slime's faster one.
"""

import argparse
import asyncio
import secrets
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from draft import Draft, VocabMap
from draft.eagle3.config import DraftConfig
from sglang_bridge.client import EngineClient
from sglang_bridge.launch.process import EngineProcess, spawn_server
from sglang_bridge.launch.spec import EngineSpec
from specroll.hub import local_folder
from tests.support.stock_client import StockClient
from weight_sync import Verdict, WeightSync

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
SLIME_BUCKET_BYTES = 512 * 2**20  # its default --update-weight-buffer-size


def make_policy(scale, folder):
    source = local_folder(MODEL)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    if scale == 1:
        policy = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    else:  # the same depth, and about ten times the parameters
        config = AutoConfig.from_pretrained(source)
        config.update({"hidden_size": 2048, "intermediate_size": 5120})
        config.update({"num_attention_heads": 32, "num_key_value_heads": 8})
        policy = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    policy.save_pretrained(folder)
    return policy.requires_grad_(False)


def make_draft(policy, folder):
    config = DraftConfig.for_target(policy.config.to_dict(), 4096)
    vocab = VocabMap(torch.arange(4096), config.vocab_size)
    draft = Draft.untrained(config, vocab, policy.lm_head.weight)
    draft.save(folder)
    return draft


def start(stack, work, draft, key):
    def spawn(flags, variables, log):
        return spawn_server(flags, variables | ({} if draft else {"SGLANG_PLUGINS": "none"}), log)

    flags = ("--dtype", "bfloat16", "--max-total-tokens", "2048")
    spec = EngineSpec(work / "model", draft, "cpu", admin_key=key, extra_flags=flags)
    engine = stack.enter_context(closing(EngineProcess(spec, work / "engines.log", spawn=spawn)))
    return EngineClient(engine.wait_until_ready(), key)


def seconds(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def contenders(tensors, draft, stock, ours, shared_memory):
    """Each returns its pause and its whole time."""
    slime, copies = StockClient(stock, 1), [tensor.clone() for tensor in tensors.values()]
    slime.join()

    def slime_gloo():
        pause = seconds(slime.in_buckets, slime.broadcast, tensors, "1", SLIME_BUCKET_BYTES)
        return pause, pause

    def slime_disk():
        file = shared_memory / "model.safetensors"
        writing = seconds(save_file, tensors, file)
        pause = seconds(slime.from_disk, shared_memory, "1")
        return pause, writing + pause + seconds(file.unlink)

    def specroll(transport):
        weights = WeightSync([ours.url], admin_key=ours.admin_key, transport=transport)

        def run():
            started = time.perf_counter()
            (report,) = asyncio.run(weights.sync(target=tensors, draft=draft, version=1))
            assert report.verdict is Verdict.VERIFIED, report
            return report.pause_s, time.perf_counter() - started

        return run

    def memcpy():
        return seconds(torch._foreach_copy_, copies, list(tensors.values())), None

    def slimes_flush():
        return seconds(asyncio.run, stock.get("flush_cache")), None

    def drift_check():
        return seconds(asyncio.run, ours.weight_digests()), None

    return {
        "slime, gloo": slime_gloo,
        "slime, disk": slime_disk,
        "slime, its flush alone": slimes_flush,
        "specroll": specroll(None),
        "specroll, gloo": specroll("gloo"),
        "memcpy": memcpy,
        "drift check": drift_check,
    }


def measure(runs, tensors, rounds):
    results = defaultdict(list)
    for _ in range(1 + rounds):
        for name, run in runs.items():
            for tensor in tensors.values():
                tensor.view(torch.int16).view(-1)[::64] += 1
            results[name].append(run())
    return {name: found[1:] for name, found in results.items()}  # the first round warms up


def report(results, size):
    pauses = {name: [pause for pause, _ in found] for name, found in results.items()}
    baseline = min(median(pauses["slime, gloo"]), median(pauses["slime, disk"]))
    print(f"{size / 1e6:.0f} MB\n\n| | Pause, ms (range) | Of slime's faster | Whole sync, ms |")
    print("|---|---|---|---|")
    for name, found in results.items():
        times = [1000 * pause for pause in pauses[name]]
        whole = f"{1000 * median(whole for _, whole in found):.0f}" if found[0][1] else ""
        spread = f"{median(times):.0f} ({min(times):.0f}-{max(times):.0f})"
        print(f"| {name} | {spread} | {median(pauses[name]) / baseline:.2f} | {whole} |")
    return median(pauses["specroll"]) / baseline


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--scale", type=int, choices=(1, 10), default=1)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        shared_memory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        policy, key = make_policy(options.scale, work / "model"), secrets.token_hex()
        draft, tensors = make_draft(policy, work / "draft"), dict(policy.named_parameters())
        stock, ours = start(stack, work, None, key), start(stack, work, work / "draft", key)
        runs = contenders(tensors, draft, stock, ours, shared_memory)
        results = measure(runs, tensors, options.rounds)
    share = report(results, sum(tensor.nbytes for tensor in tensors.values()))
    return options.scale == 1 and share > 0.5


if __name__ == "__main__":
    sys.exit(main())
