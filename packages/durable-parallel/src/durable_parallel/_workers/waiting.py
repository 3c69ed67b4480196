"""Waits that Ctrl-C can end.

Polars sets a handler of its own for Ctrl-C, after which the system restarts any wait that has no
timeout. So these waits have one.
"""

import threading
from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")

_SECONDS_BETWEEN_WAKES = 1.0


def take_next(queue: SimpleQueue[T]) -> T:
    """Wait for the next item of a queue, and return it."""
    while True:
        try:
            return queue.get(timeout=_SECONDS_BETWEEN_WAKES)
        except Empty:
            continue


def wait_until_set(event: threading.Event) -> None:
    """Wait until an event is set."""
    while not event.wait(_SECONDS_BETWEEN_WAKES):
        continue
