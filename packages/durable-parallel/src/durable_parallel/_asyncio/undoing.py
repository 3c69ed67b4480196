"""Finishes the undoing that a plain child context, a batch or a flow had begun when it was stopped.

The operation first unwinds, as any does that is cancelled. If the history then shows an open undo
mark in it, its fiber replays it with `only_undoes`, so that it starts nothing but undo steps:

    cancel --> unwind --> is a mark open? --no--> end as cancelled
                            ^          | yes
                            |          v
                          park <-- replay, until it has to wait

A replay of the whole invocation cancels the operation at the same point, and so comes here again.
Whoever cancels a child context waits for all this. Whoever cancels a batch or a flow goes on at
once, and it is the block or the context around it that waits before it ends.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import cast

from durable_core.extend.operations import Scope, Suspend
from durable_parallel._asyncio.fibers import current_fiber
from durable_parallel._asyncio.operation import OperationFuture
from durable_parallel._asyncio.operation_fiber import OperationFiber
from durable_parallel._asyncio.states import State, Stop
from durable_parallel._journal.gate import Abandoned

BlockingOperation = Callable[[Scope], object]


def run_and_finish_undoing(run: BlockingOperation, scope: Scope) -> object:
    """Run an operation in its fiber. If it is stopped, finish its undoing before it ends."""
    fiber = cast(OperationFiber, current_fiber())
    try:
        return run(scope)
    except (Abandoned, Suspend):
        if _operation_of(fiber).stop is not Stop.NONE and not fiber.gate.is_sealed:
            _finish_undoing(fiber, run)
        raise


def park_until_ended(others: list[OperationFuture]) -> None:
    """Park the calling operation until these have ended. The invocation may suspend meanwhile."""
    operation = _operation_of(cast(OperationFiber, current_fiber()))
    for other in others:
        while other.ending is None:
            if operation.stop is not Stop.NONE:
                raise Abandoned
            other.wake_at_end(operation)
            operation.suspension = Suspend({})
            operation.pause_as(State.PARKED)


def _operation_of(fiber: OperationFiber) -> OperationFuture:
    return cast(OperationFuture, fiber.operation)


def _finish_undoing(fiber: OperationFiber, run: BlockingOperation) -> None:
    operation = _operation_of(fiber)
    if operation.is_owner_over or not _is_undoing(fiber):
        return
    fiber.is_undoing_only = True
    fiber.is_cancelled = False
    fiber.gate.latch.is_stopping = False
    fiber.gate.is_admitted = False  # The order that led to the cancelling must be stored first.
    operation.routine.only_undoes = True
    operation.is_awaited = True

    while operation.is_finishing_undo:
        suspension = _replay(fiber, run)
        if not _is_undoing(fiber):
            return
        if suspension is None or not (suspension.awaits or suspension.out_of_time):
            fiber.gate.check()  # It raises if a history is only being checked.
            fiber.log_open_marks()
            return
        fiber.gate.park(suspension)


def _is_undoing(fiber: OperationFiber) -> bool:
    if not fiber.open_marks():
        return False
    fiber.gate.commit()  # The end of a mark may only have been posted.
    return bool(fiber.open_marks())


def _replay(fiber: OperationFiber, run: BlockingOperation) -> Suspend | None:
    """Run the operation again from its start. Return what it waits for, or None if it ends."""
    routine = _operation_of(fiber).routine
    routine.signal = None
    routine.is_live = False
    fiber.scope.count = fiber.count_at_start
    try:
        with suppress(Exception):  # Nobody sees the outcome of an operation that was stopped.
            run(fiber.scope)
    except Suspend as suspension:
        return suspension
    return None
