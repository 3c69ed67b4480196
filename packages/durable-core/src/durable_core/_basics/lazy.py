"""Imports a package's names at their first use, so that cold starts and workers load less."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from durable_core._basics.collector import collection_paused


def lazily(members: dict[str, Any], names_by_module: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a `__getattr__` for the package whose globals are `members`.

    `names_by_module` maps each submodule to the names that it defines, separated by spaces.
    """
    package = members["__name__"]
    module_by_name = {}
    for module_name, names in names_by_module.items():
        for name in names.split():
            module_by_name[name] = module_name
    members["__dir__"] = lambda: sorted({*members, *module_by_name})

    def find(name: str) -> Any:
        if name not in module_by_name:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with collection_paused():
            module = import_module(f"{package}.{module_by_name[name]}")
        members[name] = getattr(module, name)
        return members[name]

    return find
