"""Finds the slime, Megatron and SGLang that a command would use, and checks their versions.

Run as a script by the command's own Python, this prints what it finds. It imports none of them.
"""

import json
import re
import sys
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

KNOWN = {"slime": "0.3.1", "Megatron-LM": "0.16", "sglang": "0.5.15", "numpy": "1"}
_KNOWN_IN_WORDS = (
    "A rehearsal is tested with the contents of slime's image: slime 0.3.1 (624b824a), Megatron-LM "
    "1dcf0daf with slime's patches, SGLang 0.5.15.post1, sglang-router and numpy 1.26."
)

UNPATCHED = " without slime's patches"

Versions = dict[str, str | None]


def _folder_of(package: str) -> Path | None:
    spec = find_spec(package)
    return next(map(Path, (spec and spec.submodule_search_locations) or ()), None)


def _installed(distribution: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(distribution)
    return None


def _search(file: Path, pattern: str) -> str | None:
    found = re.search(pattern, file.read_text("utf-8")) if file.is_file() else None
    return ".".join(found.groups()) if found else None


def _slime() -> str | None:
    if (folder := _folder_of("slime")) is None:
        return None
    version = _search(folder.parent / "setup.py", r'version="(.+?)"') or _installed("slime")
    has_hook = (folder / "utils" / "accelerator").is_dir()
    return (version or "of an unknown version") if has_hook else None


def _megatron() -> str | None:
    for entry in [*sys.path, str((_folder_of("megatron") or Path("-")).parent)]:
        if (folder := Path(entry, "megatron")).joinpath("training").is_dir():
            version = _search(folder / "core/package_info.py", r"MAJOR = (\d+)\s+MINOR = (\d+)")
            is_patched = _search(folder / "core/transformer/moe/router.py", "(slime)")
            return version if is_patched else f"{version}{UNPATCHED}"
    return None


def _sglang() -> str | None:
    if (folder := _folder_of("sglang")) is None:
        return None
    is_patched = _search(folder / "srt/entrypoints/http_server.py", "(pull_weights)")
    return f"{_installed('sglang')}{'' if is_patched else UNPATCHED}"


def find_versions() -> Versions:
    others = {name: _installed(name) for name in ("sglang-router", "numpy", "specroll")}
    return {"slime": _slime(), "Megatron-LM": _megatron(), "sglang": _sglang(), **others}


def _is_known(name: str, version: str) -> bool:
    return name not in KNOWN or f"{version}.".startswith(f"{KNOWN[name]}.")


def obstacle(found: Versions) -> str | None:
    """Returns why a rehearsal cannot run with these versions, if it cannot."""
    missing = {
        "slime": "no slime with `slime.utils.accelerator`. Run it in a checkout, or set PYTHONPATH",
        "Megatron-LM": "no `megatron.training`. Put a checkout of Megatron-LM on PYTHONPATH",
    }
    for name, version in found.items():
        if version is None:
            problem = missing.get(name, f"no {name}. Install it there")
            return f"The command's Python finds {problem}. {_KNOWN_IN_WORDS}"
    for name in ("sglang", "numpy"):
        if _is_known("slime", str(found["slime"])) and not _is_known(name, str(found[name])):
            return f"slime {found['slime']} cannot run with {name} {found[name]}. {_KNOWN_IN_WORDS}"
    return None


def caveat(found: Versions) -> str | None:
    """Returns a warning if some of these versions have never been rehearsed."""
    unknown = [f"{name} {v}" for name, v in found.items() if not _is_known(name, str(v))]
    if not unknown:
        return None
    return f"With {' and '.join(unknown)}, a failure may be the rehearsal's own. {_KNOWN_IN_WORDS}"


if __name__ == "__main__":
    sys.path[:1] = sys.argv[1:]
    print(json.dumps(find_versions()))
