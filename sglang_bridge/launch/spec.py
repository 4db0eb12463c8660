"""Describes an engine, and turns that into SGLang's flags and environment variables."""

import json
import os
import sys
from argparse import ArgumentParser
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from draft.base import DraftKind
from draft.drafting import Drafting
from draft.kinds import DEFAULT
from sglang_bridge.adaptive_steps import adaptive_config, graph_batch_sizes
from sglang_bridge.protocol import ADMIN_KEY_VARIABLE, REPRODUCIBLE_VARIABLE, STAGING_DIR_VARIABLE

LOOPBACK = "127.0.0.1"
# The launcher has to know these, so extra flags must not change them.
LAUNCHER_FLAGS = ("--model-path", "--host", "--port")
TP_FLAGS = ("--tp-size", "--tensor-parallel-size")
_ADAPTIVE_FLAGS = ("--speculative-adaptive-config",)
MEMORY_SAVER_FLAG = "--enable-memory-saver"
MAX_REQUESTS = 256
"""The requests that an engine runs at once. Under speculation, SGLang's default is 48."""
_REQUESTS_FLAG = "--max-running-requests"
_GRAPH_SIZES_FLAG, _PREFILL_GRAPH_FLAG = "--cuda-graph-bs-decode", "--cuda-graph-backend-prefill"
_GRAPH_CONFIG_FLAG = "--cuda-graph-config"
_ALLOCATOR_VARIABLES = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}
Device = Literal["cpu", "cuda"]


def default_device() -> Device:
    """Returns `cuda` if torch sees a GPU, and otherwise `cpu`."""
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def find_flag(flags: Iterable[str], names: Collection[str]) -> str | None:
    """Returns the first of `flags` that SGLang would read as one of `names`, even abbreviated."""
    for flag in (word.partition("=")[0] for word in flags):
        if flag.startswith("--") and any(name.startswith(flag) for name in names):
            return flag
    return None


def _number_in(flags: Sequence[str], names: Sequence[str], default: int) -> int:
    parser = ArgumentParser(prog="SGLANG_FLAGS", add_help=False)
    parser.add_argument(*names, type=int, default=default, dest="number")
    return int(parser.parse_known_args(flags)[0].number)


def tensor_parallel_in(flags: Sequence[str]) -> int:
    """Returns the tensor-parallel size that SGLang's `flags` ask for."""
    return _number_in(flags, TP_FLAGS, 1)


def _cuda_runtime_folders() -> list[str]:
    """Returns the folders into which pip has put the CUDA runtime."""
    package = find_spec("nvidia")
    roots = package.submodule_search_locations if package else None
    found = (file for root in roots or () for file in Path(root).glob("*/lib/libcudart.so.*"))
    return sorted({str(file.parent) for file in found})


@dataclass(frozen=True)
class EngineSpec:
    """Everything that is needed to start one engine."""

    model: Path
    draft: Path | None
    device: Device
    kind: DraftKind = DEFAULT
    """If it has weights of its own and there is no `draft`, the engine does not speculate."""
    drafting: Drafting = field(default_factory=Drafting)
    adaptive_steps: bool = False
    """Whether each batch size gets its fastest step count, up to `drafting.steps`."""
    host: str = LOOPBACK
    tensor_parallel: int = 1
    cpu_threads: int | None = None
    """Threads for each rank. By default the ranks divide the cores among them."""
    seed: int | None = None
    reproducible: bool = False
    """Whether a request's seed decides its tokens, whatever the draft."""
    admin_key: str | None = field(default=None, repr=False)
    extra_flags: tuple[str, ...] = ()
    """More SGLang flags. They come last, so they override the defaults."""
    nccl_cumem: str | None = None
    """The trainer's `NCCL_CUMEM_ENABLE`. A broadcast fails unless both ends agree on it."""
    max_requests: int = MAX_REQUESTS

    @property
    def running_requests(self) -> int:
        """`max_requests`, unless the extra flags say otherwise."""
        return _number_in(self.extra_flags, [_REQUESTS_FLAG], self.max_requests)

    @property
    def speculation(self) -> dict[str, object]:
        """SGLang's arguments for the draft."""
        if self.kind.weights == "own" and not self.draft:
            return {}
        return self.kind.server_args(self.drafting, self.draft)

    @property
    def adapts(self) -> bool:
        """Whether the engine gets specroll's adaptive config. SGLang adapts only chains."""
        is_wanted = self.adaptive_steps and not find_flag(self.extra_flags, _ADAPTIVE_FLAGS)
        is_possible = self.speculation and self.kind.adapts_steps and self.drafting.topk == 1
        return bool(is_wanted and is_possible)

    @property
    def graph_batch_sizes(self) -> list[int]:
        """The batch sizes that get CUDA graphs. With none, SGLang or the extra flags choose."""
        theirs = [_GRAPH_SIZES_FLAG, "--cuda-graph-max-bs-decode", _GRAPH_CONFIG_FLAG]
        if self.device == "cuda" and self.adapts and not find_flag(self.extra_flags, theirs):
            return graph_batch_sizes(self.running_requests)
        return []

    @property
    def _saves_memory(self) -> bool:
        return self.device == "cuda" and bool(find_flag(self.extra_flags, [MEMORY_SAVER_FLAG]))

    @property
    def _frees_graphs(self) -> bool:
        """Whether sleep frees the CUDA graphs too, which SGLang's prefill graphs would refuse."""
        theirs = [_PREFILL_GRAPH_FLAG, _GRAPH_CONFIG_FLAG]
        return self._saves_memory and not find_flag(self.extra_flags, theirs)

    def flags(self, port: int, scratch: Path) -> list[str]:
        """Returns SGLang's command line. `scratch` is a folder that is removed with the engine."""
        options: dict[str, object] = {
            "--model-path": self.model,
            "--host": self.host,
            "--port": port,
            "--tp-size": self.tensor_parallel,
            # Left to SGLang, target and draft can each get a dtype of their own.
            "--dtype": "float32" if self.device == "cpu" else "bfloat16",
            # A group's samples share their prompt, which this policy computes once.
            "--schedule-policy": "lpm",
            _REQUESTS_FLAG: self.max_requests,
        }
        switches = ["--sleep-on-idle"]
        if self.seed is not None:
            options["--random-seed"] = self.seed
        for name, value in self.speculation.items():
            flag = f"--{name.replace('_', '-')}"
            if value is True:
                switches.append(flag)
            else:
                options[flag] = value
        if self.adapts:
            file = scratch / "steps.json"
            file.write_text(json.dumps(adaptive_config(self.drafting.steps, self.device)))
            options["--speculative-adaptive-config"] = file
            switches.append("--speculative-adaptive")
        if sizes := self.graph_batch_sizes:
            switches = [_GRAPH_SIZES_FLAG, *map(str, sizes), *switches]
        if self._frees_graphs:
            options[_PREFILL_GRAPH_FLAG] = "disabled"
        if self.device == "cpu":
            options |= {
                "--device": "cpu",
                "--attention-backend": "torch_native",
                "--max-total-tokens": 16384,  # the default pool takes most of the host's memory
                "--max-mamba-cache-size": 64,  # and so do a hybrid model's states
            }
            switches += ["--disable-overlap-schedule", "--skip-server-warmup"]
        words = [str(word) for option in options.items() for word in option]
        return [*words, *switches, *self.extra_flags]

    def _gpu_environment(self) -> dict[str, str]:
        # A trainer may hold only some of the ranks' GPUs. SGLang then sizes all by the fullest.
        defaults = {"SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0"}
        if self._frees_graphs:
            # NCCL would go on using the pages that a graph had before it slept.
            defaults |= {"SGLANG_MEMORY_SAVER_CUDA_GRAPH": "1", "NCCL_GRAPH_REGISTER": "0"}
        variables = {name: os.environ.get(name, value) for name, value in defaults.items()}
        if self._saves_memory:  # it is preloaded, before torch can load the runtime that it needs
            folders = [os.environ.get("LD_LIBRARY_PATH"), *_cuda_runtime_folders()]
            variables["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
        return variables

    def environment(self, scratch: Path) -> dict[str, str]:
        """Returns the environment variables to add for the engine's processes."""
        variables = {
            STAGING_DIR_VARIABLE: str(scratch),
            # SGLang builds GPU kernels with the `ninja` of this environment, active or not.
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
            "SGLANG_HOST_IP": self.host,
            "HOST_IP": self.host,
            # Torch's default rendezvous listens on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/rendezvous",
        }
        if self.host == LOOPBACK:
            variables["GLOO_SOCKET_IFNAME"] = "lo"
        if self.reproducible:
            variables[REPRODUCIBLE_VARIABLE] = "1"
        if self.admin_key:
            variables[ADMIN_KEY_VARIABLE] = self.admin_key
        if self.nccl_cumem:
            variables["NCCL_CUMEM_ENABLE"] = self.nccl_cumem
        for name in _ALLOCATOR_VARIABLES & os.environ.keys():
            # Trainers like this option, and SGLang's memory saver refuses it.
            options = os.environ[name].split(",")
            variables[name] = ",".join(one for one in options if "expandable_segments" not in one)
        if self.device == "cuda":
            variables |= self._gpu_environment()
        else:
            cores = len(os.sched_getaffinity(0))
            variables |= {
                "SGLANG_USE_CPU_ENGINE": "1",
                "CUDA_VISIBLE_DEVICES": "",
                "SGLANG_MAMBA_CONV_DTYPE": "float32",
                "TORCHDYNAMO_DISABLE": "1",
                # Or else glibc returns each large temporary, and pays for its pages again.
                "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
                "MALLOC_TRIM_THRESHOLD_": str(2**30),
                "TMPDIR": str(scratch),
                "OMP_NUM_THREADS": str(self.cpu_threads or max(1, cores // self.tensor_parallel)),
                # Only AMX kernels bind to these, but SGLang wants an entry per rank.
                "SGLANG_CPU_OMP_THREADS_BIND": "|".join(map(str, range(self.tensor_parallel))),
            }
        return variables
