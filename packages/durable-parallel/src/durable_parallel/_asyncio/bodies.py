"""Where blocking code meets an async handler, child context or branch, and waits for it."""

from collections.abc import Coroutine
from typing import Any, TypeVar

from durable_core.extend.loops import run_to_end
from durable_core.extend.operations import DirectJournal, Scope
from durable_parallel._asyncio import fibers
from durable_parallel._asyncio.context import make_async
from durable_parallel._asyncio.dispatcher import Dispatcher
from durable_parallel._asyncio.fibers import Ending, EventLoop, event_loop
from durable_parallel._asyncio.nursery import Body, Nursery
from durable_parallel._asyncio.operation import OperationFiber
from durable_parallel._asyncio.tasks import make_task
from durable_parallel._journal.combining import shared_journal

T = TypeVar("T")


def run_body(scope: Scope, body: Coroutine[Any, Any, T]) -> T:
    """Block, or yield, until `body` ends. It raises `Suspend` as a plain function would."""
    routine, fiber = scope.routine, fibers.current()
    if isinstance(fiber, OperationFiber) and fiber.operation.routine is routine:
        return _run_child(fiber, scope, body).unwrap()  # type: ignore[no-any-return]
    home = event_loop.get()
    if isinstance(routine.journal, DirectJournal):
        home = None  # one that is inherited belongs to another run, as in an async test
    with shared_journal(routine) as journal:
        dispatcher = Dispatcher(scope, journal)
        try:
            if home and not home.is_closed:
                ending = fibers.wait_on_loop(_run_top(home, dispatcher, scope, body))
            else:
                ending = run_to_end(_on_new_loop(dispatcher, scope, body), keeps_tasks=True)
            # How it has ended rests on the order too.
            is_open = not (scope.identity.closed or dispatcher.journal.failure)
            if is_open and dispatcher.order.must_store:
                dispatcher.journal.post(*dispatcher.order.store())
                routine.note_unstored()
        finally:
            dispatcher.abandon()
    return ending.unwrap()  # type: ignore[no-any-return]


def _run_child(fiber: OperationFiber, scope: Scope, body: Body) -> Ending:
    operation, dispatcher = fiber.operation, fiber.operation.dispatcher
    if scope.routine.has_unstored:
        dispatcher.pure_results += 1
    nursery = Nursery(dispatcher, scope, body, operation)
    make_async(scope.context(), nursery)
    if scope.identity.kind.type:
        dispatcher.expect_records(scope)
    operation.enter_body(nursery)
    try:
        return fiber.wait_on_task(nursery.wait()).unwrap()  # type: ignore[no-any-return]
    finally:
        operation.leave_body()


async def _on_new_loop(dispatcher: Dispatcher, scope: Scope, body: Body) -> Ending:
    event_loop.set(home := EventLoop())
    with home.taken_over(make_task):
        try:
            return await _run_top(home, dispatcher, scope, body)
        finally:
            await home.close()


async def _run_top(home: EventLoop, dispatcher: Dispatcher, scope: Scope, body: Body) -> Ending:
    fibers.scheduler.set(None)  # this task only waits for the others
    nursery = Nursery(dispatcher, scope, body)
    make_async(scope.context(), nursery)
    dispatcher.begin(home, nursery)
    nursery.deliver()
    try:
        return await nursery.wait()
    finally:
        dispatcher.end()
