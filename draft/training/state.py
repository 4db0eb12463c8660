"""What training needs to go on from a saved draft. It is in a subfolder, hidden from SGLang."""

from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from draft.errors import DraftError
from draft.weight_files import write_atomically

FORMAT = "1"
_FILE = Path("training", "state.safetensors")


def save(folder: Path, draft_version: int, state: dict[str, Tensor]) -> None:
    file = folder / _FILE
    file.parent.mkdir(exist_ok=True)
    write_atomically(file, state, {"specroll_format": FORMAT, "draft_version": str(draft_version)})


def load(folder: Path, draft_version: int, restore: Callable[[dict[str, Tensor]], None]) -> bool:
    """Returns False if there is none for this version of the draft."""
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
