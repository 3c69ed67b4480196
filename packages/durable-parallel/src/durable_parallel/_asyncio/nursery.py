"""Runs one async function that has a context, and settles what it started before that closes."""

import asyncio
import sys
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import Context, copy_context
from typing import Any, cast

from durable_core import DurableError, UsageError
from durable_core.extend.operations import Scope, Trail
from durable_parallel._asyncio import fibers
from durable_parallel._asyncio.dispatcher import Dispatcher
from durable_parallel._asyncio.fibers import GRACE_SECONDS, Ending, FiberGate
from durable_parallel._asyncio.operation import Call, Operation
from durable_parallel._asyncio.order import OWN, Event
from durable_parallel._asyncio.tasks import Numbering, Task, Tracked, short_key
from durable_parallel._journal.gate import Cancelled

Body = Coroutine[Any, Any, Any]
_CANCELLINGS = 3


class Nursery:
    """One run of an async function, with the tasks that it starts. A child's start is an event."""

    source = OWN

    def __init__(
        self, dispatcher: Dispatcher, scope: Scope, body: Body, child: Operation | None = None
    ) -> None:
        self.dispatcher, self.scope, self.first_count = dispatcher, scope, scope.count
        self.journal = FiberGate(dispatcher.journal, is_sealed=scope.identity.closed)
        self.around: tuple[Event, ...] = (*child.around, child) if child else ()
        self.key = short_key("start", child.key, scope.identity.id, scope.count) if child else ""
        self.number = child.number if child else 0
        self.is_closing = self.is_over = False
        self.operations: dict[Operation, None] = {}
        """Those whose fibers have not ended."""
        self.tasks: dict[Task, None] = {}
        self._body, self._child, self._variables = body, child, copy_context()
        self._main: Task | None = None
        self._called: dict[Operation, None] = {}
        """Those that may still be running, or may never be awaited."""
        self._most_called = 100
        self._failed: list[Tracked] = []
        self._signal: BaseException | None = None
        self._ending = Ending(error=asyncio.CancelledError())
        self._has_finished = asyncio.Event()
        self._has_ended_one = asyncio.Event()

    def ended_at(self) -> float:
        return 0

    def deliver(self) -> None:
        """Start the function."""
        numbering, trail = Numbering(self), self.scope.routine.trail.fork()
        self._variables.run(fibers.scheduler.set, self.dispatcher)
        self._main = self._adopt(self._run_main(), numbering, numbering.key, trail, self._variables)
        self._main.follows_retry = self._child is not None and self._child.follows_retry

    async def wait(self) -> Ending:
        cancellation = None
        while True:  # to leave sooner would strand its tasks, half cancelled
            try:
                await self._has_finished.wait()
                await self._close()
                break
            except asyncio.CancelledError as error:
                cancellation = error
                self.dispatcher.halt(Cancelled())
        if self._main is None or self._main.done():
            self._body.close()  # it may have been cancelled before it began
        if cancellation:
            raise cancellation
        if main := self._main:
            self.scope.catch_up(main.numbering.scope)
            self.scope.routine.join(main.numbering.scope.routine)
            self.scope.routine.trail.seen = main.trail.seen
            if self._child:
                self._child.follows_retry |= main.follows_retry
        if self.dispatcher.has_unstored:
            self.scope.routine.note_unstored()
        if self._signal is not None:
            return Ending(error=self._signal)
        for failed in self._failed if self._ending.error else ():
            if failed.done() and not failed.cancelled() and failed.runs_apart:
                failed.trail.note_escape(cast(BaseException, failed.exception()))
        return self._ending

    def current_task(self) -> Task:
        task = self.dispatcher.current_task(f"The context of {self.scope}")
        if (owner := task.numbering.owner) is not self:
            raise UsageError(
                f"The context of {self.scope} was used inside {owner.scope}. A child or a "
                "branch must use the context that it is given, and that context ends with it."
            )
        return task

    def start(
        self, act: Callable[[Scope], Any], title: str, *, is_undo: bool = False, **kind: Any
    ) -> Operation:
        """Called by the task whose operation it is."""
        if self.is_over or (self.is_closing and not is_undo):  # it must record nothing more
            raise asyncio.CancelledError
        operation = Operation(self, self.current_task(), Call(act, title, **kind))
        operation.is_undoing = is_undo
        operation.start()
        if operation.ending is None:
            self.operations[operation] = None
        if len(self._called) > self._most_called:
            self._called = {
                each: None
                for each in self._called
                if not (each.is_awaited and each.done() and each.ending)
            }
            self._most_called = 2 * len(self._called) + 100
        self._called[operation] = None
        return operation

    def start_task(self, coroutine: Any, creator: Task, **options: Any) -> Task:
        variables = options.pop("context", None) or copy_context()
        if variables.get(fibers.scheduler) is not self.dispatcher:
            variables.run(fibers.scheduler.set, self.dispatcher)
        operation = coroutine if isinstance(coroutine, Operation) else None
        if operation:
            operation.is_awaited = True
            coroutine, numbering, key = _await(operation), creator.numbering, operation.key
        else:
            numbering = creator.numbering.branch_off(coroutine)
            key = numbering.key
        task = self._adopt(coroutine, numbering, key, creator.trail.fork(), variables, **options)
        task.operation, task.follows_retry = operation, creator.follows_retry
        return task

    def release(self, task: Task) -> None:
        self.tasks.pop(task)
        self.dispatcher.forget(task)
        if task is self._main:  # it may have been cancelled before it began
            self._finish()
        elif task.operation:
            task.operation.cancel()
        elif task.cancelled():
            task.numbering.was_cancelled = True
            if not self.is_over:
                self.dispatcher.order.note_cancelling()
            for operation in [each for each in self.operations if each.numbering is task.numbering]:
                if not operation.is_awaited:
                    operation.cancel()
        if task.get_stack(limit=1):  # it raised; to ask for the error would count as handling it
            self._failed.append(task)

    def settle(self, block: str) -> list[Tracked]:
        """Cancel all that was started in a compensating block, and return that."""
        self.spare_steps(block)
        started: list[Tracked] = [*self.tasks, *self._called]
        return _cancel([each for each in started if block in each.trail.blocks])

    @staticmethod
    async def finish(futures: list[Any]) -> None:
        """Wait for them, also through a cancellation, which the caller is already acting on."""
        cancellation = None
        while unfinished := [each for each in futures if not each.done()]:
            try:
                with _shielded_from_anyio():
                    await asyncio.wait(unfinished)
            except asyncio.CancelledError as error:
                cancellation = error
        if cancellation:
            raise cancellation

    def note_end(self, operation: Operation) -> None:
        self.operations.pop(operation, None)
        if operation.ending and isinstance(operation.ending.error, DurableError):
            self._failed.append(operation)
        self._has_ended_one.set()

    async def wait_for_fibers(self, operations: list[Operation]) -> None:
        for operation in operations:
            while operation.ending is None:
                self._has_ended_one.clear()
                await self._has_ended_one.wait()

    def cancel(self) -> None:
        if self._main is None:
            self._finish()
        elif not self.is_closing:
            self._main.cancel()

    def halt(self, signal: BaseException) -> None:
        self._signal = self._signal or signal
        self._finish()

    def spare_steps(self, block: str | None = None) -> None:
        """When we cancel, and not the user, an attempt that is under way goes on to its end."""
        for operation in self.operations:
            if block is None or block in operation.trail.blocks:
                operation.is_spared = True
                if operation.body:
                    operation.body.spare_steps()

    def cancel_steps(self) -> None:
        for operation in list(self.operations):
            if operation.body:
                operation.body.cancel_steps()
            elif operation.fiber:
                operation.fiber.cancel()

    def _adopt(
        self,
        coroutine: Any,
        numbering: Numbering,
        key: str,
        trail: Trail,
        variables: Context,
        **options: Any,
    ) -> Task:
        loop = self.dispatcher.home.loop
        task = Task(coroutine, numbering, key, trail, loop=loop, context=variables, **options)
        self.tasks[task] = None
        self.dispatcher.tasks.add(task)
        return task

    async def _run_main(self) -> None:
        self._ending = await Ending.of(self._body)
        if self.is_over:
            return
        if self._ending.error is None and (forgotten := self._find_forgotten()):
            message = f"{forgotten.title} was never awaited. Await it, or pass it to gather."
            self._ending = Ending(error=UsageError(message))
        elif self._ending.error is None or isinstance(
            self._ending.error, Exception | asyncio.CancelledError
        ):
            # What is left is cancelled. Compensating blocks, also in children, are undone first.
            self.is_closing, blocks = True, self.scope.routine.trail.blocks
            others = [each for each in self.tasks if each is not self._main]
            children = [each for each in self._called if each.is_context and not each.done()]
            undoing = [each for each in others if each.trail.blocks != blocks or each.is_undoing]
            self.spare_steps()
            _cancel([*others, *children])
            with suppress(asyncio.CancelledError):
                await self.finish([*undoing, *children])
        if self._child is None and self._ending.error is None:
            self._signal = self._signal or self.dispatcher.find_unvisited()
        self._finish()

    def _finish(self) -> None:
        if self.is_over:
            return
        self.is_over = True
        self._has_finished.set()
        self.dispatcher.order.forget(self)
        if self._child:
            self._child.set_running(True)
        else:
            self.dispatcher.is_ending = True
        # At once, so that no task goes on to see what an operation makes of the end.
        for task in self.tasks:
            if task is not asyncio.current_task(self.dispatcher.home.loop):
                task.cancel()
        for operation in list(self._called):
            if not (operation.ending and operation.done()):
                operation.drop()

    async def _close(self) -> None:
        for _ in range(_CANCELLINGS):  # after that, a task that will not end is left to itself
            if self.tasks:
                for task in (await asyncio.wait(self.tasks, timeout=GRACE_SECONDS))[1]:
                    task.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(GRACE_SECONDS if self.dispatcher.is_urgent else None):
                await self.wait_for_fibers(list(self.operations))

    def _find_forgotten(self) -> Operation | None:
        """An error or a cancellation may have kept its task from getting to the await."""
        for operation in self._called:
            numbering = operation.numbering
            is_excused = numbering.was_cancelled or numbering.errors_seen > operation.errors_before
            if not (operation.is_awaited or operation.cancelled() or is_excused):
                return operation
        return None


async def _await(operation: Operation) -> Any:
    return await operation


def _cancel(futures: list[Tracked]) -> list[Tracked]:
    for each in futures:
        if not (each.is_cancelling or each.is_undoing):
            each.cancel()
    return futures


def _shielded_from_anyio() -> AbstractContextManager[object]:
    """Inside a scope that is cancelled, anyio would cancel every await again, without a pause."""
    anyio = sys.modules.get("anyio")
    return anyio.CancelScope(shield=True) if anyio else nullcontext()
