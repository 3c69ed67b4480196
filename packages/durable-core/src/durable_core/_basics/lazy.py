"""A package's names, each imported at its first use. Every cold start and worker pays for less."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from durable_core._basics.collector import collection_paused


def lazily(members: dict[str, Any], names_by_module: Mapping[str, str]) -> Callable[[str], Any]:
    """A `__getattr__` for the package whose globals are `members`."""
    package = members["__name__"]
    homes = {name: module for module, names in names_by_module.items() for name in names.split()}
    members["__dir__"] = lambda: sorted({*members, *homes})

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with collection_paused():
            module = import_module(f"{package}.{homes[name]}")
        members[name] = getattr(module, name)
        return members[name]

    return find
