"""Checks, with no engine, that each hook's target exists in an SGLang and takes the hook's calls.

`python -m tests.support.hook_check` checks the SGLang that it would import. With versions, wheels
or unpacked folders as arguments, it checks each of those, on the installed dependencies.
"""

import ast
import inspect
import os
import pkgutil
import subprocess
import sys
import tempfile
import zipfile
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from packaging.version import Version

from sglang_bridge import versions


def _takes(function, positional, keywords):
    try:
        inspect.signature(function).bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _declared_call(original, hook):
    """The call that gives every parameter, as a count of positions and a set of keywords."""
    every = inspect.signature(original).parameters.values()
    positional = sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in every)
    if any(p.kind is p.VAR_POSITIONAL for p in every):  # it passes on whatever the hook needs
        own = inspect.signature(hook).parameters.values()
        needed = sum(p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in own)
        positional = max(positional, needed - 1)
    return positional, frozenset(p.name for p in every if p.kind is p.KEYWORD_ONLY)


def _written_calls(name, sources, is_method):
    """A hook that renames a parameter breaks only the callers that pass it by keyword."""
    for source in (source for source in sources if name and f"{name}(" in source):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == name:
                keywords = frozenset(keyword.arg for keyword in node.keywords)
                if None not in keywords and not any(isinstance(a, ast.Starred) for a in node.args):
                    yield len(node.args) + is_method, keywords


def misfit(target, hook, sources=()):
    """Returns why `hook` cannot wrap the function at the dotted path `target`, if it cannot."""
    path, name = target.rsplit(".", 1)
    try:
        owner = pkgutil.resolve_name(path)
        original = inspect.getattr_static(owner, name)
    except (ImportError, AttributeError) as error:
        return f"{target} does not exist: {error!r}"
    is_method = inspect.isclass(owner) and not isinstance(original, staticmethod)
    original = getattr(original, "__func__", original)
    # Modules are called by another name than `forward`, and request handlers through a table.
    called_as = {"__init__": owner.__name__, "forward": None}.get(name, name)
    written = {c for c in _written_calls(called_as, sources, is_method) if _takes(original, *c)}
    for positional, keywords in written or [_declared_call(original, hook)]:
        if not _takes(hook, 1 + positional, keywords):
            return (
                f"{target}{inspect.signature(original)} is called with {positional} arguments and "
                f"the keywords {sorted(keywords)}, which its hook does not take"
            )
    return None


def _misdated_traits(package):
    release = Version(version("sglang"))
    found = versions.traits_where(lambda mark: mark.is_in(package))
    due = versions.traits_where(lambda mark: mark.is_due(release))
    return [
        f"{name} is {value} by its mark, and not by its version"
        for name, value in sorted(set(found) - set(due))
    ]


def check_installed():
    os.environ |= {"SGLANG_USE_CPU_ENGINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    import_module("sglang_bridge.cpu.kernels").install()
    import_module("sglang_bridge.cpu.backend").register()
    import_module("sglang_bridge.plugin").register()
    registered = import_module("sglang_bridge.hooks").HookRegistry._hooks
    package = versions.installed_package()
    sources = [file.read_text() for file in (package / "srt").rglob("*.py")]
    found = [misfit(path, hook, sources) for path in registered for _, hook, _ in registered[path]]
    faults = [*filter(None, found), *_misdated_traits(package)]
    print(
        f"SGLang {version('sglang')}: {len(found)} hooks, {len(faults)} faults", *faults, sep="\n  "
    )
    return bool(faults)


def _unpacked(given, scratch):
    if Path(given).is_dir():
        return given
    if not Path(given).is_file():
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", scratch]
        pip = [sys._base_executable, "-m", "pip"]  # uv's environments have none
        subprocess.run([*pip, *download, f"sglang=={given}"], check=True)
        (given,) = Path(scratch).glob("*.whl")
    with zipfile.ZipFile(given) as wheel:
        wheel.extractall(scratch)
    return scratch


def check(given):
    with tempfile.TemporaryDirectory() as scratch:
        path = os.pathsep.join([_unpacked(given, scratch), *sys.path[:1]])
        command = [sys.executable, "-W", "ignore", "-m", __spec__.name]
        return subprocess.run(command, env=os.environ | {"PYTHONPATH": path}).returncode


if __name__ == "__main__":
    sys.exit(max(map(check, sys.argv[1:])) if sys.argv[1:] else check_installed())
