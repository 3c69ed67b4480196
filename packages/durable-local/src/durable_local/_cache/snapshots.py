"""Copies each item as it is drawn, since an iterator may change an object that it has yielded.

Many items may share one large object, and a copy for each would fill the memory. So from its second
item on, they share one copy for as long as the original stays the same. The original is compared
for every item, since a change may be undone again before any later comparison.
"""

import pickle
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from io import BytesIO
from random import Random
from typing import Any

from durable_local._cache.copying import Copier, is_known_by_identity
from durable_local._cache.reports import SCALARS

_LARGE_BYTES = 2**17
_MAX_SHORT_TUPLE = 1000
_LEAST_TO_PRUNE = 4


@dataclass(eq=False)
class _LargeObject:
    original: Any
    copy: Any = None
    contents: list[bytearray] | None = None
    """Of the original, when `copy` was made."""


class Snapshots(Copier):
    """Copies the items of one iterator."""

    def __init__(self) -> None:
        super().__init__()
        self._large: dict[int, _LargeObject] = {}
        self._prune_at = _LEAST_TO_PRUNE

    def take(self, item: Any) -> Any:
        """Return an item as it is now."""
        cls = type(item)
        if cls in SCALARS:
            return item
        if cls is tuple and len(item) <= _MAX_SHORT_TUPLE and SCALARS.issuperset(map(type, item)):
            return item
        snapshot = self.copy(item)
        self._copies.clear()
        if len(self._large) >= self._prune_at:
            self._prune()
        return snapshot

    def _copy_new(self, value: Any) -> Any:
        if _is_random_generator(value):  # Copies would give every item the same draws.
            return value
        large = self._large.get(id(value))
        if large is not None and _is_unchanged(large):
            return large.copy

        bytes_before = self.copied_bytes
        copied = super()._copy_new(value)
        if self.copied_bytes - bytes_before > _LARGE_BYTES:
            self.copied_bytes = bytes_before  # What holds a large object is not large for that.
            if large is None:
                self._large[id(value)] = _LargeObject(value)
            else:
                large.copy = copied
                large.contents = _saved_contents(value)
        return copied

    def _prune(self) -> None:
        """Forget the objects that the program has dropped, so that a stream's memory is bounded."""
        # One reference is our own, and one is the argument.
        self._large = {
            key: large for key, large in self._large.items() if sys.getrefcount(large.original) > 2
        }
        self._prune_at = max(_LEAST_TO_PRUNE, 2 * len(self._large))


def draw_all(items: Iterable[Any]) -> list[Any]:
    """Return a list of the items, each as it was when it was drawn."""
    if type(items) in (list, tuple, range, set, frozenset, dict):  # No code runs between these.
        return list(items)
    return list(map(Snapshots().take, items))


def _is_random_generator(value: Any) -> bool:
    cls = type(value)
    return issubclass(cls, Random) or str(cls.__module__).startswith("numpy.random")


def _is_unchanged(large: _LargeObject) -> bool:
    if large.contents is None:
        return False
    present: object = _contents_of(large.original)
    # A bytearray on the left compares as fast as memory can be read, which a memoryview does not.
    return large.contents == present


def _saved_contents(value: Any) -> list[bytearray] | None:
    contents = _contents_of(value)
    return None if contents is None else list(map(bytearray, contents))


def _contents_of(value: Any) -> list[memoryview] | None:
    """Return a pickle and its buffers, which are not copied, or None if the value has none."""
    file = BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    try:
        _ComparingPickler(file, protocol=5, buffer_callback=buffers.append).dump(value)
        return [file.getbuffer(), *(buffer.raw() for buffer in buffers)]
    except Exception:
        return None


class _ComparingPickler(pickle.Pickler):
    """Writes a pickle in which all that a copy would share stands as its address."""

    def reducer_override(self, obj: Any) -> Any:
        if obj is not id and is_known_by_identity(obj):
            return id, (id(obj),)
        return NotImplemented
