"""Reads from SGLang's source what it can do with a model class, since importing it takes long."""

import ast
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_FALLBACK = "TransformersForCausalLM"


@cache
def _package() -> Path | None:
    spec = find_spec("sglang")
    return Path(spec.origin).parent if spec and spec.origin else None


@cache
def _file_of(architecture: str) -> Path | None:
    """Returns the file that registers a model class with SGLang."""
    entry = re.compile(rf"^EntryClass\b[^=]*=[\s\S]*\b{re.escape(architecture)}\b", re.MULTILINE)
    files = sorted((_package() or Path()).glob("srt/models/*.py"))
    texts = ((file, file.read_text(encoding="utf-8")) for file in files)
    return next((f for f, text in texts if architecture in text and entry.search(text)), None)


def _source_of(name: str, file: Path) -> str:
    """Returns the source of a class and of its bases in SGLang, as `file` names it."""
    module, package = ast.parse(file.read_bytes()), _package()
    assert package
    for node in module.body:
        if isinstance(node, ast.ClassDef) and node.name == name:
            bases = (base.id for base in node.bases if isinstance(base, ast.Name))
            return ast.unparse(node) + "".join(_source_of(b, file) for b in bases if b != name)
    for node in module.body:
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("sglang."):
            origin = package.parent.joinpath(*str(node.module).split(".")).with_suffix(".py")
            for alias in node.names:
                if (alias.asname or alias.name) == name and origin.exists():
                    return _source_of(alias.name, origin)
    return ""


def is_native(architecture: str) -> bool:
    """Returns whether SGLang has its own code for a class. If not, it tries transformers'."""
    return _file_of(architecture) is not None


@cache
def lacks_methods(architecture: str, *methods: str) -> bool:
    """Returns whether the class that the installed SGLang would serve lacks one of `methods`."""
    name = architecture if is_native(architecture) else _FALLBACK
    file = _file_of(name)
    if file is None:
        return False
    source = _source_of(name, file)
    return "__getattr__" not in source and not all(method in source for method in methods)
