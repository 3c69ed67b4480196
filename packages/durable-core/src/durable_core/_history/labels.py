"""The paths by which people know operations, such as `count[17]/parse`."""

from collections.abc import Mapping
from typing import NamedTuple

from durable_core._history.names import typed_name
from durable_core.service import Operation

_index_prefixes: set[str] = set()


class Label(NamedTuple):
    """How an operation is shown to people. The service stores none of this."""

    path: str
    name: str | None
    digests: str | None = None
    """Of a batch's items. The local runner gives them back in the record."""


def show_as_index(*prefixes: str) -> None:
    """Have a name that is one of `prefixes` and a number appear in paths as `[number]`."""
    _index_prefixes.update(prefixes)


def label_from_names(operation: Operation, history: Mapping[str, Operation]) -> Label:
    """The nearest thing to its label that the service's records alone can give."""
    name = typed_name(operation.get("Name"))
    path = name or operation["Type"].lower()
    if parent := history.get(operation.get("ParentId") or ""):
        prefix = path.rstrip("0123456789")
        is_index = prefix != path and prefix in _index_prefixes
        segment = f"[{path.removeprefix(prefix)}]" if is_index else f"/{path}"
        path = label_from_names(parent, history).path + segment
    return Label(path, name)
