"""A task is one run of a branch: what it is given, how it runs, and what is reported of it.

All kinds of workers come to `run_task`, so they cannot differ.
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
    """All of it is plain data. The user's item travels beside it."""

    key: int
    size: int
    """How many items it stands for."""
    identity: Identity
    record: Record | None
    is_fresh: bool
    """Whether nothing can be recorded under it yet, so that a worker need not ask."""
    has_run_before: bool
    """Of a chunk: whether it has lost a worker, so that it must say how each item ends."""
    killed_attempts: frozenset[str]
    verdicts: Mapping[int, Verdict]
    """By index, on those of its items that ended in a process that was then lost."""
    inputs: Any
    """What its kind of branch needs besides."""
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
    """Start after `seconds`; ask again then; leave it to a new invocation; or none has the time."""
    seconds: float


class Supervisor(Protocol):
    """The parent, as a task in another process sees it."""

    can_kill: bool
    """If so, it is core's `Watchdog` too."""
    left_blobs: LeftBlobs | None
    """If it is a list, the parent syncs the blobs noted here before it takes the report."""

    def keep(self, index: int, verdict: Verdict) -> None:
        """Have the verdict on one item outlive this process."""

    def ask_turn(self, limiter: str, key: int, attempts: int) -> Turn: ...


class Body(Protocol):
    def __call__(
        self, routine: Routine, task: Task, item: Any, supervisor: Supervisor | None, /
    ) -> "Closing | Ran":
        """The half of a branch that a worker runs."""


class Ended(NamedTuple):
    key: int
    updates: Sequence[Update]
    """They close the branch. The scheduler posts them, so that the worker need not wait."""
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
    key: int
    awaits: Mapping[str, str]
    out_of_time: float
    has_written: bool


class Halted(NamedTuple):
    key: int
    signal: BaseException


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


_MARGIN_SECONDS = 1.5  # for the last checkpoints
_MARGIN_FACTOR = 1.25  # for an item that is slower than any so far


@dataclass
class Pace:
    """Judges whether the invocation has time for another item."""

    deadline: float
    longest: float = 0
    has_progressed: bool = False

    def note_progress(self, seconds: float = 0) -> None:
        """Something was achieved that the next invocation need not repeat, and it took so long."""
        self.has_progressed = True
        self.longest = max(self.longest, seconds)

    def seconds_left(self) -> float:
        """In which another item may start."""
        return self.deadline - time.monotonic() - self.longest * _MARGIN_FACTOR - _MARGIN_SECONDS

    def is_late(self) -> bool:
        # Stopping before anything is stored would repeat in every invocation.
        return self.has_progressed and self.seconds_left() < 0


_paces: WeakKeyDictionary[Invocation, Pace] = WeakKeyDictionary()


def pace_of(invocation: Invocation) -> Pace:
    """All the batches of an invocation share one."""
    return _paces.get(invocation) or _paces.setdefault(invocation, Pace(invocation.deadline))


class Kept:
    """What workers keep for one map, which may be several batches: a stream's windows, say."""

    value: Any = None

    def keep(self, value: Any, release: Callable[[], None], invocation: Invocation) -> None:
        self.value, self._release = value, release
        invocation.at_end.callback(self.release)  # nobody says when a stream is left

    def release(self) -> None:
        value, self.value = self.value, None
        if value is not None:
            self._release()
            del self._release


Advance = Callable[[Sequence[Report]], bool]
"""Takes in reports, starts tasks, and says whether nothing is left to wait for."""


class Workers(Protocol):
    """The contract between the scheduler and wherever its tasks run."""

    def has_room(self) -> bool:
        """Whether a task can start now. If not, `advance` is called when one may."""

    def start(self, task: Task, item: Any) -> None:
        """Begin the task at once, or queue it in a cluster."""

    def withdraw(self) -> None:
        """Have the tasks that are still queued somewhere reported as `Declined`."""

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


def run_task(
    invocation: Invocation,
    journal: Gate,
    body: Body,
    task: Task,
    item: Any,
    supervisor: Supervisor | None = None,
) -> Ended | Ran | Suspended | Halted:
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
    if isinstance(ended, Ran):
        return ended
    updates, outcome = ended
    has_written = journal.latch.has_written or bool(updates)
    answered_at = 0.0
    if routine.answered_at:
        answered_at = routine.stands_at
    return Ended(task.key, updates, outcome, has_written, routine.has_unstored, answered_at)


def as_signal(error: BaseException) -> BaseException:
    """How to end an invocation after an exception that is no item's own.

    Only a lack of threads, processes or descriptors may pass. Anything else would recur for ever.
    """
    if not isinstance(error, Exception):
        return error
    lacks_threads = isinstance(error, RuntimeError) and "can't start new thread" in str(error)
    if lacks_threads or (isinstance(error, OSError) and error.errno in _SHORTAGES):
        shortage = ServiceError(f"Running the branches failed: {error!r}")
        shortage.__cause__ = error
        return Abort(shortage)
    return Abort(error)
