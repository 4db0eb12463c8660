"""Tells from a draft's folder which of SGLang's algorithms it is made for."""

import json
from pathlib import Path


def algorithm_for(draft: str) -> str | None:
    """Returns the one algorithm under which the draft at this path works, if that is known.

    It goes by the draft's config if this host can read it, and otherwise by its name.
    """
    try:
        name = str(json.loads(Path(draft, "config.json").read_bytes())["architectures"])
    except (OSError, ValueError, LookupError, TypeError):
        name = Path(draft).name
    return "EAGLE3" if "eagle3" in name.lower() else None
