"""Makes full garbage collections rarer while a handler has thousands of operations open.

An open operation keeps about 70 objects alive, and Python walks all live objects again whenever
their number has grown by a quarter. In a gather of 10,000 steps that took a third of the time,
and freed nothing. So the interval between full collections grows with the operations that are open.
The garbage that may pile up meanwhile stays in proportion to the memory that they need anyway.
"""

import gc
import threading

# A collection of the middle generation follows about 7,700 new objects. So a full one now follows
# about twice as many new objects as the open operations hold.
_OPERATIONS_PER_MIDDLE_COLLECTION = 50


class _FullCollections:
    """The collector's third threshold, which all the handlers in this process share."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._wanted: dict[object, int] = {}
        self._programs_own = 0
        """The threshold that the program had before we raised it."""
        self._last_set: int | None = None

    def space_out(self, owner: object, open_operations: int) -> None:
        """Allow for this many open operations, until `restore` is called with the same owner."""
        with self._lock:
            self._wanted[owner] = open_operations // _OPERATIONS_PER_MIDDLE_COLLECTION
            self._apply()

    def restore(self, owner: object) -> None:
        if owner in self._wanted:
            with self._lock:
                del self._wanted[owner]
                self._apply()

    def _apply(self) -> None:
        young, middle, current = gc.get_threshold()
        if current != self._last_set:  # The program has set it, at its start or since.
            self._programs_own = current
        gc.set_threshold(young, middle, max([self._programs_own, *self._wanted.values()]))
        self._last_set = gc.get_threshold()[2]


full_collections = _FullCollections()
