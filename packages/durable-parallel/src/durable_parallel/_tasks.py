"""A task is one run of a branch: what it is given, how it runs, and what is reported of it.

Every kind of worker runs its tasks through `run_task`, so they all behave alike.
"""

import errno
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, cast
from weakref import WeakKeyDictionary

from durable_core import ServiceError
from durable_core.extend.operations import (
    Abort,
    FatalError,
    Identity,
    Invocation,
    LeftBlobs,
    Outcome,
    Record,
    Routine,
    Suspend,
    Update,
    Verdict,
    Watchdog,
)
from durable_parallel._journal.gate import Gate

Closing = tuple[Sequence[Update], Outcome]
"""The updates that close a branch, and its outcome."""

Cell = str | Verdict
"""How an attempt at an item ended. The usual end is just the text of its result."""

_SHORTAGES = (errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Task(NamedTuple):
    """What a worker needs to run a branch once. It is plain data, and the item travels apart."""

    key: int
    """The index of the branch, which is that of its first item."""
    size: int
    """How many items the branch holds."""
    identity: Identity
    record: Record | None
    is_fresh: bool
    """Whether nothing can be recorded under it yet, so that a worker need not ask."""
    has_run_before: bool
    """Whether a flat branch has run before, or a chunk has lost a worker.

    Such a chunk must tell its parent how each item ends, so that the culprit can be found.
    """
    killed_attempts: frozenset[str]
    """The attempts for whose timeout a worker has been killed."""
    verdicts: Mapping[int, Verdict]
    """The verdicts, by index, of the items that ended in a process which was then lost."""
    inputs: Any
    """Whatever else this kind of branch needs. Its `begin` method says what that is."""
    finished_items: dict[int, Cell] | None = None
    """Where a chunk that `cancel_running` may stop notes how each item ends, by its index.

    For a task in another process, the workers fill the parent's copy as they hear of each end.
    """
    only_undoes: bool = False
    """Whether its batch has ended without it, so that it may start only undo steps."""
    raced_from: float | None = None
    """The `Routine.raced_from` of its branch."""
    is_cancellable: bool = False
    """Whether a request to cancel the run is raised in its function."""


class Turn(NamedTuple):
    """The answer to an attempt that asks whether its map's `rate` lets it start."""

    verdict: Literal["go", "later", "pause", "never"]
    """What the attempt must do:

    - "go": start after `seconds`.
    - "later": ask again after `seconds`.
    - "pause": suspend, and leave the work to a new invocation.
    - "never": fail, since the task needs `seconds` and no invocation has that long.
    """
    seconds: float


class Supervisor(Protocol):
    """The parent, as a task in another process sees it."""

    can_kill: bool
    """Whether the parent can kill this worker. If so, this object is also a `Watchdog`."""
    left_blobs: LeftBlobs | None
    """If it is a list, the parent syncs the blobs noted here before it takes the report."""

    def keep(self, index: int, verdict: Verdict) -> None:
        """Tell the parent how one item has ended, so that this outlives the worker process."""

    def ask_turn(self, limiter: str, key: int, attempts: int) -> Turn:
        """Ask the map's limiter when the first of a task's remaining `attempts` may start."""


class Body(Protocol):
    """The part of a branch that runs in a worker. All the branches of a batch share one."""

    def __call__(
        self, routine: Routine, task: Task, item: Any, supervisor: Supervisor | None, /
    ) -> "Closing | Ran | Halted":
        """Run the task for its item, and return how it has ended."""


class Ended(NamedTuple):
    """The task's branch has succeeded or failed."""

    key: int
    updates: Sequence[Update]
    """The updates that close the branch. The scheduler posts them, so the worker need not wait."""
    outcome: Outcome
    has_written: bool
    has_unstored: bool
    """Whether the outcome may rest on a pure step that is not stored yet."""
    answered_at: float = 0
    """The branch's `Routine.stands_at`, by which its end is placed in a race."""


class Ran(NamedTuple):
    """The first items of a span have run. Nothing of them is recorded yet."""

    key: int
    cells: Sequence[Cell]
    seconds: float | None = None
    """How long they took, if the task may have queued before."""


class Suspended(NamedTuple):
    """The task waits for records to change, or has run out of time in this invocation."""

    key: int
    awaits: Mapping[str, str]
    out_of_time: float
    has_written: bool


class Halted(NamedTuple):
    """The task raised a signal that ends the whole batch."""

    key: int
    signal: BaseException
    finished: Mapping[int, Cell] | None = None
    """How the items ended that a chunk had finished before, by their indexes."""


class Died(NamedTuple):
    """The task's worker process died."""

    key: int
    cause: str
    stack: str
    verdicts: Mapping[int, Verdict]


class Killed(NamedTuple):
    """The task's worker process was killed, because an attempt ran past its timeout."""

    key: int
    attempt: str
    verdicts: Mapping[int, Verdict]


class Declined(NamedTuple):
    """The task never began: its worker was exiting, or it was withdrawn."""

    key: int


class Withdrawn(NamedTuple):
    """The task was queued behind another, and will not begin. Its opening has not been posted."""

    key: int


class Woken(NamedTuple):
    """A record that the suspended branch awaits has changed."""

    key: int


Report = Ended | Ran | Suspended | Halted | Died | Killed | Declined | Withdrawn | Woken


_MARGIN_SECONDS = 1.5  # This leaves time for the last checkpoints.
_MARGIN_FACTOR = 1.25  # This allows for an item that is slower than any so far.


@dataclass
class Pace:
    """Judges whether the invocation has time for another item."""

    deadline: float
    longest: float = 0
    has_progressed: bool = False

    def note_progress(self, seconds: float = 0) -> None:
        """Note work that took `seconds`, and that the next invocation need not repeat."""
        self.has_progressed = True
        self.longest = max(self.longest, seconds)

    def seconds_left(self) -> float:
        """Return for how much longer another item may start."""
        return self.deadline - time.monotonic() - self.longest * _MARGIN_FACTOR - _MARGIN_SECONDS

    def is_late(self) -> bool:
        """Return whether further items must be left to the next invocation."""
        # Stopping before anything is stored would repeat in every invocation.
        return self.has_progressed and self.seconds_left() < 0


_paces: WeakKeyDictionary[Invocation, Pace] = WeakKeyDictionary()


def pace_of(invocation: Invocation) -> Pace:
    """Return the `Pace` that all the batches of an invocation share."""
    pace = _paces.get(invocation)
    if pace is None:
        pace = _paces.setdefault(invocation, Pace(invocation.deadline))
    return pace


class Kept:
    """Holds a resource, such as a cluster's connection, for all the batches of one map.

    A map may be several batches, as a stream's windows are.
    """

    value: Any = None

    def keep(self, value: Any, release: Callable[[], None], invocation: Invocation) -> None:
        """Hold `value`, and call `release` when the map or the invocation ends."""
        self.value = value
        self._release = release
        invocation.at_end.callback(self.release)  # Nobody tells us when a stream is dropped.

    def release(self) -> None:
        """Release the value, unless that has been done."""
        value = self.value
        self.value = None
        if value is not None:
            self._release()
            del self._release


Advance = Callable[[Sequence[Report]], bool]
"""Takes in reports, starts tasks, and says whether nothing is left to wait for."""


class Workers(Protocol):
    """The contract between the scheduler and wherever its tasks run."""

    def has_room(self) -> bool:
        """Return whether a task can start now. If not, `advance` is called once one can."""

    def start(self, task: Task, item: Any) -> None:
        """Begin the task at once, or queue it in a cluster."""

    def withdraw(self) -> None:
        """Have the tasks that are still queued somewhere reported as `Declined`."""

    def wind_down(self) -> None:
        """Have the running tasks stop as soon as they can do so without losing a step's result."""

    def cancel(self, key: int) -> None:
        """Stop a running task. It writes nothing more, though it may still be reported."""

    def report(self, report: Report) -> None:
        """Add a report, from any thread."""

    def drive(self, advance: Advance) -> None:
        """Call `advance` now and whenever something happens, one call at a time, to the end."""

    def close(self, at_once: bool) -> None:
        """Let go of the workers, so that no task goes on writing."""


class QueueingWorkers(ABC):
    """The base of `Workers` that can go on to a task before the scheduler has heard of the last.

    They do so in two ways. A task may be queued behind one that is running: it cannot be cancelled
    or withdrawn, but it begins in a moment or not at all. And a task that has succeeded may free
    its worker while its result is still being synced.
    """

    @abstractmethod
    def overlap_syncs(self) -> None:
        """Let a worker begin its next task while its last result is synced. Call this first."""

    @abstractmethod
    def can_queue(self) -> bool:
        """Return whether a task may be queued now."""

    @abstractmethod
    def queue(self, task: Task, item: Any, opening: Sequence[Update]) -> None:
        """Queue a task. Post its `opening` when its turn comes, or report it as `Withdrawn`."""

    @abstractmethod
    def count_waiting(self) -> int:
        """Return how many tasks occupy no worker, since they are queued or being synced."""

    @abstractmethod
    def drain(self) -> Sequence[Report]:
        """Wait until no task is queued or being synced, and return the latest reports."""


_REPORTS_OF_BODIES = (Ran, Halted)


def run_task(
    invocation: Invocation,
    journal: Gate,
    body: Body,
    task: Task,
    item: Any,
    supervisor: Supervisor | None = None,
) -> Ended | Ran | Suspended | Halted:
    """Run a task on this thread, and return its report. Whatever it raises becomes a report."""
    watchdog = cast(Watchdog, supervisor) if supervisor and supervisor.can_kill else None
    routine = Routine(
        invocation, journal, is_branch=True, has_run_before=task.has_run_before, watchdog=watchdog
    )
    routine.only_undoes = task.only_undoes
    routine.raced_from = task.raced_from
    routine.is_cancellable = task.is_cancellable
    try:
        if task.is_fresh:
            routine.go_live()
        ended = body(routine, task, item, supervisor)
    except Suspend as suspend:
        return Suspended(task.key, suspend.awaits, suspend.out_of_time, journal.latch.has_written)
    except BaseException as signal:
        return Halted(task.key, as_signal(signal))
    if isinstance(ended, _REPORTS_OF_BODIES):
        return ended
    updates, outcome = ended
    has_written = journal.latch.has_written or bool(updates)
    answered_at = 0.0
    if routine.answered_at:
        answered_at = routine.stands_at
    return Ended(task.key, updates, outcome, has_written, routine.has_unstored, answered_at)


def is_fatal(signal: BaseException) -> bool:
    """Return whether a signal fails the run for a fault of the program, so storing still works."""
    return isinstance(signal, Abort) and isinstance(signal.error, FatalError)


def as_signal(error: BaseException) -> BaseException:
    """Return the signal that ends the invocation after an exception that no item has raised.

    A lack of threads, processes, descriptors or memory may pass, so it leads to a new invocation.
    Anything else would recur for ever, so it fails the run.
    """
    if not isinstance(error, Exception):
        return error
    lacks_threads = isinstance(error, RuntimeError) and "can't start new thread" in str(error)
    if lacks_threads or (isinstance(error, OSError) and error.errno in _SHORTAGES):
        shortage = ServiceError(f"Running the branches failed: {error!r}")
        shortage.__cause__ = error
        return Abort(shortage)
    return Abort(error)
