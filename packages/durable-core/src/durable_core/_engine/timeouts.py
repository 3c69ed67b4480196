"""Limits the time of one attempt, in the best way that the function and its thread allow."""

import contextvars
import threading
from collections.abc import Awaitable, Callable
from inspect import iscoroutinefunction
from typing import Any, NamedTuple, Protocol

from durable_core._basics.clock import real_monotonic
from durable_core._basics.errors import StepTimeoutError
from durable_core._engine.invocation import Bridge

_CANCEL_SECONDS = 1.0  # A watchdog gives a cancelled coroutine this long to clean up.


class Watchdog(Protocol):
    """Kills this process, from outside, if an attempt takes too long. `key` names the attempt."""

    def start(self, key: str, seconds: float) -> None:
        """Start the clock, or set it anew."""

    def stop(self) -> None:
        """Stop the clock, because the attempt has ended."""

    def has_killed(self, key: str) -> bool:
        """Return whether an earlier process was killed during this attempt."""


class TimeLimit(NamedTuple):
    """The timeout of one attempt, with what its error has to say."""

    key: str
    seconds: float
    path: str
    attempt: int

    def error(self) -> StepTimeoutError:
        """Return the error for an attempt that has run past this limit."""
        return StepTimeoutError(
            f"{self.path} ran past its timeout of {self.seconds:g} s during attempt "
            f"{self.attempt}. Look for what it is stuck on, or pass a longer timeout."
        )


def call_within(
    limit: TimeLimit, call: Callable[[], Any], watchdog: Watchdog | None, bridge: Bridge
) -> Any:
    """Call a step's function, and raise `StepTimeoutError` if it takes too long.

    A coroutine is cancelled. A plain function is killed by the watchdog if there is one, and is
    otherwise abandoned on a thread of its own. Whatever ends late counts as a timeout, even with a
    result, since a watchdog might have killed it at any moment.
    """
    ends = real_monotonic() + limit.seconds

    def call_on_thread() -> Any:
        nonlocal ends
        ends = real_monotonic() + limit.seconds  # Time in the bridge's queue does not count.
        return _call_on_thread(call, limit)

    try:
        if watchdog:
            watchdog.start(limit.key, limit.seconds)
        if watchdog or iscoroutinefunction(call):
            value = call()
        else:
            value = bridge.call(call_on_thread)
        if isinstance(value, Awaitable):
            seconds_left = ends - real_monotonic()
            if watchdog:  # A coroutine that blocks its loop cannot be cancelled.
                watchdog.start(limit.key, seconds_left + _CANCEL_SECONDS)
            value = bridge.wait_for(value, seconds_left)
    except Exception:
        if real_monotonic() < ends:
            raise
    else:
        if real_monotonic() < ends:
            return value
    finally:
        if watchdog:
            watchdog.stop()
    raise limit.error()


def _call_on_thread(call: Callable[[], Any], limit: TimeLimit) -> Any:
    values: list[Any] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            values.append(call())
        except BaseException as error:
            errors.append(error)

    # An executor would not do: its threads are joined at exit, and its frames show in traces.
    variables = contextvars.copy_context()
    thread = threading.Thread(target=variables.run, args=(run,), name="durable-step", daemon=True)
    thread.start()
    thread.join(min(limit.seconds, threading.TIMEOUT_MAX))
    if thread.is_alive():
        raise limit.error()
    if errors:
        raise errors.pop()
    return values.pop()
