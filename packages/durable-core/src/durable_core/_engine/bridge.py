"""How a routine gets from its own blocking code to users' functions and to slow work.

Operations are written once, as blocking code. In an async handler they run beside an event loop,
which they must not block, and durable_parallel gives them a bridge that yields to it.
"""

from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from typing import Any, TypeVar

from durable_core._basics.errors import UsageError

T = TypeVar("T")


class Bridge:
    """That of a sequential handler, which simply blocks."""

    is_async = False

    def block(self, fn: Callable[[], T]) -> T:
        """Do slow work of the SDK's own."""
        return fn()

    def call(self, fn: Callable[[], T]) -> T:
        """Call a step's function."""
        return fn()

    def wait_for(self, awaitable: Awaitable[T], timeout: float | None = None) -> T:
        """Await what a step's function has returned, and cancel it after `timeout` seconds."""
        from durable_core._basics.loops import run_to_end

        return run_to_end(awaitable, timeout)  # type: ignore[no-any-return]

    def run_body(self, scope: Any, body: Coroutine[Any, Any, T]) -> T:
        """Run the async function of a handler, a child context or a branch, in its `Scope`."""
        body.close()
        name = getattr(body, "__qualname__", body)
        raise UsageError(
            f"{name} is async, but in a plain handler only a step's function may be. "
            "Make it a plain def, or make the handler async."
        )


SEQUENTIAL = Bridge()


class Extensions:
    """Where another package may take over, without core importing it."""

    claim_input: Callable[[str], Callable[[str, Any], Any] | None] | None = None
    """Given an execution's input, it may return a handler to run in place of the user's."""

    async_bridge: Bridge | None = None
    """What makes async handlers possible."""

    is_serving: ContextVar[bool] = ContextVar("is_serving", default=False)
    """Whether the caller runs inside a handler, and not while its module is imported."""
