"""Runs one task. Threads and processes both come here, so they cannot differ."""

import errno
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from durable_core import ServiceError
from durable_core.extend.operations import (
    Abort,
    Identity,
    Invocation,
    Outcome,
    Record,
    Strand,
    Suspend,
    Update,
    Verdict,
)
from durable_parallel._journal.gate import GatedJournal
from durable_parallel._tasks.reports import Ended, Halted, Suspended

B = TypeVar("B")

Closing = tuple[Sequence[Update], Outcome]
"""The updates that close a branch, and its outcome."""

_SHORTAGES = (errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Task(NamedTuple, Generic[B]):
    """All of it is plain data. The user's item travels beside it."""

    key: int
    size: int
    """How many items it stands for."""
    identity: Identity
    record: Record | None
    is_fresh: bool
    """Whether nothing can be recorded under it yet, so that a worker need not ask."""
    has_run_before: bool
    killed_attempts: frozenset[str]
    verdicts: Mapping[int, Verdict]
    """By index, on those of its items that ended in a process that was then lost."""
    brief: B
    """What its kind of branch needs besides."""


class Supervisor(Protocol):
    """The parent, as a task on a worker process's main thread sees it. It is core's `Watchdog`."""

    def start(self, key: str, seconds: float) -> None: ...

    def stop(self) -> None: ...

    def has_killed(self, key: str) -> bool: ...

    def keep(self, index: int, verdict: Verdict) -> None:
        """Have the verdict on one item outlive this process."""


class Body(Protocol):
    def __call__(
        self, strand: Strand, task: Task[Any], item: Any, supervisor: Supervisor | None, /
    ) -> Closing:
        """The half of a branch that a worker runs."""


def run_task(
    invocation: Invocation,
    journal: GatedJournal,
    body: Body,
    task: Task[Any],
    item: Any,
    supervisor: Supervisor | None = None,
) -> Ended | Suspended | Halted:
    strand = Strand(
        invocation, journal, is_branch=True, has_run_before=task.has_run_before, watchdog=supervisor
    )
    try:
        if task.is_fresh:
            strand.go_live()
        updates, outcome = body(strand, task, item, supervisor)
    except Suspend as suspend:
        return Suspended(task.key, suspend.awaits, suspend.out_of_time, journal.has_written)
    except BaseException as signal:
        return Halted(task.key, as_signal(signal))
    has_written = journal.has_written or bool(updates)
    return Ended(task.key, updates, outcome, has_written, strand.has_unstored)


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
