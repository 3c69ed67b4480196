"""The public names, their parameters and the command line's flags, as plain data.

To record a release: uv run tests/support/surface.py > tests/saved/surface-N.json
"""

import dataclasses
import enum
import importlib
import inspect
import json
import re

from durable_local._cli import main

MODULES = [
    *("durable_aws", "durable_core", "durable_local", "durable_parallel", "durable_runtime"),
    *(f"durable_core.{name}" for name in ("limits", "otel", "replay_safe", "service")),
]
# Only the SDK makes these, so their constructors take its own insides.
HANDED_OUT = {"Callback", "Compensation", "Context", "Node", "NodeContext", "OpenCallback", "Run"}


def surface():
    """For each dotted name: its parameters, its value, its base classes, or just that it exists."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        constants = [name for name in vars(module) if name.isupper()]
        for name in getattr(module, "__all__", constants):
            found |= _describe(f"{module.__name__}.{name}", getattr(module, name))
    for name, command in main.commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        found[f"durable {name}"] = {
            "parameters": [["", "POSITIONAL_ONLY", None if a.required else "?"] for a in arguments]
        }
        for option in set(command.params) - set(arguments):
            default = option.default if isinstance(option.default, str | int | float) else None
            for flag in option.opts:
                found[f"durable {name} {flag}"] = {"value": repr((option.is_flag, default or None))}
    return found


def _describe(name, thing):
    if isinstance(thing, type):
        return _describe_class(name, thing)
    if inspect.isfunction(thing) or inspect.ismethod(thing):
        return {name: {"parameters": _parameters(thing)}}
    return {name: {"value": repr(thing)} if isinstance(thing, int | enum.Enum) else {}}


def _describe_class(name, cls):
    ours = [each for each in cls.__mro__ if each.__module__.startswith("durable_")]
    bases = [each.__name__ for each in cls.__mro__[1:] if not each.__name__.startswith("_")]
    found = {name: {"bases": bases}}
    has_constructor = any("__init__" in vars(each) for each in ours)
    if has_constructor and cls.__name__ not in HANDED_OUT and not hasattr(cls, "_member_map_"):
        found[name]["parameters"] = _parameters(cls.__init__)
    fields = (
        [each.name for each in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    found |= {f"{name}.{field}": {} for field in [*fields, *getattr(cls, "__optional_keys__", ())]}
    for member in {key for each in ours for key in vars(each) if key[0] != "_"} - set(fields):
        found |= _describe(f"{name}.{member}", getattr(cls, member))
    return found


def _parameters(fn):
    def default(parameter):
        if parameter.default is parameter.empty:
            return None
        return re.sub(r"\(.*| at 0x.*", "", repr(parameter.default)) or "()"

    parameters = inspect.signature(fn).parameters.values()
    return [[each.name, each.kind.name, default(each)] for each in parameters]


if __name__ == "__main__":
    lines = (f"{json.dumps(key)}: {json.dumps(each)}" for key, each in sorted(surface().items()))
    print("{\n" + ",\n".join(lines) + "\n}")
