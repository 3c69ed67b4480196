"""The paths by which people know operations, such as `count[17]/parse`."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from durable_core._history.names import typed_name
from durable_core.service import Operation

_NUMBERED = re.compile(r"(\D+)(\d+(?:-\d+)?)")

_index_prefixes: set[str] = set()


class Label(NamedTuple):
    """How an operation is shown to people. The service stores none of this."""

    path: str
    name: str | None
    digests: str | None = None
    """Of a batch's items. The local runner gives them back in the record."""


def show_as_index(*prefixes: str) -> None:
    """Have a name that is one of `prefixes` and a number, or a range, appear in paths as `[7]`."""
    _index_prefixes.update(prefixes)


def label_from_names(operation: Operation, history: Mapping[str, Operation]) -> Label:
    """The nearest thing to its label that the service's records alone can give."""
    name = typed_name(operation.get("Name"))
    path = name or operation["Type"].lower()
    if parent := history.get(operation.get("ParentId") or ""):
        numbered = _NUMBERED.fullmatch(path)
        if numbered and numbered[1] in _index_prefixes:
            segment = f"[{numbered[2]}]"
        else:
            segment = f"/{path}"
        path = label_from_names(parent, history).path + segment
    return Label(path, name)
