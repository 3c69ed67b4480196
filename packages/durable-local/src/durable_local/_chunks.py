"""The items inside a chunk of `map_steps`, or inside a part on `Lambdas`. They share one record."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

_RANGE = re.compile(r"(.*)\[(\d+)-(\d+)\]", re.S)


def is_chunk(path: str, kind: str) -> bool:
    return kind == "STEP" and _RANGE.fullmatch(path) is not None


def indexes_in(path: str) -> range:
    """Those of the items that the path of a chunk or a part names."""
    found = _RANGE.fullmatch(path)
    return range(int(found[2]), int(found[3]) + 1) if found else range(0)


def items_in(path: str, text: str) -> list[tuple[str, Any]]:
    """The path and the outcome of each that has ended, if durable-parallel is installed."""
    found, read = _RANGE.fullmatch(path), _reader("chunk")
    if not (found and read and text.startswith(('{"items":', "zlib:"))):
        return []
    numbered = enumerate(read(text), int(found[2]))
    return [(f"{found[1]}[{index}]", outcome) for index, outcome in numbered if outcome]


def read_part(result: str) -> tuple[int, str]:
    """How many of a part's items failed, and the stored text of their outcomes."""
    read = _reader("part")
    return (read and read(result)) or (0, "")


def count_in_batch(result: str) -> list[int] | None:
    """How many items a finished batch has, how many succeeded, and how many failed."""
    read = _reader("batch")
    if not (stored := read and read(result)):
        return None
    statuses = stored.statuses
    return [len(statuses), statuses.count("SUCCEEDED"), statuses.count("FAILED")]


@cache
def _reader(name: str) -> Callable[[str], Any] | None:
    from importlib.metadata import entry_points  # slow to import

    return next((each.load() for each in entry_points(group="durable.formats", name=name)), None)
