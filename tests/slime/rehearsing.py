"""Runs a checkout's scripts through `specroll slime-run --rehearse`, and prints what it cost."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import yaml

from tests.support import task
from tests.support.runs import SPECROLL, read_lines, wandb_history
from tests.support.tiny import question

USER = "tests.slime.user_code"
TOOLS = {"tools": [f"{task.__file__}:add"]}
# Adaptive steps go by the clock, and on a CPU they may advise against speculation.
FIXED_STEPS = {"engine": {"adaptive_steps": False}}
MIMO_CONFIG = """
from transformers import Qwen2Config

class MiMoConfig(Qwen2Config):
    model_type = "mimo"
"""
# As in slime's own recipes. The rehearsal has to shrink the sizes.
RECIPE = f"""
    --swiglu --num-layers 8 --hidden-size 64 --ffn-hidden-size 9728 --num-attention-heads 4
    --group-query-attention --num-query-groups 2 --position-embedding-type rope
    --disable-bias-linear --normalization RMSNorm --norm-epsilon 1e-6 --rotary-base 10000
    --vocab-size 333 --kv-channels 128 --untie-embeddings-and-output-weights
    --actor-num-nodes 1 --actor-num-gpus-per-node 8 --rollout-num-gpus-per-engine 2
    --input-key prompt --label-key label --apply-chat-template --rollout-shuffle
    --custom-rm-path {USER}.reward --num-rollout 3000 --rollout-batch-size 32
    --n-samples-per-prompt 8 --rollout-max-response-len 8192 --global-batch-size 256 --balance-data
    --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
    --use-dynamic-batch-size --max-tokens-per-gpu 9216 --optimizer adam --lr 1e-6
    --lr-decay-style constant --sglang-mem-fraction-static 0.7 --attention-dropout 0.0
    --hidden-dropout 0.0 --accumulate-allreduce-grads-in-fp32 --attention-backend flash
"""


@dataclass
class Outcome:
    status: int
    output: str
    folder: Path
    calls: list

    @property
    def rows(self):
        return [r for f in sorted(self.folder.glob("runs/*/metrics.jsonl")) for r in read_lines(f)]

    @property
    def events(self):
        return [e for f in sorted(self.folder.glob("runs/*/events.jsonl")) for e in read_lines(f)]

    def column(self, key):
        return [row.get(key) for row in self.rows]

    def called(self, name):
        return [call for call in self.calls if call["name"] == name]

    def logged(self, key):
        """The values of one of slime's own metrics."""
        text = (self.folder / "run.log").read_text(errors="replace")
        return [float(value) for value in re.findall(rf"'{key}': ([-+.\de]+)", text)]

    def in_wandb(self, key):
        """A metric's values in the offline runs, of which each process has one."""
        values = []
        for run in sorted(self.folder.glob("wandb/wandb/offline-run-*")):
            with TemporaryDirectory() as alone:
                Path(alone, "wandb").mkdir()
                Path(alone, "wandb", run.name).symlink_to(run)
                values += [row[key] for row in wandb_history(alone) if key in row]
        return values

    def assert_passed(self):
        assert (self.status, "The rehearsal passed" in self.output) == (0, True), self.output


def watch(process):
    """Returns the peak memory of a process tree, and asserts that it kept to loopback and ended."""
    root, seen, peak, addresses = psutil.Process(process.pid), set(), 0, set()
    while process.poll() is None:
        memory = 0
        with suppress(psutil.NoSuchProcess):
            seen.update(root.children(recursive=True))
        for member in (root, *seen):
            with suppress(psutil.Error):
                memory += member.memory_full_info().pss
                addresses |= {c.laddr.ip for c in member.net_connections("tcp")}
        peak = max(peak, memory)
        time.sleep(3)
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not [p for p in seen if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    return peak


class Rehearser:
    """Rehearses the scripts in `checkout`, with `libraries` on the path, for one test."""

    def __init__(self, request, checkout, *libraries):
        self._checkout, self._name = Path(checkout), request.node.name
        fixtures = map(request.getfixturevalue, ("qwen3", "tmp_path", "monkeypatch"))
        self._tiny, self._folder, monkeypatch = fixtures
        rows = [{"prompt": question(a, 2), "label": str(a + 2)} for a in range(8)]
        self._prompts = self._folder / "my prompts.jsonl"
        self._prompts.write_text("\n".join(map(json.dumps, rows)))
        path = [Path(__file__).parents[2], checkout, *libraries, os.environ.get("PYTHONPATH")]
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, filter(None, path))))
        monkeypatch.setenv("CALLS", str(self._folder / "calls.jsonl"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(self._folder))
        monkeypatch.delenv("SPECROLL_ADMIN_KEY")
        monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)

    def command(self, flags, settings=(), script="train.py", model=()):
        """Returns the config and the words of a command with `flags` after the recipe's."""
        folder, file = self._folder / "modèle", self._folder / "specroll.yaml"
        shutil.copytree(self._tiny.model, folder, dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text()) | dict(model)
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "configuration.py").write_text(MIMO_CONFIG)
        settings = {"draft": {"path": str(self._tiny.draft)}, **dict(settings)}
        file.write_text(yaml.safe_dump({"specroll": settings}))
        paths = ["--hf-checkpoint", folder, "--prompt-data", self._prompts]
        paths += ["--save", self._folder / "save"]
        qk_norm = ["--qk-layernorm"] * config["model_type"].startswith("qwen3")
        given = shlex.split(flags.replace("PROMPTS", shlex.quote(str(self._prompts))))
        words = [sys.executable, self._checkout / script, *RECIPE.split(), *paths, *qk_norm, *given]
        return file, list(map(str, words))

    def __call__(self, *arguments, **options):
        config, words = self.command(*arguments, **options)
        started, log = time.monotonic(), self._folder / "output"
        with log.open("w") as output:
            process = subprocess.Popen(
                [SPECROLL, "slime-run", config, "--rehearse", "--", *words],
                stdout=output,
                stderr=output,
                env=os.environ | {"TMPDIR": str(self._folder)},
            )
            peak = watch(process)
        print(f"\n{self._name}: {time.monotonic() - started:.0f} s, {peak / 1e9:.1f} GB")
        assert not (self._folder / "save").exists()
        folder = next(self._folder.glob("specroll-rehearsal-*"), None)
        calls = read_lines(file) if (file := self._folder / "calls.jsonl").exists() else []
        return Outcome(process.returncode, log.read_text(), folder, calls)
