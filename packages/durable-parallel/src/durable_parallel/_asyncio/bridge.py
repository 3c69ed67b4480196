"""The `Bridge` through which core's blocking operations reach an event loop.

Every program that imports durable_parallel loads this module, so it imports asyncio only late.
"""

import sys
from collections.abc import Awaitable, Callable, Coroutine
from functools import cache, partial
from importlib import import_module
from inspect import CO_COROUTINE, iscoroutinefunction
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from durable_core.extend.operations import Bridge, Scope
from durable_parallel._journal.gate import Abandoned

if TYPE_CHECKING:
    from durable_parallel._asyncio.fibers import Fiber

T = TypeVar("T")

_FIBERS_MODULE = "durable_parallel._asyncio.fibers"


def current_fiber() -> "Fiber | None":
    """Return the fiber in which the caller runs, if any, without importing asyncio or greenlet."""
    # No fiber exists while that module is missing, or while another thread is still importing it.
    find_fiber = getattr(sys.modules.get(_FIBERS_MODULE), "current_fiber", None)
    if find_fiber is None:
        return None
    fiber: Fiber | None = find_fiber()
    return fiber


def _is_async(fn: Callable[..., object]) -> bool:
    # The usual kinds are answered here, since inspect takes several times as long.
    if type(fn) is partial:
        fn = fn.func
    if type(fn) is FunctionType and not fn.__dict__:
        return bool(fn.__code__.co_flags & CO_COROUTINE)
    return iscoroutinefunction(fn)


@cache
def _import_fibers() -> ModuleType:
    """Import that module once. An import statement would cost each async step a microsecond."""
    return import_module(_FIBERS_MODULE)


class AsyncBridge(Bridge):
    """The bridge of an async handler. In a fiber it pauses, and on any other thread it blocks."""

    is_async = True

    def block(self, fn: Callable[[], T]) -> T:
        fiber = current_fiber()
        if fiber is None:
            return fn()
        return fiber.wait_on_thread(fn)

    def call(self, fn: Callable[[], T]) -> T:
        if _is_async(fn):
            return fn()  # This only creates the coroutine, which core then passes to `wait_for`.
        fiber = current_fiber()
        if fiber is None:
            return fn()
        fiber.note_work()

        def call_unless_cancelled() -> T:
            if fiber.is_cancelled:  # It was cancelled while it queued for a thread.
                raise Abandoned
            return fn()

        return fiber.wait_on_thread(call_unless_cancelled)

    def wait_for(self, awaitable: Awaitable[T], timeout: float | None = None) -> T:
        fibers = _import_fibers()
        fiber = fibers.current_fiber()
        if fiber is not None:
            fiber.note_work()
        result: T = fibers.wait_on_loop(awaitable, timeout)
        return result

    def run_body(self, scope: Scope, body: Coroutine[Any, Any, T]) -> T:
        from durable_parallel._asyncio.bodies import run_body

        return run_body(scope, body)
