"""Runs the async function of a handler, child context or branch, for blocking code that waits.

Core calls such a function as it calls any other. If that returns a coroutine, its *body*, core
hands it to `run_body`. There are three cases:

    the function is                  it runs on                 under
    a handler, or a branch in a      the thread's own loop      a new dispatcher
      worker process
    a branch in this process         the handler's loop         a new dispatcher
    a child context                  the handler's loop         the dispatcher of its parent
"""

from collections.abc import Coroutine
from typing import Any, TypeVar, cast

from durable_core.extend.loops import run_to_end
from durable_core.extend.operations import DirectJournal, Scope
from durable_parallel._asyncio.context import make_async
from durable_parallel._asyncio.dispatcher import Dispatcher
from durable_parallel._asyncio.endings import Ending
from durable_parallel._asyncio.fibers import current_fiber, wait_on_loop
from durable_parallel._asyncio.nursery import Nursery
from durable_parallel._asyncio.operation import OperationFuture
from durable_parallel._asyncio.operation_fiber import OperationFiber
from durable_parallel._asyncio.routing import current_dispatcher, routed_to_dispatchers
from durable_parallel._asyncio.shared_loop import SharedLoop, current_shared_loop
from durable_parallel._asyncio.tasks import AnyCoroutine, make_task
from durable_parallel._journal.combining import shared_journal

T = TypeVar("T")


def run_body(scope: Scope, body: Coroutine[Any, Any, T]) -> T:
    """Return the result of `body`, run in `scope`. It may raise `Suspend`, as plain code does."""
    fiber = current_fiber()
    if isinstance(fiber, OperationFiber) and fiber.scope.routine is scope.routine:
        ending = _run_child_context(fiber, scope, body)
    else:
        ending = _run_with_new_dispatcher(scope, body)
    result: T = ending.unwrap()
    return result


def _run_child_context(fiber: OperationFiber, scope: Scope, body: AnyCoroutine) -> Ending:
    operation = cast(OperationFuture, fiber.operation)
    dispatcher = operation.dispatcher
    if scope.routine.has_unstored:
        dispatcher.pure_results.seen_count += 1
    nursery = Nursery(dispatcher, scope, body, operation)
    make_async(scope.context(), nursery)
    if scope.identity.kind.type:  # A virtual context has no record under which to list others.
        dispatcher.expect_records_in(scope)

    operation.enter_body(nursery)
    try:
        # The helper task's ending holds the ending of the function.
        ending: Ending = fiber.wait_on_task(nursery.wait()).unwrap()
        return ending
    finally:
        operation.leave_body()


def _run_with_new_dispatcher(scope: Scope, body: AnyCoroutine) -> Ending:
    shared_loop = current_shared_loop.get()
    if isinstance(scope.routine.journal, DirectJournal):
        # This is a handler. A loop that it has inherited belongs to another run, as in a test.
        shared_loop = None

    ending: Ending
    with shared_journal(scope.routine) as journal:
        dispatcher = Dispatcher(scope, journal)
        try:
            if shared_loop is None or shared_loop.is_closed:
                ending = run_to_end(_run_on_new_loop(dispatcher, body), keeps_tasks=True)
            else:
                ending = wait_on_loop(_run_top_nursery(shared_loop, dispatcher, body))
            _post_last_marker(dispatcher)
        finally:
            dispatcher.abandon()
    return ending


def _post_last_marker(dispatcher: Dispatcher) -> None:
    """Have the order stored ahead of the function's result, which rests on it."""
    scope = dispatcher.scope
    can_write = not scope.identity.closed and not dispatcher.journal.failure
    if can_write and dispatcher.markers.must_store:
        dispatcher.journal.post(*dispatcher.order.take_marker_updates())
        scope.routine.note_unstored()


async def _run_on_new_loop(dispatcher: Dispatcher, body: AnyCoroutine) -> Ending:
    shared_loop = SharedLoop()
    current_shared_loop.set(shared_loop)
    with routed_to_dispatchers(shared_loop, make_task):
        try:
            return await _run_top_nursery(shared_loop, dispatcher, body)
        finally:
            await shared_loop.close()


async def _run_top_nursery(
    shared_loop: SharedLoop, dispatcher: Dispatcher, body: AnyCoroutine
) -> Ending:
    current_dispatcher.set(None)  # This task only waits for the others, and runs on the real loop.
    nursery = Nursery(dispatcher, dispatcher.scope, body)
    make_async(dispatcher.scope.context(), nursery)
    dispatcher.begin(shared_loop, nursery)
    if dispatcher.scope.routine.is_cancellable:
        from durable_parallel._asyncio.winding_up import TaskWindUp

        dispatcher.wind_up = TaskWindUp(dispatcher)
    nursery.deliver()
    try:
        return await nursery.wait()
    finally:
        dispatcher.end()
