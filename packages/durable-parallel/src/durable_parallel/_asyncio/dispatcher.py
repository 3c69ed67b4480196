"""Counts what runs beside what is parked, and decides when async code suspends."""

import asyncio
import time
from collections.abc import Container
from typing import Any, Protocol, cast

from durable_core import NonDeterminismError, UsageError
from durable_core.extend.operations import Abort, Routine, Suspend
from durable_parallel._asyncio import fibers
from durable_parallel._asyncio.fibers import EventLoop, FiberGate
from durable_parallel._asyncio.tasks import Numbering, Task
from durable_parallel._journal.gate import Cancelled, SharedJournal, is_urgent


class Waiter(asyncio.Future[None]):
    """What a task awaits while it awaits an operation."""


def is_idle(task: asyncio.Task[Any], tasks: Container[asyncio.Future[Any]]) -> bool:
    """Whether it awaits nothing but operations and `tasks`.

    asyncio has no public way to ask. If these private names change, every task seems busy, and an
    invocation merely suspends a second later.
    """
    awaited = getattr(task, "_fut_waiter", None)
    if awaited is None or awaited.done():
        return False
    if _is_ours(awaited, tasks):
        return True
    coroutine: Any = task.get_coro()
    while hasattr(getattr(coroutine, "cr_await", None), "cr_frame"):
        coroutine = coroutine.cr_await
    if (frame := getattr(coroutine, "cr_frame", None)) is None:
        return False
    match frame.f_globals.get("__name__"), frame.f_code.co_name:
        case "asyncio.taskgroups", _:
            return True
        case "asyncio.tasks", "_wait" if frame.f_locals.get("timeout") is None:
            return all(each.done() or _is_ours(each, tasks) for each in frame.f_locals["fs"])
    return False


def _is_ours(future: asyncio.Future[Any], tasks: Container[asyncio.Future[Any]]) -> bool:
    if isinstance(future, Waiter) or future in tasks:
        return True
    gathered = [each for each in getattr(future, "_children", ()) if not each.done()]
    return bool(gathered) and all(_is_ours(each, tasks) for each in gathered)


_QUIET_SECONDS = 1.0
_QUIET_TURNS = 4  # of the loop: a result takes one to pass through each gather or task


class Haltable(Protocol):
    """A nursery."""

    def halt(self, signal: BaseException) -> None: ...

    def cancel_steps(self) -> None: ...


class Parked(Protocol):
    """An operation."""

    numbering: Numbering
    title: str
    suspension: Suspend | None

    @property
    def has_waiters(self) -> bool: ...


class Dispatcher:
    """Sees all the tasks and operations of the handler, or of one branch, child contexts too."""

    def __init__(self, routine: Routine, journal: SharedJournal) -> None:
        self.journal = FiberGate(journal)
        self.tasks: set[asyncio.Future[Any]] = set()
        self.parked: set[Parked] = set()
        self.is_ending = False
        self.is_urgent = False
        """Whether it is ending without waiting for threads."""
        # The pure results that tasks may have seen, and how many of them are known to be stored.
        self.pure_results = int(routine.has_unstored)
        self._stored_results = 0
        self._routine = routine
        self._running = 1  # operations, and whoever runs a body before it starts and once it ends
        self._quiet_since = 0.0
        self._changes = 0
        self._check: asyncio.Handle | None = None
        self._timer: asyncio.Handle | None = None
        self._top: Haltable | None = None

    def begin(self, home: EventLoop, top: Haltable) -> None:
        self.home = home
        self._top = top

    def end(self) -> None:
        self.is_ending = True
        if self._timer:
            self._timer.cancel()

    def abandon(self) -> None:
        """From the thread that waited for it, which Ctrl-C may have cut short."""
        self.journal.shut(Cancelled(), waits=False)
        if self._top and not self.is_ending:
            self.home.soon(lambda: self.halt(Cancelled()))

    @property
    def has_unstored(self) -> bool:
        return self.pure_results > self._stored_results

    def current_task(self, what: str) -> Task:
        try:
            task = asyncio.current_task()
        except RuntimeError:  # no loop runs on this thread
            task = None
        if isinstance(task, Task) and task in self.tasks and not fibers.current():
            return task
        if self.is_ending:
            where = "after its handler or branch had ended"
        elif task and task.get_loop() is not self.home.loop:
            where = "on another event loop. Stay on the handler's own, and do not call asyncio.run"
        elif isinstance(task, Task) or fibers.current():
            where = (
                "inside a branch or a child context, which must use the context that it is given"
            )
        else:
            where = (
                "inside a step, on another thread, or in a task that create_task did not start. "
                "A step cannot start durable operations: group them with run_in_child_context"
            )
        raise UsageError(f"{what} was used {where}.")

    def note_start(self) -> None:
        self._running += 1

    def note_stop(self, routine: Routine | None = None, pure_results_before: int = 0) -> None:
        """A routine that began with unstored results, and has none now, has stored them all."""
        if routine and routine.has_unstored:
            self.pure_results += 1
        else:
            self._stored_results = max(self._stored_results, pure_results_before)
        self._running -= 1
        self._quiet_since = time.monotonic()
        self.check_soon()

    def halt(self, signal: BaseException) -> None:
        """End with `signal`, unless there is one already."""
        assert self._top
        self.is_ending = True
        self.is_urgent |= is_urgent(signal)
        self.journal.shut(signal, waits=False)  # the nursery waits for its operations
        self._top.halt(signal)
        self._top.cancel_steps()

    def check_soon(self) -> None:
        """Something has happened after which every task may be waiting."""
        self._changes += 1
        if not (self._running or self._check):
            self._check = self.home.loop.call_soon(self._check_idle, self._changes, _QUIET_TURNS)

    def _check_idle(self, changes: int, turns: int) -> None:
        self._check = None
        if self._running or self.is_ending or not any(each.has_waiters for each in self.parked):
            return
        if changes != self._changes:
            turns = _QUIET_TURNS
        if turns:
            self._check = self.home.loop.call_soon(self._check_idle, self._changes, turns - 1)
            return
        left = self._quiet_since + _QUIET_SECONDS - time.monotonic()
        if left <= 0 or all(is_idle(cast(Any, task), self.tasks) for task in self.tasks):
            signal, pause = self._suspension(), None
            if isinstance(signal, Suspend) and not signal.out_of_time:
                pause = self._routine.time_to_sit_out(signal.awaits)
            if pause is None:
                self.halt(signal)
                return
            left = pause
        if self._timer:
            self._timer.cancel()
        self._timer = self.home.loop.call_later(left, self.check_soon)

    def _suspension(self) -> BaseException:
        awaits: dict[str, str] = {}
        out_of_time = False
        for operation in self.parked:
            assert operation.suspension
            scope = operation.numbering.owner.scope
            if scope.identity.closed:
                message = (
                    f"{operation.title}: the history has no end for it, but {scope} has finished. "
                    "A handler must make the same operations in every invocation."
                )
                return Abort(NonDeterminismError(message))
            awaits.update(operation.suspension.awaits)
            out_of_time |= operation.suspension.out_of_time
        return Suspend(awaits, out_of_time)
