"""Describes all that a program can rely on in the installed specroll, as plain data.

At a release, `python tests/released/surface.py > tests/released/api-VERSION.json` records it.
"""

import dataclasses
import enum
import inspect
import json
from importlib import import_module
from importlib.metadata import distribution

import typer
from pydantic import BaseModel

PACKAGES = ("specroll", "specroll.slime", "rollout", "weight_sync", "draft")
# Outside the packages' `__all__`, but imported by a released example or named in a config.
IMPORTED_BY_EXAMPLES = {
    "specroll.cli": ("QUICKSTART", "main"),
    "specroll.hub": ("load_model", "local_folder"),
    "specroll.task": ("Task",),
    "specroll.quickstart.task": ("calculator", "reward"),
    "sglang_bridge.versions": ("installed",),
    "sglang_bridge.client": ("EngineClient",),
    "sglang_bridge.probe": ("Probe", "reading"),
}
_PACKAGE_ROOTS = ("specroll", "rollout", "weight_sync", "draft", "sglang_bridge")


def public_names():
    return {name: import_module(name).__all__ for name in PACKAGES} | IMPORTED_BY_EXAMPLES


def _default(parameter):
    if parameter.default is parameter.empty:
        return "required"
    is_plain = isinstance(parameter.default, int | float | str | tuple | None)
    return repr(parameter.default) if is_plain else "optional"


def _parameters(name, function):
    """Each parameter's default, and its position unless it is keyword-only."""
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name}({parameter.kind.description})", "optional"
            continue
        yield f"{name}({parameter.name})", _default(parameter)
        if parameter.kind != parameter.KEYWORD_ONLY:
            yield f"{name}({position})", parameter.name


def _members(name, kind):
    for base in kind.__mro__[1:-1]:
        if issubclass(base, BaseException):
            yield f"{name} < {base.__name__}", "base"
    if issubclass(kind, enum.Enum):
        yield from ((f"{name}.{member.name}", member.value) for member in kind)
        return
    if issubclass(kind, BaseModel):
        yield from _settings(name, kind)
    if dataclasses.is_dataclass(kind):
        yield from ((f"{name}.{field.name}", "attribute") for field in dataclasses.fields(kind))
    for base in (base for base in kind.__mro__ if base.__module__.startswith(_PACKAGE_ROOTS)):
        for member in vars(base):
            value = getattr(kind, member, None)
            if member == "__init__" and inspect.isfunction(value):
                yield from _parameters(name, kind)
            elif not member.startswith(("_", "model_")):
                yield f"{name}.{member}", "attribute"
                if inspect.isroutine(value) and callable(value):  # unlike a cached property
                    yield from _parameters(f"{name}.{member}", value)


def _settings(name, kind):
    for key, field in kind.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from _settings(f"{name}.{key}", type(field.default))
        else:
            yield f"{name}.{key}", "required" if field.is_required() else repr(field.default)


def _python_api():
    for module, names in public_names().items():
        for short in names:
            name, value = f"{module}.{short}", getattr(import_module(module), short)
            yield name, "name"
            if inspect.isclass(value):
                yield from _members(name, value)
            elif callable(value):
                yield from _parameters(name, value)


def _flags(name, command):
    yield name, "command"
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    for parameter in command.params:
        is_argument = parameter in arguments
        for flag in [f"argument {arguments.index(parameter)}"] if is_argument else parameter.opts:
            yield f"{name} {flag}", "required" if parameter.required else repr(parameter.default)
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _flags(f"{name} {word}", subcommand)


def surface():
    from specroll.cli import app
    from specroll.monitor.alarms import FIXES
    from specroll.slime.settings import SlimeSettings

    return {
        **dict(_python_api()),
        **dict(_flags("$ specroll", typer.main.get_command(app))),
        **dict(_settings("slime config specroll", SlimeSettings)),
        **{f"alarm {name}": "alarm" for name in FIXES},
        **{
            f"entry point {e.group} {e.name}": e.value
            for e in distribution("specroll").entry_points
        },
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=0, sort_keys=True))
