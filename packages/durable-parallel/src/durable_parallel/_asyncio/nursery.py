"""Runs the async function of a handler, a child context or a branch, and all that it starts.

As in trio, a nursery is the owner of a group of tasks, none of which outlives it. That matters
here because nothing may be written inside a context once the context's own end is stored.

    open ------ the function ends ------> closing ------> over ------> closed: `wait` returns
      |                                                    ^
      +------------- `halt`, as for a suspension ----------+

    open       Tasks may start operations.
    closing    What is left has been cancelled. Events are still delivered, so that child contexts
               and compensating blocks can clean up. Only undo steps may start.
    over       Nothing may start. All tasks are cancelled, and all operations are dropped.
    closed     The tasks have ended, and the steps that were running have been stored.

Suppose that a handler returns while task A sleeps inside a compensating block, and task B awaits a
running step. Closing cancels both, and waits for A, which runs its undo steps. B ends at once, but
its step is spared. The nursery is then over, and it is closed once that step is stored.
"""

import asyncio
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any, cast

from durable_core import Cancelled, DurableError, UsageError
from durable_core.extend.operations import (
    ContinueAsNew,
    Provenance,
    Scope,
    find_cancelled,
    is_cancellation,
)
from durable_parallel._asyncio.calls import OperationCall
from durable_parallel._asyncio.cancelling import cancel_unless_cleaning_up, wait_despite_cancelling
from durable_parallel._asyncio.collector import full_collections
from durable_parallel._asyncio.continuing import Continuation, other_errors_in
from durable_parallel._asyncio.dispatcher import Dispatcher
from durable_parallel._asyncio.endings import Ending
from durable_parallel._asyncio.fibers import FiberGate
from durable_parallel._asyncio.numbering import TaskNumbering, short_key
from durable_parallel._asyncio.operation import OperationFuture
from durable_parallel._asyncio.order import Event, Source
from durable_parallel._asyncio.receiving import ReceiveFuture, ReceivingTask
from durable_parallel._asyncio.routing import current_dispatcher
from durable_parallel._asyncio.shared_loop import GRACE_SECONDS
from durable_parallel._asyncio.states import Stop
from durable_parallel._asyncio.tasks import AnyCoroutine, DurableTask, TrackedFuture
from durable_parallel._asyncio.undoing import run_and_finish_undoing
from durable_parallel._journal.gate import Abandoned

_MAX_CANCELLINGS = 3  # A task that survives this many cancellations is abandoned.
_MIN_CALLS_BEFORE_PRUNING = 100


class Nursery:
    """One run of an async function, with its tasks and their operations.

    The start of a child context's function is an `Event`, so that it has its place in the order.
    """

    source = Source.SDK

    def __init__(
        self,
        dispatcher: Dispatcher,
        scope: Scope,
        body: AnyCoroutine,
        child_operation: OperationFuture | None = None,
    ) -> None:
        """Prepare to run `body` in `scope`. A handler or a branch has no `child_operation`."""
        self.dispatcher = dispatcher
        self.scope = scope
        self.first_count = scope.count
        """How many positions of the scope were taken before the function began."""
        self.journal = FiberGate(dispatcher.journal, is_sealed=scope.identity.closed)
        self.is_closing = False
        self.is_over = False

        self.key = ""
        self.call_number = 0
        self.enclosing: tuple[Event, ...] = ()
        if child_operation is not None:
            self.key = short_key("start", child_operation.key, scope.identity.id, scope.count)
            self.call_number = child_operation.call_number
            self.enclosing = (*child_operation.enclosing, child_operation)

        self._context_title = f"The context of {scope}"
        self._body = body
        self._child_operation = child_operation
        self._variables = copy_context()
        self._main_task: DurableTask | None = None

        # These dicts serve as ordered sets, so that cancelling goes in the same order every time.
        self._tasks: dict[DurableTask, None] = {}
        self._unended: dict[OperationFuture, None] = {}
        """The operations that have no ending yet."""
        self._unended_by_task: dict[TaskNumbering, dict[OperationFuture, None]] = {}
        """The same operations by their caller, so that cancelling a task looks at its own only."""
        self._called: dict[OperationFuture, None] = {}
        """The operations that were called. `_prune_called` drops those that need nothing more."""
        self._prune_called_above = _MIN_CALLS_BEFORE_PRUNING
        self._failed: list[TrackedFuture] = []

        self._ending = Ending(error=asyncio.CancelledError())
        """How the function ended. The first value stands if it never began."""
        self._signal: BaseException | None = None
        """What halted the nursery. It outranks the function's own ending."""
        self._became_over = asyncio.Event()
        self._an_operation_ended = asyncio.Event()

    # Running the function.

    def ended_at(self) -> float:
        return 0

    def deliver(self) -> None:
        """Start the function, in the main task."""
        numbering = TaskNumbering(self)
        provenance = self.scope.routine.provenance.fork()
        self._variables.run(current_dispatcher.set, self.dispatcher)
        task = self._add_task(
            self._run_body(), numbering, numbering.key, provenance, self._variables
        )
        if self._child_operation is not None:
            task.follows_retry = self._child_operation.follows_retry
        self._main_task = task
        if self.dispatcher.wind_up is not None:
            task.is_cancellable = self.scope.routine.is_cancellable
            self.dispatcher.wind_up.add_nursery(self)

    @property
    def is_cancellable(self) -> bool:
        """Whether the function itself may yet be handed `Cancelled`."""
        has_had_it = self._main_task is not None and self._main_task.is_winding_up
        return self.scope.routine.is_cancellable and not has_had_it

    @property
    def is_rebuilding(self) -> bool:
        """Whether its context has finished, and runs again only to rebuild its result."""
        return self.scope.identity.closed

    def unfinished_tasks(self) -> list[DurableTask]:
        return list(self._tasks)

    def unfinished_operations(self) -> list[OperationFuture]:
        return [operation for operation in self._called if not operation.done()]

    async def wait(self) -> Ending:
        """Wait until the nursery has closed, and return how its function ended."""
        cancellation = None
        while True:  # Leaving at a cancellation would strand the tasks, half cancelled.
            try:
                await self._became_over.wait()
                await self._wait_until_closed()
                break
            except asyncio.CancelledError as error:
                cancellation = error
                self.dispatcher.halt(Abandoned())
        if self._main_task is None or self._main_task.done():
            self._body.close()  # If it never began, Python would warn that it was never awaited.
        if cancellation is not None:
            raise cancellation

        self._update_scope()
        if self._signal is not None:
            return Ending(error=self._signal)
        if self._ending.error:
            self._note_unseen_failures()
        return self._ending

    async def _run_body(self) -> None:
        self._ending = await Ending.of_awaitable(self._body)
        if self.is_over:
            return

        if self.dispatcher.wind_up is not None:
            await self._finish_winding_up()
            if self.is_over:
                return

        is_top = self._child_operation is None
        continuation = self.dispatcher.continuation
        if is_top and continuation is not None:
            await self._finish_unwinding(continuation)
            if self.is_over:
                return

        error = self._ending.error
        forgotten = None
        if error is None and continuation is None:
            forgotten = self._find_forgotten_operation()
        if forgotten is not None:
            message = f"{forgotten.title} was never awaited. Await it, or pass it to gather."
            self._ending = Ending(error=UsageError(message))
        elif error is None or isinstance(error, Exception) or is_cancellation(error):
            await self._cancel_leftovers()

        if is_top and self._ending.error is None and self._signal is None:
            self._signal = self.dispatcher.refusal_for_unvisited()
        self._become_over()

    async def _finish_winding_up(self) -> None:
        """Let the tasks finish that have been handed `Cancelled`, though the function has ended."""
        main_task = self._main_task
        assert main_task is not None
        error = self._ending.error
        if error is None:
            self._ending = self._ending._replace(error=main_task.take_unseen_cancellation())
        elif find_cancelled(error) is not None:
            main_task.note_cancelled()
        main_task.is_cancellable = False  # What it awaits from here on is our own.
        with suppress(asyncio.CancelledError):
            while True:  # Further tasks may be handed it meanwhile.
                others = [task for task in self._tasks if task is not main_task]
                winding_up = [task for task in others if task.is_winding_up and not task.done()]
                if not winding_up:
                    return
                await wait_despite_cancelling(winding_up)

    async def _finish_unwinding(self, continuation: Continuation) -> None:
        """Let the caller of `continue_as_new` run its `finally` blocks, and settle the ending."""
        others = [task for task in continuation.unwinding if task is not self._main_task]
        with suppress(asyncio.CancelledError):
            await wait_despite_cancelling(others)
        error = self._ending.error
        if error is not None:
            # If there is no other error, core finds the signal in the scope, and hands over.
            self._ending = Ending(error=other_errors_in(error) or continuation.error)

    def _find_forgotten_operation(self) -> OperationFuture | None:
        """Return an operation that was never awaited, although its task had the chance."""
        for operation in self._called:
            if operation.is_awaited or operation.cancelled() or operation.stop is Stop.CANCELLED:
                continue
            # An error or a cancellation may have kept the task from getting to its `await`.
            numbering = operation.numbering
            has_seen_error = numbering.errors_seen > operation.errors_seen_at_start
            if not numbering.was_cancelled and not has_seen_error:
                return operation
        return None

    def _update_scope(self) -> None:
        """Let the blocking code that waited for the function go on from where that ended."""
        routine = self.scope.routine
        main_task = self._main_task
        if main_task is not None:
            self.scope.catch_up(main_task.numbering.scope)
            routine.join(main_task.numbering.scope.routine)
            routine.is_cancellable = self.is_cancellable
            routine.provenance.seen = main_task.provenance.seen
            if self._child_operation is not None and main_task.follows_retry:
                self._child_operation.follows_retry = True
        if self.dispatcher.pure_results.has_unstored:
            routine.note_unstored()

    def _note_unseen_failures(self) -> None:
        """Record the errors that the function's own may hide, so that a retry reopens them too."""
        for future in self._failed:
            if future.done() and not future.cancelled() and future.may_fail_unseen:
                error = cast(BaseException, future.exception())
                future.provenance.note_escape(error)

    # Its tasks.

    def current_task(self) -> DurableTask:
        """Return the running task, or raise `UsageError` if it may not use this context."""
        task = self.dispatcher.current_task(self._context_title)
        if task.owner is not self:
            other = cast(Nursery, task.owner)
            raise UsageError(
                f"{self._context_title} was used inside {other.scope}. A child or a "
                "branch must use the context that it is given, and that context ends with it."
            )
        return task

    def start_task(
        self,
        coroutine: AnyCoroutine | OperationFuture | ReceiveFuture,
        creator: DurableTask,
        **options: Any,
    ) -> DurableTask:
        """Create the task that `creator` has asked for with `create_task`."""
        variables = options.pop("context", None) or copy_context()
        if variables.get(current_dispatcher) is not self.dispatcher:
            variables.run(current_dispatcher.set, self.dispatcher)

        if creator.is_cancellable:
            creator.note_new_work()

        task_class = DurableTask
        receiving = None
        if isinstance(coroutine, ReceiveFuture):
            task_class = ReceivingTask
            receiving = coroutine
            coroutine = receiving.as_coroutine()

        operation = None
        if isinstance(coroutine, OperationFuture):
            # The operation has its position already, so its task is not counted.
            operation = coroutine
            operation.is_awaited = True
            coroutine = _await_operation(operation)
            numbering = creator.numbering
            key = operation.key
        else:
            numbering = creator.numbering.for_new_task(coroutine)
            key = numbering.key
            if creator.is_cancellable and creator.is_overdue:
                coroutine.close()
                coroutine = _raise_cancelled()

        task = self._add_task(
            coroutine, numbering, key, creator.fork_provenance(), variables, task_class, **options
        )
        task.wrapped_operation = operation
        if receiving is not None:
            cast(ReceivingTask, task).receiving = receiving
            # If the task is cancelled before it begins, nothing else would end the future.
            asyncio.Task.add_done_callback(task, lambda _: receiving.cancel(), context=variables)
        task.follows_retry = creator.follows_retry
        task.is_cancellable = creator.is_cancellable
        return task

    def _add_task(
        self,
        coroutine: AnyCoroutine,
        numbering: TaskNumbering,
        key: str,
        provenance: Provenance,
        variables: Context,
        task_class: type[DurableTask] = DurableTask,
        **options: Any,
    ) -> DurableTask:
        loop = self.dispatcher.shared_loop.loop
        task = task_class(
            coroutine, self, numbering, key, provenance, variables, loop=loop, **options
        )
        self._tasks[task] = None
        self.dispatcher.monitor.add(task)
        return task

    def on_task_done(self, task: DurableTask) -> None:
        del self._tasks[task]
        self.dispatcher.monitor.remove(task)
        # A task that is cancelled before it begins runs none of its code. The first two cases
        # make up for that, and otherwise change nothing.
        if task is self._main_task:
            self._become_over()
        elif task.wrapped_operation is not None:
            task.wrapped_operation.cancel()
        else:
            task.numbering.note_task_done()
            if task.cancelled():
                self._cancel_unawaited_operations_of(task)

        if self.dispatcher.continuation is not None and not self.is_over:
            self.dispatcher.continuation.on_task_done(task)

        # Only a task that raised keeps a stack. Asking for the error would count as handling it.
        if task.get_stack(limit=1):
            self._failed.append(task)

    def _cancel_unawaited_operations_of(self, task: DurableTask) -> None:
        task.numbering.was_cancelled = True
        if not self.is_over:
            self.dispatcher.format1.note_cancellation()
        for operation in list(self._unended_by_task.get(task.numbering, ())):
            if not operation.is_awaited:
                operation.cancel()

    # Its operations.

    def start(self, call: OperationCall, is_undo: bool = False) -> OperationFuture:
        """Start an operation of the running task."""
        if self.is_over or (self.is_closing and not is_undo):
            raise asyncio.CancelledError
        if call.may_hold_undo:
            call = call._replace(run=partial(run_and_finish_undoing, call.run))
        task = self.current_task()
        if task.is_cancellable:
            task.note_new_work()
        operation = OperationFuture(self, task, call)
        operation.is_undoing = is_undo
        continuation = self.dispatcher.continuation
        if continuation is not None and task not in continuation.unwinding:
            operation.spare_steps()
        operation.start()
        if operation.ending is None:
            self._unended[operation] = None
            self._unended_by_task.setdefault(operation.numbering, {})[operation] = None
        if len(self._called) > self._prune_called_above:
            self._prune_called()
        self._called[operation] = None
        return operation

    def _prune_called(self) -> None:
        """Forget the operations that need nothing more, so that a long run keeps no results."""
        kept: dict[OperationFuture, None] = {}
        for operation in self._called:
            is_finished = operation.is_awaited and operation.done() and operation.ending is not None
            if not is_finished:
                kept[operation] = None
        self._called = kept
        if not self.is_over:
            full_collections.space_out(self, 2 * len(kept))  # This runs again when they double.
        self._prune_called_above = 2 * len(kept) + _MIN_CALLS_BEFORE_PRUNING

    def on_operation_end(self, operation: OperationFuture) -> None:
        assert operation.ending is not None
        if operation in self._unended:
            del self._unended[operation]
            of_same_task = self._unended_by_task[operation.numbering]
            del of_same_task[operation]
            if not of_same_task:
                del self._unended_by_task[operation.numbering]
        if isinstance(operation.ending.error, DurableError):
            self._failed.append(operation)
        self._an_operation_ended.set()

    def on_operation_delivered(self, operation: OperationFuture) -> None:
        if operation.is_awaited:
            self._called.pop(operation, None)
        if operation.continues_as_new and operation.stop is Stop.NONE and not self.is_closing:
            self._begin_continuing(operation)

    def _begin_continuing(self, call: OperationFuture) -> None:
        """Begin to unwind the handler, since a `continue_as_new` has raised its signal."""
        assert self._main_task is not None
        assert call.ending is not None
        dispatcher = self.dispatcher
        self.scope.continuation = cast(ContinueAsNew, call.ending.error)
        call.pass_provenance_to(self._main_task)
        if dispatcher.continuation is None:
            dispatcher.continuation = Continuation(self._main_task, dispatcher.monitor.tasks)
        self.spare_steps()
        dispatcher.continuation.pass_on_from(call)

    async def wait_until_ended(self, operations: list[OperationFuture]) -> None:
        """Wait until these operations have ended, which may be long after they were cancelled."""
        for operation in operations:
            while operation.ending is None:
                self._an_operation_ended.clear()
                await self._an_operation_ended.wait()

    # Cancelling and closing.

    def cancel(self) -> None:
        """Cancel the function, which may then clean up with operations."""
        if self._main_task is None:
            self._become_over()
        elif not self.is_closing:
            self._main_task.cancel()

    def halt(self, signal: BaseException) -> None:
        """End with `signal`, unless there is an earlier one. No more operations can start."""
        if self._signal is None:
            self._signal = signal
        self._become_over()

    def spare_steps(self) -> None:
        """Let the running steps go on to their end, since it is we who cancel and not the user."""
        for operation in self._unended:
            operation.spare_steps()

    def interrupt_steps(self) -> None:
        """Cancel the coroutines of all running async steps, also in child contexts."""
        for operation in list(self._unended):
            operation.interrupt_steps()

    def unended_in_block(self, block_key: str) -> list[OperationFuture]:
        """Return the operations that were started in a compensating block, and have not ended."""
        return [
            operation for operation in self._unended if block_key in operation.provenance.blocks
        ]

    def cancel_block(self, block_key: str) -> list[TrackedFuture]:
        """Cancel and return all that was started in a compensating block. Running steps go on."""
        for operation in self.unended_in_block(block_key):
            operation.spare_steps()
        everything: list[TrackedFuture] = [*self._tasks, *self._called]
        in_block = [future for future in everything if block_key in future.provenance.blocks]
        cancel_unless_cleaning_up(in_block)
        return in_block

    async def _cancel_leftovers(self) -> None:
        """Cancel what the function left behind, and wait for whatever may have steps to undo."""
        self.is_closing = True
        other_tasks = [task for task in self._tasks if task is not self._main_task]
        children = [
            operation
            for operation in self._called
            if operation.is_child_context and not operation.done()
        ]
        outer_blocks = self.scope.routine.provenance.blocks
        tasks_in_blocks = [
            task
            for task in other_tasks
            if task.provenance.blocks != outer_blocks or task.is_undoing
        ]

        self.spare_steps()
        cancel_unless_cleaning_up([*other_tasks, *children])
        with suppress(asyncio.CancelledError):
            await wait_despite_cancelling([*tasks_in_blocks, *children])
            await self._wait_for_undoing()

    async def _wait_for_undoing(self) -> None:
        """Wait for the operations that nobody awaits, but which may have undoing to finish."""
        if self.is_over:
            return
        lasting = [operation for operation in self._unended if operation.may_outlast_cancelling]
        if not lasting:
            return
        for operation in list(self._unended):
            if not (operation.is_child_context and operation in lasting):
                operation.drop()
        closing = self.dispatcher.arrivals.closing_contexts
        if self._child_operation is not None:
            closing[self] = lasting
        try:
            await self.wait_until_ended(lasting)
        finally:
            closing.pop(self, None)

    def _become_over(self) -> None:
        if self.is_over:
            return
        self.is_over = True
        full_collections.restore(self)
        self._became_over.set()
        self.dispatcher.order.forget(self)
        if self._child_operation is None:
            self.dispatcher.is_ending = True
        else:
            self._child_operation.note_body_over()

        if self.dispatcher.wind_up is not None:
            self.dispatcher.wind_up.remove_nursery(self)

        # The tasks are cancelled first, so that none sees what dropping does to its operation.
        running_task = asyncio.current_task(self.dispatcher.shared_loop.loop)
        for task in self._tasks:
            if task is not running_task:
                task.cancel()
        for operation in list(self._called):
            if operation.ending is None or not operation.done():
                operation.drop()

    async def _wait_until_closed(self) -> None:
        for _ in range(_MAX_CANCELLINGS):
            if not self._tasks:
                break
            _done, survivors = await asyncio.wait(self._tasks, timeout=GRACE_SECONDS)
            for task in survivors:
                task.cancel()

        timeout = None
        if self.dispatcher.must_end_quickly:
            timeout = GRACE_SECONDS
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self.wait_until_ended(list(self._unended))


async def _raise_cancelled() -> None:
    """Stand in for the code of a task that an overdue one has started. See winding_up.py."""
    cast(DurableTask, asyncio.current_task()).note_cancelled()
    raise Cancelled


async def _await_operation(operation: OperationFuture) -> Any:
    return await operation
