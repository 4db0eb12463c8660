"""Imported once by the fork server, so that each engine forked from it starts in seconds."""

import gc
import os
from importlib import import_module

os.environ |= {
    "SGLANG_USE_CPU_ENGINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
}

# These engines believe that the host has AMX; those of the command-line tests see the real host.
import_module("torch").cpu._is_amx_tile_supported = lambda: True
import_module("sglang_bridge.cpu.kernels").install()
for name in (
    "sglang.launch_server",
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.entrypoints.openai.serving_responses",
    "sglang.srt.managers.scheduler",
    "sglang.srt.models.registry",
    "sglang.srt.speculative.eagle_worker_v2",
    "specroll.session.session",  # for the trainer ranks, which are forked from here too
):
    import_module(name)
gc.freeze()  # or each collection in a fork would walk over all of that, and copy its pages
