"""Finds the slime or miles, Megatron and SGLang that a command would use, and checks them.

Run as a script by the command's own Python, this prints what it finds. It imports none of them.
"""

import json
import re
import sys
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

IMAGES = {
    "slime 0.3.1": {"Megatron-LM": "0.16", "sglang": "0.5.15", "numpy": "1"},
    "slime 0.4.0": {"Megatron-LM": "0.20", "sglang": "0.5.21", "numpy": "2.3"},
    "miles 0.1.0": {"Megatron-LM": "0.16", "sglang": "0.5.16"},
}
"""What the Docker image of each release has, with its patches."""
UNPATCHED = " without the image's patches"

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


def _framework(package: str) -> str | None:
    folder = _folder_of(package)
    if folder is None or (package == "slime" and not (folder / "utils" / "accelerator").is_dir()):
        return None
    version = _search(folder.parent / "setup.py", r'version="(.+?)"') or _installed(package)
    return version or "of an unknown version"


def _megatron() -> str | None:
    for entry in [*sys.path, str((_folder_of("megatron") or Path("-")).parent)]:
        if (folder := Path(entry, "megatron")).joinpath("training").is_dir():
            version = _search(folder / "core/package_info.py", r"MAJOR = (\d+)\s+MINOR = (\d+)")
            is_patched = _search(folder / "core/models/gpt/gpt_model.py", "(mtp_kwargs)")
            return version if is_patched else f"{version}{UNPATCHED}"
    return None


def _sglang() -> str | None:
    if (folder := _folder_of("sglang")) is None:
        return None
    is_patched = _search(folder / "srt/entrypoints/http_server.py", "(pull|post_process)_weights")
    return f"{_installed('sglang')}{'' if is_patched else UNPATCHED}"


def find_versions(package: str) -> Versions:
    """Returns the versions of `package`, which is slime or miles, and then of what it runs on."""
    others = {name: _installed(name) for name in ("sglang-router", "numpy", "specroll")}
    return {package: _framework(package), "Megatron-LM": _megatron(), "sglang": _sglang(), **others}


def _release(found: Versions) -> str:
    return "{} {}".format(*next(iter(found.items())))


def _contents(release: str) -> str:
    parts = ", ".join(f"{name} {version}" for name, version in IMAGES[release].items())
    return f"The image of {release} has {parts}."


def _differs(found: str | None, expected: str) -> bool:
    return not f"{found}.".startswith(f"{expected}.")


def obstacle(found: Versions) -> str | None:
    """Returns why a rehearsal cannot run with these versions, if it cannot."""
    missing = {
        "slime": "no slime with `slime.utils.accelerator`. Run it in a checkout, or set PYTHONPATH",
        "miles": "no miles. Run it in a checkout, or set PYTHONPATH",
        "Megatron-LM": "no `megatron.training`. Put a checkout of Megatron-LM on PYTHONPATH",
    }
    for name, version in found.items():
        if version is None:
            problem = missing.get(name, f"no {name}. Install it there")
            return f"The command's Python finds {problem}, or rehearse in your Docker image."
    if (release := _release(found)) == "slime 0.3.1":
        for name in ("sglang", "numpy"):
            version = str(found[name]).removesuffix(UNPATCHED)
            if _differs(version, IMAGES[release][name]):
                return f"{release} cannot run with {name} {version}. {_contents(release)}"
    return None


def caveat(found: Versions) -> str | None:
    """Returns a warning if these versions are not those of an image that the rehearsal knows."""
    doubt = "a failure may be the rehearsal's own."
    if (release := _release(found)) not in IMAGES:
        return f"With {release}, {doubt} It knows {', '.join(IMAGES)}."
    others = [
        f"{name} {found[name]}"
        for name, expected in IMAGES[release].items()
        if _differs(found[name], expected) or UNPATCHED in str(found[name])
    ]
    return f"With {' and '.join(others)}, {doubt} {_contents(release)}" if others else None


if __name__ == "__main__":
    sys.path[:1] = sys.argv[2:]
    print(json.dumps(find_versions(sys.argv[1])))
