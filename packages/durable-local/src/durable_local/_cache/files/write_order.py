"""Finds the items whose writes an earlier item has undone, since their results were reused.

Say that A, B and C each overwrite one file, and only B is computed. A plain loop leaves what C
wrote, but this call has left what B wrote. So C is *overtaken*, and must run after all. That shows
only once B has run, because B may never have written the file before.

Only the last item that overwrites a path matters, and those that append to it afterwards. Items are
known by their indexes in the call.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from durable_local._cache.files import keys

KINDS = (keys.OUTPUT, keys.LOG, keys.LINK)


class Write(NamedTuple):
    """How an item, or the items of a batch, have left a path."""

    kind: str
    path: str
    state: str
    indexes: Sequence[int]
    is_reused: bool
    is_covered: bool = False
    """Whether the path holds what a later item wrote in the call that computed this one."""

    @property
    def last_index(self) -> int:
        return max(self.indexes)


@dataclass(slots=True)
class _Writers:
    """The writes of one path."""

    last_overwrite: Write | None = None
    others: dict[int, Write] = field(default_factory=dict)
    """The appends and the uses of a link, by their last index."""
    has_reused: bool = False
    first_computed: float = math.inf
    """The least index of a computed writer."""
    first_replacing: float = math.inf
    """The least index of a computed writer that did more than append."""
    first_repeated: float = math.inf
    """The least index of a writer that ran because it had been overtaken."""

    def suspects(self) -> Iterator[Write]:
        """Yield the writes that matter, and that may have been undone."""
        overwrite = self.last_overwrite
        overwritten_at = -1
        if overwrite is not None:
            overwritten_at = overwrite.last_index
            earliest = self.first_computed if overwrite.is_reused else self.first_repeated
            if overwrite.is_covered or earliest < overwritten_at:
                yield overwrite
        if self.first_replacing == math.inf:
            return
        for index, write in self.others.items():
            earliest = self.first_replacing if write.is_reused else self.first_repeated
            if index > overwritten_at and index > earliest:
                yield write


class WriteOrder:
    """The writes of one call's items, whether those were computed or reused."""

    def __init__(self, is_in_place: Callable[[Write], bool]) -> None:
        self.is_repeating = False
        """Whether the items that are computed now are overtaken ones."""
        self._is_in_place = is_in_place
        self._writers: defaultdict[str, _Writers] = defaultdict(_Writers)
        self._contested: set[str] = set()
        """The paths that may have suspects."""

    def add(self, write: Write) -> None:
        writers = self._writers[write.path]
        if write.kind != keys.OUTPUT:
            writers.others[write.last_index] = write
        elif write.last_index >= self.last_overwriter(write.path):
            writers.last_overwrite = write

        if write.is_reused:
            writers.has_reused = True
        else:
            first = min(write.indexes)
            writers.first_computed = min(writers.first_computed, first)
            if write.kind != keys.LOG:
                writers.first_replacing = min(writers.first_replacing, first)
            if self.is_repeating:
                writers.first_repeated = min(writers.first_repeated, first)
        is_mixed = writers.has_reused and writers.first_computed < math.inf
        if write.is_covered or is_mixed:
            self._contested.add(write.path)

    def last_overwriter(self, path: str) -> int:
        """Return the index of the last item that has overwritten a path, or else -1."""
        overwrite = self._writers[path].last_overwrite
        return -1 if overwrite is None else overwrite.last_index

    def suspects(self) -> list[Write]:
        """Return the writes that may have been undone, without looking at the disk."""
        return [write for path in self._contested for write in self._writers[path].suspects()]

    def overtaken(self) -> list[Write]:
        """Return the writes that a plain loop would have left, and that are not there."""
        return [write for write in self.suspects() if not self._is_in_place(write)]
