"""Runs a rehearsal: shrinks the command, launches it twice, and prints a verdict."""

import shutil
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from sglang_bridge.protocol import REPRODUCIBLE_VARIABLE
from specroll.console import note, silence_transformers, stage
from specroll.errors import ConfigError
from specroll.hub import local_folder
from specroll.rehearsal import installed, tiny_model, verdict
from specroll.rehearsal.process import CpuRunner
from specroll.rehearsal.shrink import Shrinker
from specroll.slime.conflicts import trains_adapters
from specroll.slime.launch.command import SlimeCommand
from specroll.slime.launch.config_files import write_config
from specroll.slime.launch.plan import Plan
from specroll.slime.launch.run import describe
from specroll.slime.settings import has_engines, trained_kind_in

_WEIGHTS = ("model", "model-fp8", "draft", "checkpoints", "pushes", "pulled", "snapshots")
_RESUME = "Resume: --num-rollout is 1 higher, and there is no --check-weight-update-equal."


def prepare(plan: Plan, folder: Path) -> Shrinker:
    """Shrinks a plan in place, and writes the tiny model and its draft into `folder`."""
    folder.mkdir(exist_ok=True)
    real = local_folder(plan.command.get("hf_checkpoint"), tiny_model.MODEL_FILES)
    shrinker = Shrinker(plan, folder)
    shrinker.shrink()
    silence_transformers()
    with stage("Building a tiny model"):
        tiny_model.write_model(real, shrinker.config, shrinker.model)
        if shrinker.quantised:
            tiny_model.write_quantised(shrinker.model, shrinker.quantised)
        if trained_kind_in(plan.command.namespace()) and not plan.new_draft:
            tiny_model.write_draft(plan.kind, shrinker.model, shrinker.draft, shrinker.draft_dtype)
        plan.write_engine_files()
    write_config(plan.command, folder)
    return shrinker


def _launch_twice(
    plan: Plan, runner: CpuRunner, shrinker: Shrinker, folder: Path
) -> list[verdict.Finding]:
    for name, launch in {"run": "The run", "resume": "The resumed run"}.items():
        (folder / f"{name}.command").write_text(f"{plan.command}\n", "utf-8", "surrogateescape")
        log = folder / f"{name}.log"
        with stage(f"Rehearsing {launch.lower()}"):
            status = runner.run(plan.command, log, shrinker.real_dtype)
        if status != 0:
            return [verdict.failure_of(launch, status, log)]
        plan.command.set("num_rollout", plan.settings.rehearsal.iterations + 1)
        # It compares with --hf-checkpoint, so no resumed run can pass it.
        plan.command.remove("check_weight_update_equal")
    return list(verdict.findings(plan, shrinker.runs, shrinker.checkpoints))


def _require_rehearsable(command: SlimeCommand) -> None:
    args = command.namespace()
    if not has_engines(args) or command.get("debug_rollout_only"):
        raise ConfigError("A rehearsal needs engines and a trainer. Remove slime's debug flags.")
    if command.get("train_backend") == "fsdp" or trains_adapters(args):
        raise ConfigError(
            "A rehearsal can only train a whole model with Megatron, and not with FSDP or LoRA. "
            "Use --dry-run to see what this run gets."
        )


def rehearse(plan: Plan, environment: Mapping[str, str]) -> bool:
    """Rehearses a plan's command, prints the verdict, and returns whether all went well."""
    started = time.monotonic()
    _require_rehearsable(plan.command)
    if plan.settings.engine.reproducible:  # a CPU engine refuses the flag that would say so
        environment = {**environment, REPRODUCIBLE_VARIABLE: "1"}
    runner = CpuRunner(plan.command, environment)
    versions = runner.versions("miles" if plan.is_miles else "slime")
    if obstacle := installed.obstacle(versions):
        raise ConfigError(obstacle)
    print("The real run:", *describe(plan), sep="\n  ", flush=True)
    if caveat := installed.caveat(versions):
        note(f"Warning: {caveat}")

    folder = Path(tempfile.mkdtemp(prefix="specroll-rehearsal-"))
    try:
        shrinker = prepare(plan, folder)
        if installed.UNPATCHED in str(versions["sglang"]):
            shrinker.suit_stock_sglang()
        print("The rehearsal changes:", *shrinker.changes.lines, _RESUME, sep="\n  ")
        print(f"Its commands, logs and metrics go to {folder}.", flush=True)
        findings = _launch_twice(plan, runner, shrinker, folder)
    finally:
        for weights in _WEIGHTS:
            shutil.rmtree(folder / weights, ignore_errors=True)
    findings += verdict.alarms(shrinker.runs)
    has_passed = all(finding.is_good for finding in findings)
    print("Verdict:", *findings, sep="\n  ")
    outcome = "passed" if has_passed else "FAILED"
    print(f"The rehearsal {outcome}, in {time.monotonic() - started:.0f} s.")
    return has_passed
