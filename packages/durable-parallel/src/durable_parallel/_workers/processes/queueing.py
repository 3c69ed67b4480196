"""Lets quick tasks wait in a busy worker's socket, since waking a worker costs more than they do.

    parent   Start a | Start b, c, d, each with `start_by` |      reads three reports at once
    worker      runs a, reports it, runs b, reports it, runs c, reports it, ...

A worker still runs one task at a time, and reports each before it begins the next. So its death
costs only the task that it was running.

A queued task must not wait long behind one that turns out to be slow, and a worker that is inside
an item cannot be asked to give it back. So a queued order expires. The worker looks at the clock
*after* it has sent its last report, and skips an order whose time is over. The parent looks at the
same clock *before* it reads all that the worker has sent. If the time was over and that report is
not there, the worker is sure to skip the queue, and the parent gives those tasks to others.

A worker that has skipped an order, or whose task did not simply end, skips every queued order until
it gets an ordinary one.
"""

import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from durable_core.extend.operations import Update
from durable_parallel._tasks import Withdrawn

EXPIRY_SECONDS = 0.025
MAX_ORDER_BYTES = 4096
"""A larger item takes longer to send than a worker takes to wake."""

_QUICK_SECONDS = 0.0005
_MAX_QUEUED = 32


class QueuedTask(NamedTuple):
    """A task that waits in a worker's socket."""

    key: int
    opening: Sequence[Update]
    """The updates to post once its turn has come."""


class TaskQueue:
    """The tasks that wait behind the one that a worker is running. They all expire together."""

    def __init__(self) -> None:
        self.tasks: deque[QueuedTask] = deque()
        self.start_by = 0.0
        """When they expire, on the monotonic clock."""
        self.unsent: list[bytes] = []
        """The orders that are being gathered, to go in one write."""
        self._quick_in_a_row = 0

    def note_task(self, seconds: float) -> None:
        """Note how long a task has taken. The queue grows with the evidence that they are quick."""
        if seconds < _QUICK_SECONDS:
            self._quick_in_a_row += 1
        else:
            self.close()

    def close(self) -> None:
        """Accept no more tasks until another has been quick."""
        self._quick_in_a_row = 0

    def has_room(self) -> bool:
        if self.tasks and not self.unsent:  # It is filled again only once it is empty.
            return False
        return len(self.tasks) < min(4 * self._quick_in_a_row, _MAX_QUEUED)

    def add(self, task: QueuedTask) -> None:
        if not self.tasks:
            self.start_by = time.monotonic() + EXPIRY_SECONDS
        self.tasks.append(task)

    def withdraw(self) -> list[Withdrawn]:
        """Give up the tasks, which the worker is sure not to start. The last is reported first."""
        reports = [Withdrawn(task.key) for task in reversed(self.tasks)]
        self.tasks.clear()
        self.unsent.clear()
        self.close()
        return reports
