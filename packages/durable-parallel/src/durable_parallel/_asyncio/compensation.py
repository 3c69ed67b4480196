"""A compensating block in async code.

When the block fails, other tasks may still be at work in it. An undo step must not overtake the
step that it undoes, so the block ends in three stages:

1. Cancel the tasks and operations that were started in the block, and wait for them to clean up.
2. Wait for the steps that were running. They are spared, and go on to their end. So does the
   undoing that a cancelled batch had begun.
3. Run the undo steps, newest first, as one operation that we never cancel.
"""

from collections.abc import Awaitable, Callable
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast

from durable_core import Compensation, Context, UsageError
from durable_core.extend.operations import Scope, is_cancellation
from durable_parallel._asyncio.calls import OperationCall

if TYPE_CHECKING:
    from durable_parallel._asyncio.nursery import Nursery

C = TypeVar("C")  # This is always `AsyncContext`, whose module imports this one.


class AsyncCompensation(Compensation, Generic[C]):
    """The undo steps of an `async with ctx.compensating()` block."""

    def __init__(self, nursery: "Nursery") -> None:
        self._nursery = nursery
        self._numbering = nursery.current_task().numbering
        super().__init__(self._numbering.scope)

    def add_child(
        self,
        fn: Callable[[C], Awaitable[object]] | Callable[[Context], object],
        *,
        name: str | None = None,
    ) -> None:
        """Add an undo function that gets a context of its own, so that it may invoke or wait.

        Args:
            fn: Called as `fn(ctx)` if the block fails. It may be plain or async.
            name: The name of the child context in the history.

        Raises:
            UsageError: If it is called from another task than the one that opened the block.
        """
        super().add_child(cast(Any, fn), name=name)

    def _check_caller(self) -> None:
        if self._nursery.current_task().numbering is not self._numbering:
            raise UsageError(
                "An undo was added from another task than its block's, so the order of the undo "
                "steps would depend on timing. Give that task a compensating block of its own."
            )

    def __enter__(self) -> Self:
        raise UsageError("In async code, write: async with ctx.compensating() as undo.")

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Never called, but a `with` statement looks for it before it calls `__enter__`."""

    async def __aenter__(self) -> Self:
        self._task = self._nursery.current_task()
        self._undos.enter(self._task.provenance)
        return self

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        from asyncio import CancelledError  # Plain programs load this module too.

        self._undos.leave(self._task.provenance)
        if error is None:
            cancelled = self._task.take_unseen_cancellation()
            if cancelled is None:
                self._undos.unwind(self._scope, None)
                return
            await self._undo(cancelled)
            raise cancelled
        if self._nursery.is_over:  # As when the invocation suspends, which undoes nothing.
            return

        if self._nursery.dispatcher.continuation is not None:
            error = self._failure_while_continuing(error)
            if error is None:
                return

        if isinstance(error, CancelledError):
            format1 = self._nursery.dispatcher.format1
            format1.note_cancellation()
            if format1.went_on_after_cancelling(self._scope):
                return
        elif not isinstance(error, Exception) and not is_cancellation(error):
            return

        await self._undo(error)

    def _failure_while_continuing(self, error: BaseException) -> BaseException | None:
        """Return the error for which to undo, or None if only `continue_as_new` ends the block."""
        from durable_parallel._asyncio.continuing import other_errors_in

        dispatcher = self._nursery.dispatcher
        assert dispatcher.continuation is not None
        provenance = self._task.provenance
        is_in_failed_block = not dispatcher.blocks_being_undone.isdisjoint(provenance.blocks)
        is_failing = self._task in dispatcher.continuation.failing
        if is_failing or is_in_failed_block or provenance.undoes:
            return other_errors_in(error) or error
        return other_errors_in(error) or dispatcher.continuation.error

    async def _undo(self, error: BaseException) -> None:
        dispatcher = self._nursery.dispatcher
        self._task.is_undoing = True
        dispatcher.blocks_being_undone.add(self._undos.key)
        if dispatcher.continuation is not None:
            dispatcher.continuation.failing.add(self._task)
        try:
            await self._run_stages(error)
        finally:
            self._task.is_undoing = False
            dispatcher.blocks_being_undone.discard(self._undos.key)

    async def _run_stages(self, error: BaseException) -> None:
        from asyncio import CancelledError

        from durable_parallel._asyncio.cancelling import wait_despite_cancelling
        from durable_parallel._asyncio.fibers import wait_on_loop
        from durable_parallel._asyncio.undoing import park_until_ended

        nursery = self._nursery
        cancelled = nursery.cancel_block(self._undos.key)
        await wait_despite_cancelling(cancelled)
        still_running = nursery.unended_in_block(self._undos.key)
        lasting = [operation for operation in still_running if operation.may_outlast_cancelling]

        def run_undo_steps(scope: Scope) -> None:
            # The fiber waits, and not the task, because the end of a cancelled step is no event.
            park_until_ended(lasting)
            if still_running:
                wait_on_loop(nursery.wait_until_ended(still_running))
            self._undos.unwind(scope, error)

        call = OperationCall(run_undo_steps, "An undo", has_own_record=False, is_cancellable=False)
        undoing = nursery.start(call, is_undo=True)
        try:
            await wait_despite_cancelling([undoing])
        except CancelledError as cancellation:
            # The task was cancelled while it undid. That must not hide a failed undo step.
            if not undoing.cancelled():
                cancellation.__cause__ = undoing.exception() or error.__cause__
            raise
        undoing.result()
