"""Runs unrecorded items in batches, each of which is one item to the scheduler and the workers."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from durable_parallel._batch.unrecorded import End, Unrecorded

Runs = Iterable[tuple[int, list[Any]]]


class BatchRunner(Unrecorded):
    """A runner that sends items to workers in batches. Its caller still deals in single items."""

    batch_size = 1
    join: Callable[[list[Any]], Any]
    """Makes the one item that the function is given for a batch."""

    def warm_up(self, item_count: int) -> None:
        super().warm_up(math.ceil(item_count / self.batch_size))

    def run(self, pull: Callable[[], Runs], take: Callable[[list[End]], None]) -> None:
        self._members: dict[int, range] = {}
        """The numbers of the items in each batch that has not ended, by the batch's number."""
        self._batch_count = 0

        def pull_batches() -> Runs:
            return [self._batches_of(first, items) for first, items in pull()]

        def with_item_indexes(end: End) -> End:
            ranges = [self._members.pop(number) for number in end.indexes]
            return end._replace(indexes=range(ranges[0].start, ranges[-1].stop))

        super().run(pull_batches, lambda ends: take([with_item_indexes(end) for end in ends]))

    def put_first(self, start: int, items: list[Any]) -> None:
        super().put_first(*self._batches_of(start, items))

    def _batches_of(self, first: int, items: list[Any]) -> tuple[int, list[Any]]:
        """Cut consecutive items into batches. Return the first batch's number, and the batches."""
        first_batch = self._batch_count
        numbers = range(first, first + len(items))
        batches: list[Any] = []
        for start in range(0, len(items), self.batch_size):
            cut = slice(start, start + self.batch_size)
            self._members[first_batch + len(batches)] = numbers[cut]
            batches.append(self.join(items[cut]))
        self._batch_count += len(batches)
        return first_batch, batches

    def _index_to_show(self, index: int) -> int:
        """Return the index by which errors name a batch, which is that of its first item."""
        return self.shown_index(self._members[index].start)
