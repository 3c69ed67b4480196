"""The timers that a handler's own code sets, as `sleep`, `wait_for` and `timeout` do.

A timer costs nothing until it matters. One that is cancelled leaves no trace. One that fires is
listed in a marker. One that is pending when the invocation suspends becomes a WAIT operation.

For example, `await asyncio.sleep(3600)`:

    invocation 1    The timer has no record, so an alarm is set for an hour from now.
                    All tasks are blocked. A WAIT of 3600 seconds is stored, and we suspend.
    invocation 2    A callback wakes the run after 10 minutes. The same line sets a timer with the
                    same key, and finds its WAIT. The alarm is set for the 50 minutes that are left.
    invocation 3    The WAIT has ended, so the timer is ready at once. As it is delivered,
                    `loop.time()` moves on to the time for which the timer was set.

A timer's key comes from its task and its position there: how many operations the task had called,
which function sets it, and how many that function has set since. So a timer that a library sets
only on a cold start shifts the key of no other. The delay is no part of the key, so a sleep with
jitter finds its WAIT, and the stored delay wins.

A timer also has an *alias*, which is made from its delay in place of the function's name. So it is
still found after that function is renamed. The alias is the name of its WAIT, or is in a marker.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Callable
from contextvars import Context
from functools import cached_property, partial
from typing import Protocol

from durable_core import LimitError
from durable_core.extend.operations import (
    MIN_LATENESS_MS,
    Abort,
    Kinds,
    Record,
    Routine,
    Scope,
    StepSlot,
    Update,
    hidden_in,
    real_monotonic,
)
from durable_core.limits import DELAY_SECONDS, OPERATIONS
from durable_core.service import Status
from durable_parallel._asyncio import internals
from durable_parallel._asyncio.arrivals import Arrivals
from durable_parallel._asyncio.clock import ReplayClock
from durable_parallel._asyncio.format2 import UnclaimedWaits
from durable_parallel._asyncio.late_starts import LateStarts
from durable_parallel._asyncio.markers import Markers
from durable_parallel._asyncio.numbering import short_key
from durable_parallel._asyncio.order import Event, EventOrder, Source
from durable_parallel._asyncio.routing import LoopCallback, LoopDelegate
from durable_parallel._asyncio.tasks import DurableTask
from durable_parallel._asyncio.unvisited import UnvisitedRecords


class TimerDispatcher(LoopDelegate, Protocol):
    """What timers need of their dispatcher."""

    arrivals: Arrivals
    late_starts: LateStarts
    order: EventOrder
    markers: Markers
    unvisited: UnvisitedRecords
    is_raced: bool

    def note_start(self, key: str) -> None: ...
    def wake(self) -> None: ...


class Timer:
    """One timer. It is an event for the dispatcher, and an `asyncio.TimerHandle` for its setter."""

    call_number = 0
    enclosing: tuple[Event, ...] = ()

    def __init__(
        self,
        timers: "Timers",
        key: str,
        slot: StepSlot,
        when: float,
        fire: Callable[[], object],
        is_sleep: bool,
    ) -> None:
        self.key = key
        self.source = Source.CLOCK
        self.slot = slot
        """The place of its WAIT in the history."""
        self.is_sleep = is_sleep
        """Whether `asyncio.sleep` set it. Any other timer is taken for a timeout."""
        self.alias = key
        self.is_stored = False
        self.delay = 0.0
        self.set_at = 0.0
        """The epoch time of the last thing that the tasks had seen when it was set."""
        self.task: DurableTask | None = None
        """The task that has set it, or None if a callback has."""
        self.task_title = "a callback"
        self.due_at = math.inf
        """When it fires, on the real monotonic clock."""
        self.deadline = 0.0
        """When it is due by the service's clock, in epoch milliseconds. Races go by this."""
        self.alarm: asyncio.Handle | None = None
        """The real loop's timer, which makes this one ready."""
        self._timers = timers
        self._when = when
        self._fire = fire
        self._is_cancelled = False

    def when(self) -> float:
        """Return the time for which it was set, on the handler's clock."""
        return self._when

    def cancelled(self) -> bool:
        return self._is_cancelled

    def cancel(self) -> None:
        self._is_cancelled = True
        self._timers.remove(self)

    def ended_at(self) -> float:
        return self.deadline

    def due_time(self) -> float:
        return self.deadline

    @property
    def has_expired(self) -> bool:
        return self.due_at == -math.inf

    def deliver(self) -> None:
        self._timers.remove(self)
        self._timers.clock.advance_to(self._when)
        self._timers.note_fired(self)
        self._fire()


class Timers:
    """The timers of one handler or branch, and its clock."""

    def __init__(
        self, dispatcher: TimerDispatcher, scope: Scope, routine: Routine, is_fresh: bool
    ) -> None:
        """Timers are stored in `scope`. If that `is_fresh`, no history is searched for them."""
        self.clock = ReplayClock(routine)
        self.pending: dict[str, Timer] = {}
        """By key, the timers that have been neither delivered nor cancelled."""
        self.late_timeouts: list[tuple[Timer, float]] = []
        """The timeouts that were set since the last event, each with the time of its answer."""
        self._dispatcher = dispatcher
        self._identity = scope.identity
        self._routine = routine
        self._is_fresh = is_fresh
        self._count_outside_tasks = 0
        self._fired_sleeps: Counter[str] = Counter()
        """How many sleeps have ended, by the title of their task."""
        self._claimed_ids: set[str] = set()
        self._last_wait_ended_at = 0.0
        self._hold_wait_id: str | None = None
        self.may_have_unclaimed_waits = not is_fresh
        """Whether `take_over_unclaimed_waits` has yet to be called."""

    def set(
        self, when: float, callback: LoopCallback, arguments: tuple[object, ...], context: Context
    ) -> Timer:
        """Set a timer, as `loop.call_at` does."""
        # The delay is part of the alias, so the noise of floating point is rounded away.
        delay = max(0, round(when - self.clock.now(), 6))
        is_sleep = internals.is_sleep_callback(callback)
        task = asyncio.current_task()
        key, alias = self._next_key_and_alias(task, delay, is_sleep)
        slot = self._slot_for(key, is_sleep, alias)
        fire = partial(self._dispatcher.call_soon, callback, arguments, context)
        timer = Timer(self, key, slot, when, fire, is_sleep)
        timer.alias = alias
        timer.delay = delay
        timer.set_at = max(self.clock.epoch_now(), self._last_wait_ended_at)
        if isinstance(task, DurableTask):
            timer.task = task
            timer.task_title = task.numbering.title
        self.pending[key] = timer

        record = None
        if not self._is_fresh:
            record = self._routine.journal.get(slot.identity.id)
        if record is None:
            self._set_alarm(timer, delay)
            self._note_new(timer)
        else:
            self._continue_stored(timer, record)
        self._dispatcher.late_starts.expect(timer, key, is_timeout=not is_sleep)
        return timer

    def _note_new(self, timer: Timer) -> None:
        """Count a new sleep as an act, and keep a new timeout that follows an old answer."""
        arrivals = self._dispatcher.arrivals
        if self._dispatcher.markers.listed or self._dispatcher.unvisited:
            return  # An earlier invocation got past this point.
        self._dispatcher.note_start(timer.key)
        if timer.is_sleep:
            arrivals.note_act(arrivals.now())
        elif 0 < arrivals.idle_since < arrivals.now() - MIN_LATENESS_MS:
            self.late_timeouts.append((timer, arrivals.idle_since))

    def backdate_late_timeouts(self, may_backdate: bool) -> None:
        """Make the new timeouts count from their answer, unless the tasks have acted since."""
        arrivals = self._dispatcher.arrivals
        for timer, answered_at in self.late_timeouts:
            is_pending = self.pending.get(timer.key) is timer
            if not (may_backdate and is_pending and arrivals.idle_since):
                continue
            # Like a stored timer, it must wait for the steps that follow an earlier answer.
            self._dispatcher.order.expect(timer)
            self._dispatcher.late_starts.withdraw(timer)
            seconds_left = timer.delay - (arrivals.now() - answered_at) / 1000
            self._set_alarm(timer, seconds_left)
            self._note_running(timer, answered_at)
            if seconds_left <= 0:
                self.expire(timer)
        self.late_timeouts.clear()

    def remove(self, timer: Timer) -> None:
        """Forget a timer that has been delivered or cancelled."""
        if self.pending.pop(timer.key, None) is None:
            return
        self._dispatcher.order.forget(timer)
        self._dispatcher.late_starts.running_timers.pop(timer.deadline, None)
        if timer.alarm is not None:
            timer.alarm.cancel()

    def note_fired(self, timer: Timer) -> None:
        """Note that the tasks have seen `timer` fire."""
        if timer.slot.record is not None:
            ended_at = timer.slot.record.ended_at / 1000
            self._last_wait_ended_at = max(self._last_wait_ended_at, ended_at)
        if not timer.is_stored:
            self._dispatcher.markers.add_alias(timer.alias, timer.key)
        if timer.is_sleep:
            self._fired_sleeps[timer.task_title] += 1

    def take_over_unclaimed_waits(self) -> None:
        """Give timers with no record the due times that format 2 stored. See format2.py."""
        self.may_have_unclaimed_waits = False
        unstored = [timer for timer in self.pending.values() if not timer.is_stored]
        if not unstored or self._dispatcher.unvisited.shares_context:
            return
        records = self._routine.journal.children(hidden_in(self._identity.id))
        unclaimed = UnclaimedWaits(records, self._claimed_ids)
        for timer in unstored:
            subtype = timer.slot.identity.kind.subtype
            due = unclaimed.take_due_time(subtype, timer.delay, timer.set_at)
            if due is None:
                continue
            seconds_left = due - self._routine.invocation.now()
            self._set_alarm(timer, seconds_left)
            if seconds_left <= 0:
                self.expire(timer)

    def refusal_if_over_quota(self, updates: list[Update]) -> Abort | None:
        """Return the signal that fails the run, if a loop of sleeps leaves no room for these."""
        if not self._fired_sleeps or not self._routine.invocation.runner.has_quota:
            return None
        needed = len({update.wire["Id"] for update in updates})
        if self._routine.journal.count() + needed < OPERATIONS:
            return None
        [(task_title, sleep_count)] = self._fired_sleeps.most_common(1)
        if sleep_count < OPERATIONS / 10:  # Something else has used most of them.
            return None
        error = LimitError(
            f"An execution may have {OPERATIONS:,} operations, and {task_title} has used them up "
            f"by sleeping {sleep_count:,} times. Sleep for longer, or run that loop inside a step."
        )
        return Abort(error)

    def refusal_for_endless_sleep(self) -> Abort | None:
        """Return the signal that fails the run, if a sleep is too long to be stored."""
        for timer in self.sleeps():
            if timer.delay > DELAY_SECONDS:
                error = LimitError(
                    f"A sleep may last at most {DELAY_SECONDS:,} seconds (366 days), but "
                    f"{timer.task_title} sleeps for {timer.delay:,.0f}, and nothing else could "
                    "wake the run."
                )
                return Abort(error)
        return None

    def cancel_all(self) -> None:
        for timer in list(self.pending.values()):
            timer.cancel()

    def expire(self, timer: Timer) -> None:
        """Make `timer` ready. It fires when the dispatcher delivers it."""
        timer.due_at = -math.inf
        self._dispatcher.order.note_ready(timer)
        self._dispatcher.wake()

    def expire_earliest(self, timers: list[Timer]) -> None:
        """Make the first of these timers ready, without waiting for it."""
        earliest = min(timers, key=lambda timer: timer.due_at)
        earliest.deadline = 0  # It is skipped, and so no time passes.
        self.expire(earliest)

    def expire_ended_waits(self) -> None:
        """Make each timer ready whose WAIT has ended.

        The service's clock may be ahead of ours, as when a test skips time.
        """
        for timer in self._stored():
            record = self._routine.journal.get(timer.slot.identity.id)
            if record is not None and record.status != Status.STARTED:
                self.expire(timer)
        if self._hold_wait_id is not None:
            record = self._routine.journal.get(self._hold_wait_id)
            if record is not None and record.status != Status.STARTED:
                self._hold_wait_id = None
                self._dispatcher.wake()

    def sleeps(self) -> list[Timer]:
        """Return the pending timers that `asyncio.sleep` has set."""
        return [timer for timer in self.pending.values() if timer.is_sleep]

    def has_expired(self) -> bool:
        """Return whether a timer is ready, and has yet to be delivered."""
        return any(timer.has_expired for timer in self.pending.values())

    def seconds_until_next(self) -> float:
        """Return the time until another timer is due, which is infinite if there is none."""
        due_times = (timer.due_at for timer in self.pending.values() if not timer.has_expired)
        next_due_at = min(due_times, default=math.inf)
        return next_due_at - real_monotonic()

    def take_wait_updates(self) -> list[Update]:
        """Return the updates that start a WAIT for each timer with none. The caller sends them."""
        updates = self._take_hold_updates()
        for timer in self.pending.values():
            seconds_left = max(0, timer.due_at - real_monotonic())
            is_within_limit = seconds_left < DELAY_SECONDS
            if is_within_limit and not timer.is_stored:
                timer.is_stored = True
                self._dispatcher.order.expect(timer)
                options = {"WaitSeconds": max(1, math.ceil(seconds_left))}
                updates.append(timer.slot.starting(WaitOptions=options))
                if self._dispatcher.is_raced:  # The race outside cannot read our markers.
                    start = self._dispatcher.late_starts.pending.get(timer)
                    updates.extend(timer.slot.noting_late_start(start))
                if seconds_left < 1 and not timer.has_expired:
                    # It now lasts as long as its WAIT. Otherwise a quick loop of sleeps would
                    # set its next timer before this one was stored, and we could never suspend.
                    self._set_alarm(timer, 1)
        return updates

    def _take_hold_updates(self) -> list[Update]:
        """Return the update that starts a WAIT for the end of a late invoke's time, if needed."""
        self._hold_wait_id = None
        hold = self._dispatcher.late_starts.hold
        if hold is None:
            return []
        # A local runner skips to a sleep by itself, but it never makes a timeout fire.
        key = short_key(hold.key, round(hold.until))
        slot = self._slot_for(key, is_sleep=not hold.delays_timer)
        self._hold_wait_id = slot.identity.id
        if self._routine.journal.get(slot.identity.id) is not None:
            return []
        seconds_left = math.ceil(hold.until / 1000 - self._routine.invocation.now())
        return [
            slot.starting(WaitOptions={"WaitSeconds": min(max(1, seconds_left), DELAY_SECONDS)})
        ]

    def awaited_statuses(self) -> dict[str, str]:
        """Return the ids of the pending WAITs, each with the status that it has to leave."""
        ids = [timer.slot.identity.id for timer in self._stored()]
        if self._hold_wait_id is not None:
            ids.append(self._hold_wait_id)
        return dict.fromkeys(ids, Status.STARTED)

    def _stored(self) -> list[Timer]:
        """Return the timers that are waiting for their WAITs."""
        return [
            timer for timer in self.pending.values() if timer.is_stored and not timer.has_expired
        ]

    def _next_key_and_alias(self, task: object, delay: float, is_sleep: bool) -> tuple[str, str]:
        if not isinstance(task, DurableTask):
            self._count_outside_tasks += 1  # A callback is setting this timer.
            key = short_key("timer", self._count_outside_tasks)
            return key, key

        key = task.numbering.next_timer_key(internals.name_of_timer_setter(), is_sleep)
        alias = task.numbering.next_timer_alias(delay)
        if self._is_fresh:
            return key, alias
        # Format 2 used the alias as the key.
        for known_key in (key, self._keys_by_alias.get(alias), alias):
            if known_key is None or known_key in self.pending:
                continue
            if self._is_in_history(known_key, is_sleep):
                return known_key, alias
        if key in self.pending:  # Another timer has found it by its alias.
            return alias, alias
        return key, alias

    @cached_property
    def _keys_by_alias(self) -> dict[str, str]:
        keys = dict(self._dispatcher.markers.timer_keys)
        for record in self._routine.journal.children(hidden_in(self._identity.id)):
            if record.operation["Type"] == "WAIT":
                alias, _, key = record.operation.get("Name", "").partition(":")
                keys[alias] = key
        return keys

    def _is_in_history(self, key: str, is_sleep: bool) -> bool:
        if key in self._listed_keys:
            return True
        return self._routine.journal.get(self._slot_for(key, is_sleep).identity.id) is not None

    @cached_property
    def _listed_keys(self) -> frozenset[str]:
        """The events that replay had yet to deliver when the first timer was set."""
        return frozenset(self._dispatcher.markers.listed)

    def _slot_for(self, key: str, is_sleep: bool, alias: str | None = None) -> StepSlot:
        if is_sleep:
            kind = Kinds.SLEEP
        else:
            kind = Kinds.TIMEOUT
        identity = self._identity.child(kind, f"timer-{key}", label=kind.label)
        if alias is not None:
            identity = identity._replace(name=f"{alias}:{key}")
        return StepSlot(self._routine, identity)

    def _continue_stored(self, timer: Timer, record: Record) -> None:
        """Make `timer` go on from the WAIT that an earlier invocation stored for it."""
        timer.is_stored = True
        timer.slot.record = record
        self._claimed_ids.add(timer.slot.identity.id)
        self._dispatcher.order.expect(timer)
        if record.status == Status.STARTED and record.due:
            self._set_alarm(timer, record.due - self._routine.invocation.now())
            timer.deadline = round(record.due * 1000)
        else:
            timer.source = Source.SERVICE
            timer.deadline = record.ended_at
            self.expire(timer)
        self._note_running(timer, record.operation.get("StartTimestamp", 0))

    def _note_running(self, timer: Timer, since: float) -> None:
        self._dispatcher.late_starts.running_timers[timer.deadline] = since

    def _set_alarm(self, timer: Timer, seconds: float) -> None:
        if timer.alarm is not None:
            timer.alarm.cancel()
        timer.due_at = real_monotonic() + seconds
        timer.deadline = (self._routine.invocation.now() + seconds) * 1000
        if seconds < math.inf:
            timer.alarm = self._dispatcher.shared_loop.call_later(seconds, self.expire, timer)
