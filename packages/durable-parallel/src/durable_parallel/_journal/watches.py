"""Parked branches, and when to ask the service about the records that they await."""

import heapq
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from durable_core.extend.operations import DirectJournal
from durable_core.limits import ID_STEM
from durable_core.service import Operation

_FIRST_BACKOFF = 0.25
_LONGEST_BACKOFF = 30.0
_FIRST_LOOK = 1.0  # at a callback or an invoke, which has no due time


@dataclass(eq=False)
class _Watch:
    awaits: Mapping[str, str]
    wake: Callable[[], None]
    is_live: bool = True


class Watches:
    """Not thread-safe: the combining journal uses it under its lock."""

    def __init__(self, journal: DirectJournal, clock: Callable[[], float]) -> None:
        self._journal = journal
        self._clock = clock
        self._by_id: dict[str, list[_Watch]] = {}
        self._polls: list[tuple[float, float, str]] = []  # a heap of (when, back-off, id)

    def add(self, awaits: Mapping[str, str], wake: Callable[[], None]) -> None:
        if self._journal.has_changed(awaits):
            wake()
            return
        # By stem, since a race may await a map whose id it does not know in full.
        watch = _Watch({id[:ID_STEM]: status for id, status in awaits.items()}, wake)
        for whole in awaits:
            id = whole[:ID_STEM]
            if id not in self._by_id:
                record = self._journal.get(whole)
                delay = record.due - self._clock() if record and record.due else _FIRST_LOOK
                heapq.heappush(self._polls, (time.monotonic() + delay, _FIRST_BACKOFF, id))
            self._by_id[id] = [*(each for each in self._by_id.get(id, ()) if each.is_live), watch]

    def notice(self, changed: Mapping[str, Operation], asked_at: float) -> None:
        """Take in a reply. Any call is a poll, whether or not it carried updates."""
        for operation in changed.values() if self._by_id else ():
            id, status = operation["Id"][:ID_STEM], operation["Status"]
            if all(watch.awaits[id] == status for watch in self._by_id.get(id, ())):
                continue
            for watch in self._by_id.pop(id):
                if watch.is_live:
                    watch.is_live = False
                    watch.wake()
        while self.next_poll() <= asked_at:
            _, backoff, id = self._polls[0]
            later = time.monotonic() + backoff, min(2 * backoff, _LONGEST_BACKOFF), id
            heapq.heapreplace(self._polls, later)

    def next_poll(self) -> float:
        """When a refresh is next due, on the monotonic clock."""
        while self._polls and self._polls[0][2] not in self._by_id:
            heapq.heappop(self._polls)
        return self._polls[0][0] if self._polls else math.inf
