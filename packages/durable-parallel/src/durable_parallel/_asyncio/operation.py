"""One call of an `AsyncContext`. It starts at once, and may be awaited any number of times."""

import asyncio
import sys
from collections.abc import Callable, Coroutine, Generator
from contextvars import copy_context
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar

from durable_core import DurableError
from durable_core.extend.operations import Kinds, Routine, Scope, Suspend
from durable_parallel._asyncio.dispatcher import Dispatcher, Haltable, Waiter
from durable_parallel._asyncio.fibers import Ending, Fiber
from durable_parallel._asyncio.tasks import StartsNothing, Task
from durable_parallel._journal.gate import Cancelled

T = TypeVar("T")


class Holder(Protocol):
    """The nursery, as its operations see it."""

    dispatcher: Dispatcher

    def note_stop(self, operation: "Operation[Any]") -> None:
        """It has ended or parked."""

    def note_awaited(self, operation: "Operation[Any]") -> None: ...


class OperationFiber(Fiber):
    operation: "Operation[Any]"


class Operation(StartsNothing, Coroutine[Any, Any, T]):
    """It counts as a coroutine, since `create_task` accepts nothing else.

    `record` is the id of the one that shows its end: "next" for its own position, or None.
    """

    def __init__(
        self, holder: Holder, task: Task, act: Callable[[Scope], T], title: str, record: str | None
    ) -> None:
        self.numbering = numbering = task.numbering
        self._trail = task.trail.fork()  # every run starts from there
        self._handling = sys.exception()  # its fiber will not see that
        self.title = title
        self._record = record
        self.ending: Ending | None = None
        self.suspension: Suspend | None = None
        """Set while it is parked."""
        self.fiber: OperationFiber | None = None
        """Set while it runs."""
        self.body: Haltable | None = None
        """Set while it runs an async function, as a child context does."""
        self.is_dropped = False
        self.errors_before = numbering.errors_seen
        self.routine: Routine
        self._act = act
        self._variables = copy_context()  # its caller's, for every run
        self._holder = holder
        self.dispatcher = holder.dispatcher
        self._waiters: list[Waiter] = []
        self._count = numbering.scope.count

    @property
    def id(self) -> str | None:
        """That of the record which shows its end, if there is one."""
        if self._record != "next":
            return self._record
        return self.numbering.scope.identity.child(Kinds.VIRTUAL, self._count + 1).id

    @property
    def has_waiters(self) -> bool:
        return not all(each.done() for each in self._waiters)

    def run(self) -> None:
        dispatcher = self.dispatcher
        self.suspension = None
        dispatcher.parked.discard(self)
        dispatcher.note_start()
        own = self.numbering.scope
        journal, trail = self.numbering.owner.journal, self._trail.fork()
        self.routine = own.routine.fork(journal, trail, dispatcher.has_unstored)
        identity = own.identity
        if identity.closed:  # the sealed journal stands in for that
            identity = identity._replace(closed=False)
        scope = own.fork(self.routine, identity, self._count)
        ended = partial(self._ended, scope, dispatcher.pure_results)
        self.fiber = fiber = OperationFiber(
            dispatcher.home, partial(self._act, scope), ended, self._variables.copy()
        )
        fiber.operation = self
        fiber.resume()
        own.catch_up(scope)  # it takes its position before it first yields
        own.routine.join(scope.routine)

    def drop(self) -> None:
        """Its context is closing. It may finish the run that it is in, but gets no other."""
        self.is_dropped = True
        if self.body:
            self.body.halt(Cancelled())
        if not self.fiber:
            self._end(Ending(error=asyncio.CancelledError()))

    def note_awaited(self) -> None:
        self._holder.note_awaited(self)

    def _ended(self, scope: Scope, pure_results: int, ending: Ending) -> None:
        dispatcher, error = self.dispatcher, ending.error
        self.fiber = None
        self.numbering.scope.catch_up(scope)
        dispatcher.note_stop(scope.routine, pure_results)
        if error is None or isinstance(error, Exception):
            self.numbering.scope.routine.join(scope.routine)
            if isinstance(error, DurableError):  # its own trace is a note, and these are our frames
                error.__traceback__ = None
            if self._handling is not None and scope.routine.trail.seen is not self._trail.seen:
                scope.routine.trail.note_handling(self._handling)
            self._handling = None
            self._end(ending)
        elif isinstance(error, Suspend) and not self.is_dropped:
            self._park(error)
        else:
            if not (self.is_dropped and isinstance(error, Suspend | Cancelled)):
                dispatcher.halt(error)
            self._end(Ending(error=asyncio.CancelledError()))

    def _park(self, suspension: Suspend) -> None:
        dispatcher = self.dispatcher
        self.suspension = suspension
        dispatcher.parked.add(self)
        self._holder.note_stop(self)
        if suspension.awaits and not suspension.out_of_time:
            wake = partial(dispatcher.home.soon, partial(self._wake, suspension))
            try:
                dispatcher.journal.watch(suspension.awaits, wake)
            except BaseException as signal:
                dispatcher.halt(signal)

    def _wake(self, suspension: Suspend) -> None:
        if self.suspension is suspension and not self.dispatcher.is_ending:
            self.run()

    def _end(self, ending: Ending) -> None:
        self.ending, self.suspension = ending, None
        self.dispatcher.parked.discard(self)
        self._holder.note_stop(self)
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def _wait(self) -> T:
        task = self.dispatcher.current_task(self.title)
        self.note_awaited()
        if self.ending is None:
            # Cancelling the task cancels this, and not the operation.
            self._waiters.append(waiter := Waiter())
            self.dispatcher.check_soon()
            await waiter
        assert self.ending
        if not self.is_dropped:
            task.trail.absorb(self.routine.trail.seen, self._trail.seen)
        if self.ending.error is not None:
            task.numbering.errors_seen += 1
        return self.ending.unwrap()  # type: ignore[no-any-return]

    def __await__(self) -> Generator[Any, None, T]:
        return self._wait().__await__()

    @cached_property
    def _as_task(self) -> Coroutine[Any, Any, T]:
        self.note_awaited()
        return self._wait()

    def send(self, value: Any) -> Any:
        return self._as_task.send(value)

    def throw(self, *error: Any) -> Any:
        return self._as_task.throw(*error)

    def close(self) -> None:
        self._as_task.close()

    def __repr__(self) -> str:
        return f"<{self.title}>"
