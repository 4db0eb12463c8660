"""Saves and loads the state that training needs to resume from a saved draft.

It is kept in a subfolder, so that SGLang does not load it as weights.
"""

from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from specroll_core.errors import DraftError
from specroll_core.weight_files import write_atomically

FORMAT = "1"
_FILE = Path("training", "state.safetensors")


def save(folder: Path, draft_version: int, state: dict[str, Tensor]) -> None:
    """Writes `state` atomically into a draft's folder, marked with the draft's version."""
    file = folder / _FILE
    file.parent.mkdir(exist_ok=True)
    write_atomically(file, state, {"specroll_format": FORMAT, "draft_version": str(draft_version)})


def load(folder: Path, draft_version: int, restore: Callable[[dict[str, Tensor]], None]) -> bool:
    """Passes the saved state to `restore`. Returns False if there is none for `draft_version`.

    Raises `DraftError` if the file is unreadable, has another format or does not fit the draft.
    """
    if not (file := folder / _FILE).exists():
        return False
    try:
        with safe_open(file, "pt") as opened:
            metadata = opened.metadata() or {}
            if metadata.get("specroll_format") != FORMAT:
                raise ValueError(f"its format is {metadata.get('specroll_format')}, not {FORMAT}")
            if metadata["draft_version"] != str(draft_version):
                return False
            restore({name: opened.get_tensor(name) for name in opened.keys()})  # noqa: SIM118
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        raise DraftError(
            f"Cannot resume from {file}: {error}. Upgrade specroll if a newer one wrote it, or "
            "move it away to train with a new optimizer."
        ) from None
    return True
