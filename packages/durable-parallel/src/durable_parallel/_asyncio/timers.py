"""The timers that a handler's own code sets, as `sleep`, `wait_for` and `timeout` do.

One costs nothing until it matters. If it fires, a marker lists it. If the invocation suspends
first, it becomes a WAIT. It is known by its task, by how many operations that had called, and by
its delay, so one that a library sets only when cold shifts no other.
"""

import asyncio
import math
import time
from collections.abc import Callable
from contextvars import Context
from typing import Any, Protocol

from durable_core.extend.operations import Kinds, Record, Routine, Scope, StepSlot, Update
from durable_core.limits import DELAY_SECONDS
from durable_core.service import Status
from durable_parallel._asyncio.fibers import EventLoop
from durable_parallel._asyncio.order import OUTSIDE, TIMER, Event, Order
from durable_parallel._asyncio.tasks import Task, short_key

SHORT_SECONDS = 1.0  # a timer with less left never suspends an invocation
_SLEEP = "_set_result_unless_cancelled"  # the callback of asyncio.sleep


class Owner(Protocol):
    """The dispatcher."""

    home: EventLoop
    order: Order

    def call_soon(self, callback: Any, arguments: tuple[Any, ...], context: Context) -> Any: ...
    def wake(self) -> None: ...


class Timer:
    """An event, and the handle that the loop's caller gets."""

    number = 0
    around: tuple[Event, ...] = ()

    def __init__(
        self, timers: "Timers", key: str, when: float, fire: Callable[[], object], is_sleep: bool
    ) -> None:
        self.key, self.is_sleep, self.source = key, is_sleep, TIMER
        self.slot = timers.slot_of(key, is_sleep)
        self.is_stored = False
        self.due = math.inf
        """On the monotonic clock."""
        self.alarm: asyncio.Handle | None = None
        self._timers, self._when, self._fire = timers, when, fire
        self._is_cancelled = False

    def when(self) -> float:
        return self._when

    def cancelled(self) -> bool:
        return self._is_cancelled

    def cancel(self) -> None:
        self._is_cancelled = True
        self._timers.remove(self)

    def ended_at(self) -> float:
        return self.slot.record.operation.get("EndTimestamp", 0) if self.slot.record else 0

    def deliver(self) -> None:
        self._timers.remove(self)
        self._timers.advance(self._when)
        self._fire()


class Timers:
    def __init__(self, owner: Owner, scope: Scope, routine: Routine, is_fresh: bool) -> None:
        self.pending: dict[str, Timer] = {}
        self._owner, self._identity, self._routine = owner, scope.identity, routine
        self._is_fresh = is_fresh
        self._ownerless = 0
        invocation = routine.invocation
        self._offset = round(time.monotonic() - invocation.now())
        self._clock = invocation.started + self._offset
        self._ended: list[str] = []

    def now(self) -> float:
        """The loop's time, as the handler sees it. Only events move it, so replay has the same."""
        for id in self._ended:
            if record := self._routine.journal.get(id):
                self.advance(record.operation.get("EndTimestamp", 0) / 1000 + self._offset)
        self._ended.clear()
        return self._clock

    def advance(self, when: float) -> None:
        self._clock = max(self._clock, when)

    def note_end(self, id: str) -> None:
        """The tasks have seen this record end."""
        self._ended.append(id)

    def set(
        self, when: float, callback: Any, arguments: tuple[Any, ...], context: Context
    ) -> Timer:
        delay = max(0, round(when - self.now(), 6))
        if isinstance(task := asyncio.current_task(), Task):
            key = task.numbering.next_timer_key(delay)
        else:  # a callback has set it
            self._ownerless += 1
            key = short_key("timer", self._ownerless)
        is_sleep = getattr(callback, "__name__", "") == _SLEEP

        def fire() -> None:
            self._owner.call_soon(callback, arguments, context)

        timer = self.pending[key] = Timer(self, key, when, fire, is_sleep)
        record = None if self._is_fresh else self._routine.journal.get(timer.slot.identity.id)
        if record:
            self._adopt(timer, record)
        else:
            self._arm(timer, delay)
        return timer

    def remove(self, timer: Timer) -> None:
        if self.pending.pop(timer.key, None):
            self._owner.order.forget(timer)
            if timer.alarm:
                timer.alarm.cancel()

    def expire(self, timer: Timer) -> None:
        timer.due = -math.inf
        self._owner.order.note_ready(timer)
        self._owner.wake()

    def seconds_left(self) -> float:
        """Until the next one fires."""
        return (
            min((each.due for each in self.pending.values()), default=math.inf) - time.monotonic()
        )

    def store(self) -> list[Update]:
        """Turn those that have no WAIT yet into one."""
        updates = []
        for timer in self.pending.values():
            if not timer.is_stored and timer.due < time.monotonic() + DELAY_SECONDS:
                timer.is_stored = True
                self._owner.order.expect(timer)
                options = {"WaitSeconds": max(1, math.ceil(timer.due - time.monotonic()))}
                updates.append(timer.slot.starting(WaitOptions=options))
        return updates

    def awaits(self) -> dict[str, str]:
        stored = (each for each in self.pending.values() if each.is_stored)
        return {each.slot.identity.id: Status.STARTED for each in stored}

    def expire_ended(self) -> None:
        """The service's clock may be ahead of ours, as when a test skips time."""
        for timer in [each for each in self.pending.values() if each.is_stored]:
            record = self._routine.journal.get(timer.slot.identity.id)
            if record and record.status != Status.STARTED:
                self.expire(timer)

    def slot_of(self, key: str, is_sleep: bool) -> StepSlot:
        kind = Kinds.SLEEP if is_sleep else Kinds.TIMEOUT
        return StepSlot(self._routine, self._identity.child(kind, f"timer-{key}", label=kind.label))

    def _adopt(self, timer: Timer, record: Record) -> None:
        timer.is_stored, timer.slot.record = True, record
        self._owner.order.expect(timer)
        if record.status == Status.STARTED and record.due:
            self._arm(timer, record.due - self._routine.invocation.now())
        else:
            timer.source = OUTSIDE
            self.expire(timer)

    def _arm(self, timer: Timer, seconds: float) -> None:
        timer.due = time.monotonic() + seconds
        if seconds < math.inf:
            timer.alarm = self._owner.home.later(seconds, self.expire, timer)
