"""The items of a call that must run: their order, and the numbers that the runner knows them by."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from durable_core.extend.operations import collection_paused
from durable_local._cache.tasks import Tasks

_MIN_SECONDS_TO_REORDER = 0.02
"""Quicker items run in groups, whose order hardly matters."""


@dataclass(eq=False, slots=True)
class Misses:
    """Some misses, in columns."""

    indexes: list[int]
    """Their places among all the items of the call."""
    items: list[Any]
    tasks: Tasks
    encoded_items: list[bytes] | None
    """What the items held when they were looked up, if they may have changed since."""

    def part(self, positions: range) -> "Misses":
        cut = slice(positions.start, positions.stop)
        encoded = None if self.encoded_items is None else self.encoded_items[cut]
        return Misses(self.indexes[cut], self.items[cut], self.tasks.part(positions), encoded)

    def pick(self, positions: Sequence[int]) -> "Misses":
        encoded = None
        if self.encoded_items is not None:
            encoded = [self.encoded_items[position] for position in positions]
        return Misses(
            [self.indexes[position] for position in positions],
            [self.items[position] for position in positions],
            self.tasks.pick(positions),
            encoded,
        )

    @classmethod
    def join(cls, parts: list["Misses"]) -> "Misses":
        """An item that cannot have changed is encoded as no bytes, beside those that can."""
        if len(parts) == 1:
            return parts[0]
        joined = cls([], [], Tasks.join(part.tasks for part in parts), None)
        encoded: list[bytes] = []
        for part in parts:
            joined.indexes += part.indexes
            joined.items += part.items
            encoded += part.encoded_items or [b""] * len(part.items)
        if any(encoded):
            joined.encoded_items = encoded
        return joined


class NumberedMisses:
    """The misses that the runner has. They are numbered in the order in which it got them.

    Only consecutive numbers can share a group, and so scattered misses can too.
    """

    def __init__(self) -> None:
        self._next_number = 0
        self._first_numbers: list[int] = []
        self._runs: dict[int, Misses] = {}
        self._unended: dict[int, int] = {}
        """How many misses of each run have not ended. Runs are known by their first number."""

    def add(self, misses: Misses) -> tuple[int, list[Any]]:
        """Return the first number of some misses, and each as the runner must be given it."""
        first = self._next_number
        self._next_number += len(misses.items)
        self._first_numbers.append(first)
        self._runs[first] = misses
        self._unended[first] = len(misses.items)
        with collection_paused():
            works = list(zip(misses.items, misses.tasks.slots, strict=True))
        return first, works

    def index_of(self, number: int) -> int:
        first = self._first_number_of(number)
        return self._runs[first].indexes[number - first]

    def least_indexes(self) -> list[int]:
        """Return the least index in each run of misses that has not ended."""
        return [min(run.indexes) for run in self._runs.values()]

    def pop(self, numbers: range) -> Misses:
        """Return the misses of a group that has ended, and forget them."""
        parts = []
        while numbers:
            first = self._first_number_of(numbers.start)
            run = self._runs[first]
            positions = range(numbers.start - first, min(numbers.stop - first, len(run.items)))
            parts.append(run.part(positions))
            numbers = numbers[len(positions) :]
            run.items[positions.start : positions.stop] = [None] * len(positions)
            self._unended[first] -= len(positions)
            if self._unended[first] == 0:
                del self._runs[first]
                del self._unended[first]
                self._first_numbers.remove(first)
        return Misses.join(parts)

    def _first_number_of(self, number: int) -> int:
        return self._first_numbers[bisect_right(self._first_numbers, number) - 1]


def longest_first(positions: list[int], earlier_seconds: dict[int, float]) -> list[int]:
    """Order misses so that no long one is left to run alone at the end.

    An item that has never run is taken for an average one. Quick items keep their order.
    """
    known = earlier_seconds.values()
    if max(known, default=0) < _MIN_SECONDS_TO_REORDER:
        return positions
    average = sum(known) / len(known)

    def expected_seconds(position: int) -> float:
        return max(earlier_seconds.get(position, average), _MIN_SECONDS_TO_REORDER)

    return sorted(positions, key=expected_seconds, reverse=True)
