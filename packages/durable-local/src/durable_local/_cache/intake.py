"""Carries items from the thread that draws them to the call that looks them up.

A stream draws only a little ahead of its consumer. How far follows the consumer's pace, so that
small, quick items come in large windows, and large or slow ones do not fill the memory.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from durable_local._cache.snapshots import Snapshots

_SECONDS_AHEAD = 0.25
_MAX_AHEAD = 20_000
_SECONDS_TO_FILL_WINDOW = 0.02


class Intake:
    """A queue of the items that have been read from an iterator, and not yet looked up.

    One thread calls `draw`, the `MapCall` calls `take`, and a stream's consumer `note_consumed`.
    """

    def __init__(self, batch_size: int, least_ahead: int | None) -> None:
        """With no `least_ahead`, there is no consumer, and items are drawn without a pause."""
        self.wake: Callable[[], object] = bool
        """A callback for when there is something to take."""
        self.error: BaseException | None = None
        """What the iterator has raised."""
        self._batch_size = batch_size
        self._drawn: deque[Any] = deque()
        self._snapshots = Snapshots()
        self._has_ended = False
        self._is_closed = False
        self._has_notified = False
        self._has_news = threading.Event()
        self._has_paused = threading.Event()

        self._least_ahead = least_ahead
        self._items_ahead = least_ahead or math.inf
        self._consumed = 0
        self._resume_at = math.inf
        self._has_room = threading.Event()
        self._last_pace = time.monotonic(), 0

    @property
    def is_exhausted(self) -> bool:
        return self._has_ended and not self._drawn

    @property
    def has_concurrent_code(self) -> bool:
        """Whether the iterator or a consumer may still run the user's code."""
        return self._least_ahead is not None or not self._has_ended

    def draw(self, items: Iterator[Any]) -> None:
        """Return once the iterator has ended or raised, or the intake is closed."""
        try:
            for count, item in enumerate(map(self._snapshots.take, items), 1):
                self._drawn.append(item)
                if not self._has_notified:
                    self._notify()
                if count - self._consumed >= self._items_ahead and count % self._batch_size == 0:
                    self._await_room(count)
                if self._is_closed:
                    break
        except BaseException as error:
            self.error = error
        self._has_ended = True
        self._has_paused.set()
        self._notify()

    def let_window_fill(self) -> None:
        """Give a quick iterator the time to hand over all that it can, as a list would."""
        self._has_paused.wait(_SECONDS_TO_FILL_WINDOW)

    def await_items(self) -> None:
        """Return once there may be items to take, or there will be no more."""
        if not (self._drawn or self._has_ended or self._is_closed):
            self._has_news.wait()
        self._has_news.clear()

    def take(self) -> list[Any]:
        if len(self._drawn) % self._batch_size:
            self.let_window_fill()
        self._has_notified = False
        return [self._drawn.popleft() for _ in range(len(self._drawn))]

    def note_consumed(self) -> None:
        self._consumed += 1
        if self._consumed >= self._resume_at:
            self._resume_at = math.inf
            self._has_room.set()

    def close(self) -> None:
        self._is_closed = True
        self._has_room.set()
        self._has_news.set()

    def _notify(self) -> None:
        self._has_notified = True
        self._has_news.set()
        self.wake()

    def _await_room(self, count: int) -> None:
        self._has_paused.set()
        while count - self._consumed >= self._items_ahead:
            self._has_room.clear()
            # Resuming as soon as there is room for one item would make windows of one item.
            resume_at = count - self._items_ahead + max(1, self._items_ahead // 4)
            self._resume_at = resume_at
            if self._is_closed:
                return
            if self._consumed < resume_at:
                self._has_room.wait()
        self._has_paused.clear()
        self._follow_pace()

    def _follow_pace(self) -> None:
        """Adjust how far ahead we read to the consumer's recent pace."""
        assert self._least_ahead is not None
        since, consumed_before = self._last_pace
        now = time.monotonic()
        consumed = self._consumed - consumed_before
        # A consumer takes a group's results in a burst, so a shorter sample would say nothing.
        if consumed < self._items_ahead and now - since < _SECONDS_AHEAD:
            return
        wanted = _SECONDS_AHEAD * consumed / max(now - since, 1e-6)
        gradual = min(max(wanted, self._items_ahead / 2), self._items_ahead * 2, _MAX_AHEAD)
        self._items_ahead = max(self._least_ahead, int(gradual))
        self._last_pace = now, self._consumed
