"""Runs one async function that has a context, and settles what it started before that closes."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar, cast

from durable_core import UsageError
from durable_core.extend.operations import Scope
from durable_parallel._asyncio.dispatcher import Dispatcher
from durable_parallel._asyncio.fibers import GRACE_SECONDS, Ending, FiberGate
from durable_parallel._asyncio.operation import Operation
from durable_parallel._asyncio.tasks import Numbering, Task
from durable_parallel._journal.gate import Cancelled

T = TypeVar("T")

Body = Coroutine[Any, Any, Any]

_CANCELLINGS = 3


class Nursery:
    """One run of an async function that has a context, with the tasks that it starts."""

    def __init__(self, dispatcher: Dispatcher, scope: Scope) -> None:
        self.dispatcher = dispatcher
        self.scope = scope
        self.first_count = scope.count
        self.journal = dispatcher.journal
        if scope.identity.closed:
            # Replay is quicker than the first run, so a task that was cancelled may get further.
            self.journal = FiberGate(dispatcher.journal, is_sealed=True)
        self.operations: set[Operation[Any]] = set()
        """Those that have not ended."""
        self._unawaited: dict[Operation[Any], None] = {}
        self._tasks: set[Task] = set()
        self._failed: list[Task] = []
        self._signal: BaseException | None = None
        self._is_over = asyncio.Event()
        self._has_stopped = asyncio.Event()
        self._has_begun = False

    async def run(self, body: Body) -> Ending:
        numbering, trail = Numbering(self), self.scope.routine.trail
        main = Task(Ending.of(body), numbering, trail.fork(), loop=self.dispatcher.home.loop)
        self.adopt(main)
        main.add_done_callback(lambda _: self._finish())
        if not self._is_over.is_set():
            self._has_begun = True
            self.dispatcher.note_stop()
        try:
            await self._is_over.wait()
            await self._close()
        except asyncio.CancelledError:
            self.dispatcher.halt(Cancelled())
            await self._close()
            raise
        finally:
            if main.done():
                body.close()  # it may have been cancelled before it began
        self.scope.catch_up(numbering.scope)
        self.scope.routine.join(numbering.scope.routine)
        trail.seen = main.trail.seen
        if self.dispatcher.has_unstored:
            self.scope.routine.note_unstored()
        if self._signal is not None:
            return Ending(error=self._signal)
        if main.cancelled():
            return Ending(error=asyncio.CancelledError())
        if main.result().error is None and (forgotten := self._find_forgotten()):
            message = f"{forgotten.title} was never awaited. Await it, or pass it to gather."
            return Ending(error=UsageError(message))
        for task in self._failed if main.result().error else ():
            task.trail.note_escape(cast(BaseException, task.exception()))
        return main.result()  # type: ignore[no-any-return]

    def current_task(self) -> Task:
        task = self.dispatcher.current_task(f"The context of {self.scope}")
        if (owner := task.numbering.owner) is not self:
            raise UsageError(
                f"The context of {self.scope} was used inside {owner.scope}. A child or a "
                "branch must use the context that it is given, and that context ends with it."
            )
        return task

    def start(self, act: Callable[[Scope], T], title: str, record: str | None) -> Operation[T]:
        """Called by the task whose operation it is."""
        if self._is_over.is_set():  # a task that cleans up must record nothing
            raise asyncio.CancelledError
        operation = Operation(self, self.current_task(), act, title, record)
        self.operations.add(operation)
        self._unawaited[operation] = None
        operation.run()
        return operation

    def adopt(self, task: Task) -> None:
        self._tasks.add(task)
        self.dispatcher.tasks.add(task)

    def release(self, task: Task) -> None:
        task.numbering.was_cancelled |= task.cancelled()
        self._tasks.discard(task)
        self.dispatcher.tasks.discard(task)
        self.dispatcher.check_soon()
        if task.get_stack(limit=1):  # it raised; to ask for the error would count as handling it
            self._failed.append(task)

    def halt(self, signal: BaseException) -> None:
        self._signal = self._signal or signal
        self._finish()

    def cancel_steps(self) -> None:
        for operation in list(self.operations):
            if operation.body:
                operation.body.cancel_steps()
            elif operation.fiber:
                operation.fiber.cancel()

    def note_stop(self, operation: Operation[Any]) -> None:
        if operation.ending:
            self.operations.discard(operation)
        self._has_stopped.set()

    def note_awaited(self, operation: Operation[Any]) -> None:
        self._unawaited.pop(operation, None)

    async def settle(self, operation: Operation[Any]) -> None:
        """Returns when it has ended or parked."""
        while operation.fiber:
            await self._next_stop()

    async def _next_stop(self) -> None:
        self._has_stopped.clear()
        await self._has_stopped.wait()

    def _finish(self) -> None:
        if self._is_over.is_set():
            return
        self._is_over.set()
        if self._has_begun:
            self.dispatcher.note_start()
        # At once, so that no task goes on to see what an operation makes of the end.
        for task in self._tasks:
            task.cancel()
        for operation in list(self.operations):
            operation.drop()

    async def _close(self) -> None:
        for _ in range(_CANCELLINGS):  # after that, a task that will not end is left to itself
            if self._tasks:
                for task in (await asyncio.wait(self._tasks, timeout=GRACE_SECONDS))[1]:
                    task.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(GRACE_SECONDS if self.dispatcher.is_urgent else None):
                while self.operations:
                    await self._next_stop()

    def _find_forgotten(self) -> Operation[Any] | None:
        """An error or a cancellation may have kept its task from getting to the await."""
        for operation in self._unawaited:
            numbering = operation.numbering
            if not numbering.was_cancelled and numbering.errors_seen == operation.errors_before:
                return operation
        return None
