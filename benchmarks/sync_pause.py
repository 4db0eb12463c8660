"""How long generation stands still for a policy update: specroll's sync against slime's sequences.

    python -m benchmarks.sync_pause [--scale 10]

Both sides get the same bf16 weights, changed before every push, on CPU engines, in interleaved
rounds. slime's engine is stock SGLang with no draft, which its disk route would kill. Ours has the
plugin and a draft. Then come deltas, and a broadcast to four engines with the model of scale 1.
It exits with 1 if a ratio is above its target. Those of time are meant for scale 10.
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
from typing import NamedTuple
from unittest import mock

import psutil
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.targets import report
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
CHANGED_SHARE = 0.02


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


def start(stack, work, draft, key, threads=None):
    def spawn(flags, variables, log):
        return spawn_server(flags, variables | ({} if draft else {"SGLANG_PLUGINS": "none"}), log)

    flags = ("--dtype", "bfloat16", "--max-total-tokens", "2048")
    spec = EngineSpec(
        work / "model", draft, "cpu", cpu_threads=threads, admin_key=key, extra_flags=flags
    )
    engine = stack.enter_context(closing(EngineProcess(spec, work / "engines.log", spawn=spawn)))
    return EngineClient(engine.wait_until_ready(), key)


def seconds(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


class Sample(NamedTuple):
    pause: float
    whole: float | None = None
    stall: float | None = None
    """The longest that a request kept the engine from generating, outside the pause."""
    written: int | None = None
    """The bytes that were staged, or else that the kernel saw this process write to sockets."""


def timed_sync(weights, **models):
    stalls, ask = [0.0], EngineClient._ask

    async def timed_ask(client, query):
        started = time.perf_counter()
        reply = await ask(client, query)
        stalls.append(time.perf_counter() - started)
        return reply

    written, started = psutil.Process().io_counters().write_chars, time.perf_counter()
    with mock.patch.object(EngineClient, "_ask", timed_ask):
        reports = asyncio.run(weights.sync(**models, version=1))
    whole = time.perf_counter() - started
    assert {report.verdict for report in reports} == {Verdict.VERIFIED}, reports
    written = psutil.Process().io_counters().write_chars - written
    if reports[0].transport == "file":  # the kernel does not count writes to a mapping
        written = reports[0].sent_bytes
    return Sample(max(report.pause_s for report in reports), whole, max(stalls), written)


def memcpy_of(tensors):
    copies = [tensor.clone() for tensor in tensors.values()]
    return lambda: Sample(seconds(torch._foreach_copy_, copies, list(tensors.values())))


def syncing(stack, engines, models, **options):
    weights = WeightSync([one.url for one in engines], admin_key=engines[0].admin_key, **options)
    stack.callback(weights.close)
    return lambda: timed_sync(weights, **models)


def slimes_routes(stack, tensors, stock):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
    slime = StockClient(stock, 1)
    slime.join()

    def by_gloo():
        pause = seconds(slime.in_buckets, slime.broadcast, tensors, "1", SLIME_BUCKET_BYTES)
        return Sample(pause, pause)

    def by_disk():
        writing = seconds(save_file, tensors, file := folder / "model.safetensors")
        pause = seconds(slime.from_disk, folder, "1")
        return Sample(pause, writing + pause + seconds(file.unlink))

    return {"slime, gloo": by_gloo, "slime, disk": by_disk}


def change(tensors):
    """Changes a random 2% of the elements by their last bit."""
    for tensor in tensors.values():
        bits = tensor.view(torch.int16).view(-1)
        count = round(len(bits) * CHANGED_SHARE)
        # One in each run of equal length, so that none is drawn twice.
        run = len(bits) // count
        bits[torch.arange(count) * run + torch.randint(run, (count,))] ^= 1


def after_a_change(tensors, run):
    def changed_and_run():
        change(tensors)
        return run()

    return changed_and_run


def measure(runs, rounds):
    """Prints a row for each of `runs`, and returns their medians."""
    results = defaultdict(list)
    for _ in range(1 + rounds):
        for name, run in runs.items():
            results[name].append(run())
    medians = {}
    for name, (_, *samples) in results.items():  # the first round warms up
        columns = zip(*samples, strict=True)
        medians[name] = found = Sample(*(column[0] and median(column) for column in columns))
        pauses = [1000 * sample.pause for sample in samples]
        cells = [f"{1000 * found.pause:.0f} ({min(pauses):.0f}-{max(pauses):.0f})"]
        cells += [f"{1000 * value:.0f}" if value else "" for value in (found.whole, found.stall)]
        cells += [f"{found.written / 1e6:.0f}" if found.written else ""]
        print(f"| {' | '.join([name, *cells])} |", flush=True)
    return medians


def size_of(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


def one_engine(work, key, scale, rounds):
    policy = make_policy(scale, work / "model")
    tensors = {name: tensor.data.clone() for name, tensor in policy.named_parameters()}
    models = {"target": tensors, "draft": make_draft(policy, work / "draft")}
    del policy
    print(f"{size_of(tensors) / 1e6:.0f} MB\n")
    print(
        "| | Pause, ms (range) | Whole sync, ms | Stall, ms | Written, MB |\n|---|---|---|---|---|"
    )
    with ExitStack() as engine:
        ours, memcpy = [start(engine, work, work / "draft", key)], memcpy_of(tensors)
        with ExitStack() as stack:
            runs = slimes_routes(stack, tensors, start(stack, work, None, key))
            runs["specroll, file"] = syncing(stack, ours, models)
            runs["specroll, gloo"] = syncing(stack, ours, models, transport="gloo")
            runs = {name: after_a_change(tensors, run) for name, run in runs.items()}
            full = measure(runs | {"memcpy": memcpy}, rounds)
        # On an engine of its own, since a delta needs it to hold what the same trainer sent last.
        push = syncing(engine, [start(engine, work, work / "draft", key)], models, delta=True)
        push()
        # The weights change only before a delta, which would otherwise span two changes.
        runs = {
            "specroll, delta": after_a_change(tensors, push),
            "specroll, file, again": syncing(engine, ours, models),
            "memcpy, again": memcpy,
        }
        delta, later_file, later_copy = measure(runs, rounds).values()
    file, gloo, copy = (full[name] for name in ("specroll, file", "specroll, gloo", "memcpy"))
    slime = full["slime, gloo"], full["slime, disk"]
    return {
        "Pause, of a memcpy": (file.pause / copy.pause, 2),
        "Pause, of slime's best": (file.pause / min(one.pause for one in slime), 0.7),
        "Pause by broadcast, of slime's": (gloo.pause / slime[0].pause, 1.1),
        "Longest stall outside the pause, of a memcpy": (file.stall / copy.pause, 0.5),
        "Whole sync, of slime's best": (file.whole / min(one.whole for one in slime), 1.25),
        "Delta's bytes, of the model": (delta.written / size_of(tensors), 0.1),
        "Delta's pause, of a memcpy": (delta.pause / later_copy.pause, 1),
        "Whole sync with a delta, of one without": (delta.whole / later_file.whole, 1),
    }


def four_engines(work, key):
    policy = make_policy(1, work / "model")
    make_draft(policy, work / "draft")
    tensors = dict(policy.named_parameters())
    with ExitStack() as stack:
        engines = [start(stack, work, work / "draft", key, threads=1) for _ in range(4)]
        push = syncing(stack, engines, {"target": tensors}, transport="gloo")
        runs = {"specroll, gloo, 4 small engines": after_a_change(tensors, push)}
        (found,) = measure(runs, 2).values()
    return {"Bytes sent to four engines, of the model": (found.written / size_of(tensors), 1.25)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--scale", type=int, choices=(1, 10), default=1)
    parser.add_argument("--rounds", type=int, default=5)
    options, key = parser.parse_args(), secrets.token_hex()
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        ratios = one_engine(Path(first), key, options.scale, options.rounds)
        ratios |= four_engines(Path(second), key)
    return report(ratios)


if __name__ == "__main__":
    sys.exit(main())
