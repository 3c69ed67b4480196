"""Decides whether an invocation suspends, once its tasks are blocked and no event is ready.

It stays alive if something will soon happen here: a step is running, a timer is nearly due, or a
task awaits I/O. Otherwise it suspends, in two passes. Take a task that awaits
`wait_for(ctx.wait_for_callback(ask), 86_400)`:

    pass 1    The callback is parked, and the timeout exists only in memory. So a WAIT is stored for
              it, with a marker if one is due. The reply may bring news, so nothing more is decided.
    pass 2    Nothing is left to store. The dispatcher halts with a `Suspend` that names the
              callback and the WAIT, and its tasks are cancelled.

A task that sleeps in a loop always has a timer that is nearly due. So while something slower is
awaited too, timers keep the invocation alive only for a second after the last operation's end.
"""

import math
from collections.abc import Callable
from typing import Protocol

from durable_core.extend.operations import Scope, Suspend, Update, real_monotonic
from durable_parallel._asyncio import format1
from durable_parallel._asyncio.blocked import TaskMonitor
from durable_parallel._asyncio.late_starts import LateStarts
from durable_parallel._asyncio.markers import Markers
from durable_parallel._asyncio.order import EventOrder
from durable_parallel._asyncio.states import OperationsByState
from durable_parallel._asyncio.timers import Timers

_SHORT_TIMER_SECONDS = 1.0  # A timer with less time left keeps the invocation alive.


class IdleDispatcher(Protocol):
    """What the decision needs of a dispatcher."""

    scope: Scope
    late_starts: LateStarts
    markers: Markers
    order: EventOrder
    timers: Timers
    operations: OperationsByState
    monitor: TaskMonitor
    last_progress_at: float

    @property
    def is_busy(self) -> bool: ...
    def store(self, updates: list[Update], then: Callable[[], None]) -> None: ...
    def awaited_request(self) -> dict[str, str]: ...
    def halt(self, signal: BaseException) -> None: ...
    def wake_in(self, seconds: float) -> None: ...


def consider_suspending(dispatcher: IdleDispatcher) -> bool:
    """Take the next step towards suspending, if it is time. Return whether an event is ready."""
    if dispatcher.is_busy:
        return False

    timers = dispatcher.timers
    if format1.skips_sleeps(dispatcher.scope) and timers.sleeps():
        timers.expire_earliest(timers.sleeps())
        return True
    if _has_reason_to_stay(dispatcher):
        return False

    updates = _take_updates(dispatcher)
    if updates:
        dispatcher.store(updates, then=timers.expire_ended_waits)
    else:
        _suspend_or_wait(dispatcher)
    return False


def _has_reason_to_stay(dispatcher: IdleDispatcher) -> bool:
    """Return whether the tasks may go on without a new invocation."""
    timers = dispatcher.timers
    if timers.has_expired() and not dispatcher.late_starts.is_holding_back:
        return True
    seconds_until_timer = timers.seconds_until_next()
    now = real_monotonic()
    if now + seconds_until_timer < dispatcher.last_progress_at + _SHORT_TIMER_SECONDS:
        return True
    if dispatcher.scope.routine.invocation.runner.is_seeking_edits:
        # No step will run and no answer will come, so the tasks may well be blocked for good.
        return dispatcher.monitor.should_wait_for_io(is_doubtful=True)

    waiting = dispatcher.operations.waiting_for_service
    # An operation counts even if nobody awaits it, since a task may be polling its `done()`.
    if not waiting and seconds_until_timer < _SHORT_TIMER_SECONDS:
        has_long_sleep = any(
            timer.due_at - now >= _SHORT_TIMER_SECONDS
            for timer in timers.pending.values()
            if timer.is_sleep
        )
        if not has_long_sleep:
            return True  # Only short timers move the run on, so suspending would gain nothing.

    awaits_service = any(operation.is_awaited for operation in waiting)
    if not awaits_service and not timers.sleeps():
        if seconds_until_timer == math.inf and not dispatcher.awaited_request():
            return True  # Nothing would ever wake a suspended run.
        if dispatcher.monitor.any_awaits_io():
            return True  # That I/O gets its full time, up to any timeout that guards it.

    return dispatcher.monitor.should_wait_for_io()


def _take_updates(dispatcher: IdleDispatcher) -> list[Update]:
    """Return the markers and WAITs that the next invocation will need."""
    if dispatcher.scope.identity.closed:  # Nothing can be added to a context that has finished.
        return []
    waits = dispatcher.timers.take_wait_updates()
    if waits or dispatcher.markers.must_store or dispatcher.order.had_choice:
        return dispatcher.order.take_marker_updates() + waits
    return []


def _suspend_or_wait(dispatcher: IdleDispatcher) -> None:
    """Halt the dispatcher, unless the host prefers to wait in this process, as a local job does."""
    signal = _signal_to_halt_with(dispatcher)
    seconds_to_wait = None
    if isinstance(signal, Suspend) and not signal.out_of_time:
        seconds_to_wait = dispatcher.scope.routine.time_to_wait_in_place(signal.awaits)

    if seconds_to_wait is None:
        dispatcher.halt(signal)
    else:
        dispatcher.wake_in(seconds_to_wait)
        dispatcher.timers.expire_ended_waits()


def _signal_to_halt_with(dispatcher: IdleDispatcher) -> BaseException:
    """Return one `Suspend` for all that is awaited, or a refusal if some of it can never end."""
    awaits = dispatcher.timers.awaited_statuses()
    out_of_time = 0.0
    for operation in dispatcher.operations.waiting_for_service:
        refusal = operation.refusal_if_context_finished()
        if refusal is not None:
            return refusal
        assert operation.suspension is not None
        awaits.update(operation.suspension.awaits)
        out_of_time = max(out_of_time, operation.suspension.out_of_time)
    if not awaits and not out_of_time:
        refusal = dispatcher.timers.refusal_for_endless_sleep()
        if refusal is not None:
            return refusal
    awaits.update(dispatcher.awaited_request())
    return Suspend(awaits, out_of_time)
