"""Lets slime's unmodified scripts run on a CPU. Every process of a rehearsal calls `install`."""

import gc
import sys

from specroll.rehearsal.cpu import engine, network, trainer
from specroll.rehearsal.cpu.import_hooks import PatchingFinder


def install() -> None:
    """Keeps this process on loopback, and has each library patched when it is imported."""
    gc.set_threshold(200_000, 50, 100)  # imports are most of a rehearsal
    network.keep_to_loopback()
    before = engine.BEFORE_IMPORT | trainer.BEFORE_IMPORT
    after = engine.AFTER_IMPORT | trainer.AFTER_IMPORT | network.AFTER_IMPORT
    sys.meta_path.insert(0, PatchingFinder(before, after))
