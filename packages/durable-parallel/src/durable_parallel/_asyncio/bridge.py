"""The bridge of an async handler. It travels to workers, so it holds nothing."""

import sys
from collections.abc import Awaitable, Callable, Coroutine
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any, TypeVar

from durable_core.extend.operations import Bridge
from durable_parallel._journal.gate import Cancelled

if TYPE_CHECKING:
    from durable_parallel._asyncio.fibers import Fiber

T = TypeVar("T")

_FIBERS = "durable_parallel._asyncio.fibers"


def current_fiber() -> "Fiber | None":
    """None on any thread that may block. A worker that runs only plain code loads no asyncio."""
    find = getattr(sys.modules.get(_FIBERS), "current", None)
    return find() if find else None


class AsyncBridge(Bridge):
    is_async = True

    def block(self, fn: Callable[[], T]) -> T:
        fiber = current_fiber()
        return fiber.wait_on_thread(fn) if fiber else fn()

    def call(self, fn: Callable[[], T]) -> T:
        is_async: bool = iscoroutinefunction(fn)
        if is_async or (fiber := current_fiber()) is None:
            return fn()

        def call_unless_cancelled() -> T:
            if fiber.is_cancelled:  # while it queued for a thread
                raise Cancelled
            return fn()

        return fiber.wait_on_thread(call_unless_cancelled)

    def wait_for(self, awaitable: Awaitable[T], timeout: float | None = None) -> T:
        from durable_parallel._asyncio.fibers import wait_on_loop

        return wait_on_loop(awaitable, timeout)

    def run_body(self, scope: Any, body: Coroutine[Any, Any, T]) -> T:
        from durable_parallel._asyncio.bodies import run_body

        return run_body(scope, body)
