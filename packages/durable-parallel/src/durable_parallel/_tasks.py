"""What the scheduler and its workers exchange. Threads and processes run the same tasks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from durable_core.extend import (
    Invocation,
    Journal,
    Outcome,
    Place,
    Record,
    Slot,
    Strand,
    Suspend,
    Update,
)


class SharedJournal(Journal, Protocol):
    """A journal that many threads may use at once."""

    def watch(self, awaits: Mapping[str, str], wake: Callable[[], None]) -> None:
        """Store what is posted, then call `wake`, on any thread, once a record has changed."""

    def poison(self, signal: BaseException) -> None:
        """Raise `signal` at every later write, so that running branches stop."""


class Task(NamedTuple):
    """One run of a branch. All of it is plain data; the user's item travels beside it."""

    key: int
    place: Place
    record: Record | None
    is_fresh: bool
    """Whether nothing can be recorded under it yet, so that a worker need not ask."""
    notes: Any = None


class Body(Protocol):
    def __call__(self, slot: Slot, item: Any, notes: Any, /) -> tuple[Sequence[Update], Outcome]:
        """Run a branch, and return its closing updates and its outcome."""


class Ended(NamedTuple):
    key: int
    updates: Sequence[Update]
    outcome: Outcome


class Suspended(NamedTuple):
    key: int
    awaits: Mapping[str, str]
    out_of_time: bool


class Halted(NamedTuple):
    key: int
    signal: BaseException


class Lost(NamedTuple):
    """The task's worker died."""

    key: int
    cause: str


class Woken(NamedTuple):
    key: int


class Report(NamedTuple):
    event: Ended | Suspended | Halted | Lost | Woken
    has_written: bool = False


Advance = Callable[[Sequence[Report]], bool]
"""Takes in reports, starts tasks, and says whether nothing is left to wait for."""


class Workers(Protocol):
    def has_room(self, backlog: int, alone: bool) -> bool:
        """Whether a task can start now, with `backlog` of them to go. If not, it says when."""

    def start(self, task: Task, item: Any, alone: bool) -> None:
        """Begin the task at once. One that runs `alone` shares its process with no other."""

    def report(self, report: Report) -> None:
        """Add a report, from any thread."""

    def drive(self, advance: Advance) -> None:
        """Call `advance` now and whenever something happens, one call at a time, to the end."""

    def close(self, at_once: bool) -> None:
        """Let go of the workers, so that no task goes on writing."""


def run_task(
    invocation: Invocation, journal: SharedJournal, body: Body, task: Task, item: Any
) -> Report:
    strand = Strand(invocation, journal, is_branch=True)
    try:
        if task.is_fresh:
            strand.go_live()
        updates, outcome = body(Slot(strand, task.place, task.record), item, task.notes)
    except Suspend as suspend:
        return Report(Suspended(task.key, suspend.awaits, suspend.out_of_time), strand.has_written)
    except BaseException as signal:
        return Report(Halted(task.key, signal))
    return Report(Ended(task.key, updates, outcome), strand.has_written)
