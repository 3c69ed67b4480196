"""Describes a library's object that is bound to a step, by the rules for the items of a map.

This module is imported only once a step holds such an object.
"""

import math
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from durable_core._history.digests.libraries import is_channel
from durable_core._history.digests.objects import ObjectRules
from durable_core._history.digests.walk import Walk
from durable_core._inspect.origin import is_users_own

_MAX_DEPTH = 40
_LARGE_SIZE = 200  # A value counts as 1, and so does each KiB of an array or a text.
_FIRST_ROWS = 8
_CELLS_PER_VALUE = 16  # An array of objects is slower to read than its bytes suggest.


class Reading(NamedTuple):
    """What came of reading an object."""

    text: str | None
    """The description, or None if the object's data cannot be read."""
    is_costly: bool
    """Whether reading the object again for each step would slow the steps down."""
    size: int = 0
    """Roughly how many values would take as long to read as the whole object."""
    is_partial: bool = False
    """Whether the text covers only the start of the object."""


class _TooLarge(BaseException):
    """Ends a brief reading. The rules would take an `Exception` for an unreadable object."""


class _MeasuringWalk(Walk):
    """A walk that adds up the size of what it reads, and if it `is_brief` stops at a limit."""

    def __init__(self, is_brief: bool) -> None:
        super().__init__(ObjectRules().describe)
        self._is_brief = is_brief
        self.size = 0

    def describe(self, value: Any, levels_left: int) -> str:
        self.size += 1
        cls: type = type(value)
        for name, shared in _globals_of_class(cls):
            if value is shared:
                return name
        if isinstance(value, str | bytes):
            self.size += len(value) // 1024
        elif hasattr(type(value), "nbytes"):
            self.size += int(value.nbytes) // 1024
        if self._is_brief and self.size > _LARGE_SIZE:
            raise _TooLarge
        return super().describe(value, levels_left)


@lru_cache(maxsize=1024)
def _globals_of_class(cls: type) -> list[tuple[str, object]]:
    """Return the instances that a library keeps as globals beside their class, with their names.

    Such an object, say a default codec, counts by its name. It holds the library's own state, such
    as a cache, which depends on all that the process has done and says nothing about one step.
    """
    module_name = str(cls.__module__)
    if module_name == "builtins" or is_users_own(module_name):
        return []
    variables = dict(getattr(sys.modules.get(module_name), "__dict__", {}))
    return [
        (f"{module_name}.{name}", value) for name, value in variables.items() if type(value) is cls
    ]


def read_object(value: Any, is_brief: bool) -> Reading:
    """Describe an object. If `is_brief`, a large one counts by its shape and its first rows."""
    if is_channel(type(value)):
        return Reading(None, is_costly=False)
    walk = _MeasuringWalk(is_brief)
    try:
        text, _ = walk.describe_item(value, _MAX_DEPTH)
    except _TooLarge:
        size = max(walk.size, _count_cells(value) // _CELLS_PER_VALUE)
        return Reading(_describe_start(value), is_costly=True, size=size, is_partial=True)
    except Exception:  # No object may keep its step from running.
        return Reading(None, is_costly=True)
    is_table = hasattr(type(value), "columns")
    return Reading(text, is_costly=is_table or walk.size > _LARGE_SIZE, size=walk.size)


def _count_cells(value: Any) -> int:
    if hasattr(type(value), "shape"):
        with suppress(Exception):  # Not every shape is made of numbers.
            return int(math.prod(value.shape))
    return 0


def _describe_start(value: Any) -> str:
    text = type(value).__name__
    if hasattr(type(value), "shape"):
        with suppress(Exception):  # Not all that has a shape can be sliced.
            text += str(value.shape)
            first_rows = getattr(value, "iloc", value)[:_FIRST_ROWS]
            text += _MeasuringWalk(is_brief=False).describe_item(first_rows, _MAX_DEPTH)[0]
    return text
