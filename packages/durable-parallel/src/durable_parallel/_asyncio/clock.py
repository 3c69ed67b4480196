"""The clock that a handler's own async code reads."""

from durable_core.extend.operations import Routine, real_monotonic


class ReplayClock:
    """What `loop.time()` returns to a handler. Only events move it, so replay reads the same."""

    def __init__(self, routine: Routine) -> None:
        invocation = routine.invocation
        self._journal = routine.journal
        # The offset keeps this clock near the real `loop.time()`. It is a whole number, so that
        # adding it rounds alike in every invocation.
        self._offset = round(real_monotonic() - invocation.now())
        self._now = invocation.started + self._offset
        self._ended_ids: list[str] = []
        """Operations whose end has yet to move the clock. Most handlers never ask the time."""

    def now(self) -> float:
        for id in self._ended_ids:
            record = self._journal.get(id)
            if record is not None:
                ended_at = record.operation.get("EndTimestamp", 0) / 1000
                self.advance_to(ended_at + self._offset)
        self._ended_ids.clear()
        return self._now

    def epoch_now(self) -> float:
        """Return the same time as `now`, in the service's epoch seconds."""
        return self.now() - self._offset

    def advance_to(self, when: float) -> None:
        """Move the clock on to `when`, unless it is past that already."""
        self._now = max(self._now, when)

    def note_end(self, id: str) -> None:
        """Note that the tasks have seen the operation with this id end."""
        self._ended_ids.append(id)
