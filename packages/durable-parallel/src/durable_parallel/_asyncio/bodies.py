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
from durable_parallel._journal.gate import Cancelled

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
        dispatcher = Dispatcher(routine, journal)
        try:
            if home and not home.is_closed:
                ending = fibers.wait_on_loop(_run_top(home, dispatcher, scope, body))
            else:
                ending = run_to_end(_on_new_loop(dispatcher, scope, body), keeps_tasks=True)
        finally:
            dispatcher.abandon()
    return ending.unwrap()  # type: ignore[no-any-return]


def _run_child(fiber: OperationFiber, scope: Scope, body: Body) -> Ending:
    operation = fiber.operation
    if operation.is_dropped:
        body.close()
        return Ending(error=Cancelled())
    dispatcher = operation.dispatcher
    if scope.routine.has_unstored:
        dispatcher.pure_results += 1
    operation.body = nursery = Nursery(dispatcher, scope)
    make_async(scope.context(), nursery)
    try:
        return fiber.wait(fiber.home.start_task(nursery.run(body))).unwrap()  # type: ignore[no-any-return]
    finally:
        operation.body = None


async def _on_new_loop(dispatcher: Dispatcher, scope: Scope, body: Body) -> Ending:
    event_loop.set(home := EventLoop())
    factory = home.loop.get_task_factory()
    home.loop.set_task_factory(make_task)
    try:
        return await _run_top(home, dispatcher, scope, body)
    finally:
        home.loop.set_task_factory(factory)
        await home.close()


async def _run_top(home: EventLoop, dispatcher: Dispatcher, scope: Scope, body: Body) -> Ending:
    nursery = Nursery(dispatcher, scope)
    make_async(scope.context(), nursery)
    dispatcher.begin(home, nursery)
    try:
        return await nursery.run(body)
    finally:
        dispatcher.end()
