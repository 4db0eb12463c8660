"""Runs a slime command with the CPU patches, and leaves none of its processes behind."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import psutil

from sglang_bridge.launch.reaper import ProcessReaper
from sglang_bridge.launch.spec import LOOPBACK
from sglang_bridge.protocol import STAGING_DIR_VARIABLE
from specroll.errors import ConfigError
from specroll.rehearsal import installed
from specroll.rehearsal.cpu.engine import REAL_DTYPE_VARIABLE
from specroll.rehearsal.cpu.network import PRETENDED_GPUS, RAY_FOLDER_VARIABLE
from specroll.slime.launch.command import SlimeCommand

DEADLINE_S = 900
_VARIABLES = {
    "SLIME_ACCELERATOR": "cpu",
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
    # Ray hands out these ids. No host has such GPUs, so CUDA finds none.
    "CUDA_VISIBLE_DEVICES": ",".join(str(100 + index) for index in range(PRETENDED_GPUS)),
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "2",
    "PYTHONUNBUFFERED": "1",
    "SGLANG_HOST_IP": LOOPBACK,
    "SLIME_HOST_IP": LOOPBACK,
    "MILES_HOST_IP": LOOPBACK,
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
}
_SITE_FILES = {
    "sitecustomize.py": "from specroll.rehearsal.cpu.startup import install\n\ninstall(__file__)\n",
    "torch_memory_saver/__init__.py": "from specroll.rehearsal.cpu.memory_saver import *\n",
    "torch_memory_saver/utils.py": (
        "def get_binary_path_from_package(stem):\n"
        "    return __file__.replace('torch_memory_saver/utils.py', f'{stem}.abi3.so')\n"
    ),
}


def _submitted_variables(command: SlimeCommand) -> dict[str, str]:
    """Returns the environment that a `ray job submit` around the command would give it."""
    given = SlimeCommand.parse(["ray", *command.submit[3:-1]]).values("runtime_env_json")
    try:
        return dict(json.loads(given[0]).get("env_vars", {})) if given else {}
    except (ValueError, AttributeError) as error:
        raise ConfigError(f"--runtime-env-json holds no JSON object: {error}.") from None


def _write_site(folder: Path) -> None:
    for name, text in _SITE_FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    # slime preloads this library into its train actors. Any harmless one will do.
    mapped = (Path(region.path) for region in psutil.Process().memory_maps())
    library = next(path for path in mapped if path.name.startswith(("libm.so", "libm-")))
    (folder / "torch_memory_saver_hook_mode_preload.abi3.so").symlink_to(library)


class CpuRunner:
    """Runs a command's program on this host, even if the command would submit it to a cluster."""

    def __init__(self, command: SlimeCommand, environment: Mapping[str, str]) -> None:
        self._program = command.program
        self._script_folder = Path(command.script or "-").resolve().parent
        given = {**environment, **_submitted_variables(command)}
        self._environment = {
            name: value
            for name, value in given.items()
            # These would lead to a cluster, or through a proxy to any host.
            if not (name.startswith("RAY_") or name.lower().endswith("_proxy"))
        }
        self._environment.pop(STAGING_DIR_VARIABLE, None)

    def versions(self, framework: str) -> installed.Versions:
        """Returns the versions that the command's own Python finds."""
        pythons = (i for i, w in enumerate(self._program) if Path(w).name.startswith("python"))
        if (last := next(pythons, None)) is None or not shutil.which(self._program[0]):
            raise ConfigError(
                f"A rehearsal needs a command that starts with a Python on PATH, such as python3 "
                f"train.py. This one starts with {self._program[0]}."
            )
        words = [
            *self._program[: last + 1],
            installed.__file__,
            framework,
            str(self._script_folder),
        ]
        done = subprocess.run(words, env=self._environment, capture_output=True, text=True)
        if done.returncode:
            raise ConfigError(f"The command's Python does not run: {done.stderr[-500:]}")
        found: installed.Versions = json.loads(done.stdout.splitlines()[-1])
        return found

    def run(self, command: SlimeCommand, log: Path, real_dtype: str) -> int | None:
        """Returns the command's exit status, or None if it had to be ended at the deadline."""
        # Ray's sockets need a short path.
        scratch = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
        site = scratch / "site"
        _write_site(site)
        path = os.pathsep.join(filter(None, [str(site), self._environment.get("PYTHONPATH")]))
        own = {"PYTHONPATH": path, RAY_FOLDER_VARIABLE: str(scratch), "TMPDIR": str(scratch)}
        own[REAL_DTYPE_VARIABLE] = real_dtype
        ranks = range(command.get("rollout_num_gpus_per_engine", 1))
        own["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(map(str, ranks))
        with log.open("wb") as output:
            process = subprocess.Popen(
                command.words()[len(command.submit) :],
                env=self._environment | _VARIABLES | own,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        with process, closing(ProcessReaper([process.pid], [scratch])):
            try:
                return process.wait(DEADLINE_S)
            except subprocess.TimeoutExpired:
                return None
