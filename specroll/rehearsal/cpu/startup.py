"""Sets up the patches of a rehearsal. Each of its processes calls `install` as it starts."""

import gc
import os
import runpy
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from specroll.rehearsal.cpu import engine, miles, network, trainer
from specroll.rehearsal.cpu.import_hooks import PatchingFinder

# Megatron and slime would use these wherever they are installed, as in slime's image.
_GPU_LIBRARIES = ("apex", "deep_ep", "deep_gemm", "flash_attn", "modelopt", "transformer_engine")


def _run_hidden_sitecustomize(ours: Path) -> None:
    others = [entry for entry in sys.path if Path(entry) != ours.parent]
    if (spec := PathFinder.find_spec(ours.stem, others)) and spec.origin:
        runpy.run_path(spec.origin, run_name=ours.stem)


def install(sitecustomize: str) -> None:
    """Keeps this process on loopback, and has each library patched when it is imported."""
    gc.set_threshold(200_000, 50, 100)  # imports are most of a rehearsal
    network.keep_to_loopback()
    # Here the driver starts Ray, so workers would inherit its wandb service, as no real one does.
    os.environ.pop("WANDB_SERVICE", None)
    sys.modules.update(dict.fromkeys(_GPU_LIBRARIES))  # type: ignore[arg-type]
    before = engine.BEFORE_IMPORT | trainer.BEFORE_IMPORT | miles.BEFORE_IMPORT
    after = engine.AFTER_IMPORT | trainer.AFTER_IMPORT | network.AFTER_IMPORT | miles.AFTER_IMPORT
    sys.meta_path.insert(0, PatchingFinder(before, after))
    _run_hidden_sitecustomize(Path(sitecustomize))
