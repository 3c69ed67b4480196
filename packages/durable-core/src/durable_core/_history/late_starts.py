"""Records how late a wait, an invoke or a retry delay has started, if a race depends on its end.

    10:20   A branch's callback is answered.
    15:00   The run is resumed, and the branch starts a wait of a minute.
    15:01   The wait ends. In the race around the branch, that counts as 10:21.

Replay cannot work this out, since the callback's record goes when its context finishes. So a
hidden step is stored together with the wait. Its id follows from the wait's id. Thus whoever
decides the race can find it from the ids in a `Suspend`, however deep in the branch the wait lies.

The step's result is "AS_OF:BEGAN", which is a stored format. Times are in epoch milliseconds.
"""

from typing import NamedTuple, Protocol

from durable_core._history.ids import operation_id
from durable_core._history.records import Record

MIN_LATENESS_MS = 1000
"""A run that is resumed within this time is not late."""


class Records(Protocol):
    """A history in which records can be looked up, such as a journal."""

    def get(self, id: str, /) -> Record | None: ...


class LateStart(NamedTuple):
    """When something would have started in a run that was resumed at once, and when it did."""

    as_of: int
    began: int

    @property
    def lateness(self) -> int:
        """How many milliseconds later than it was due the operation began."""
        return self.began - self.as_of

    def to_text(self) -> str:
        """Return the stored form."""
        return f"{self.as_of}:{self.began}"

    @classmethod
    def from_text(cls, text: str) -> "LateStart":
        """Read the stored form."""
        as_of, began = text.split(":")
        return cls(int(as_of), int(began))


def late_start_id(id: str, attempt: int) -> str:
    """Return the id of the record for a wait or an invoke, or for the delay after an attempt."""
    return operation_id(id, f"late-{attempt}")


def find_late_start(journal: Records, record: Record | None) -> LateStart | None:
    """Return how late this wait or invoke, or this step's last delay, has started, if it was."""
    if record is None or record.operation["Type"] in ("CALLBACK", "CONTEXT"):
        return None
    stored = journal.get(late_start_id(record.operation["Id"], record.attempts))
    if stored is None:
        return None
    is_step = record.operation["Type"] == "STEP"
    if not is_step and stored.ended_at < record.operation.get("StartTimestamp", 0):
        return None  # A retry has started the operation again since.
    return LateStart.from_text(stored.result)


def lateness_of(journal: Records, record: Record | None) -> int:
    """Return how much earlier than it really came the end of this operation or delay counts."""
    start = find_late_start(journal, record)
    if start is None:
        return 0
    return start.lateness
