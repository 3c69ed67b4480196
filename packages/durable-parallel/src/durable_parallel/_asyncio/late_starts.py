"""Gives a sleep, a wait or an invoke that starts late the time that it would have had.

    async with asyncio.timeout(3600):
        await ctx.wait_for_callback(ask)
        await ctx.wait(60)

    10:20   The callback is answered.
    11:00   The timeout's WAIT ends.
    15:00   The run is resumed. The wait starts only now, but the tasks stand at 10:20.
    15:01   The wait ends. That counts as 10:21, so it is delivered before the timeout.

So what starts late *overtakes* an event, if it would have ended first had it started on time. Until
it ends, it holds that event back, and the invocation may suspend meanwhile. A marker keeps the
start for replay. Nobody knows how long an invoke takes, so a WAIT wakes the run when the invoke has
used up its time, which here would be at 15:40.

What starts inside an operation, such as a retry delay or a wait in a plain child context or in a
branch, is stored by core instead (see its late_starts.py). It holds events back in the same way for
as long as that operation is parked on it. The operation then stands at the time at which it counts.

Only *old* events can be overtaken: those that had arrived by the real start, and the timers that
were running before the delay. A new answer is never kept waiting for its own sake.

A timeout that starts late overtakes too, but it may guard the reply to a request that has only just
gone out. That request has its whole timeout. So the timeout stops holding anything back as soon as
an answer comes that might be such a reply.

All times here are the service's, in epoch milliseconds.
"""

import bisect
import heapq
import itertools
import math
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple, Protocol

from durable_core.extend.operations import (
    MIN_LATENESS_MS,
    LateStart,
    Record,
    Routine,
    find_late_start,
)
from durable_parallel._asyncio.markers import Markers
from durable_parallel._journal.gate import SharedJournal


class LateEvent(Protocol):
    """What is needed of a timer, or of an operation that awaits a wait or an invoke."""

    key: str

    def ended_at(self) -> float: ...
    def due_time(self) -> float: ...


class InnerEnd:
    """The end of a late start inside a parked operation. It is never delivered to the tasks."""

    def __init__(self, record: Record) -> None:
        self.key = f"inside-{record.operation['Id']}"
        self._due_time = 1000 * (record.due or 0)

    def ended_at(self) -> float:
        return self._due_time

    def due_time(self) -> float:
        return self._due_time


class Hold(NamedTuple):
    """An invoke that may yet overtake an event."""

    key: str
    until: float
    delays_timer: bool
    """Whether that event is a timer, and not an answer."""


class LateStarts:
    """The events of one dispatcher that started late, and have yet to be delivered."""

    def __init__(
        self, routine: Routine, markers: Markers, wake_in: Callable[[float], None]
    ) -> None:
        self.pending: dict[LateEvent, LateStart] = {}
        self.timeouts: set[LateEvent] = set()
        """Those that are timeouts."""
        self.is_holding_back = False
        self.hold: Hold | None = None
        """Set if nothing but time is sure to end the holding back."""
        self.running_timers: dict[float, float] = {}
        """By their deadlines, when the stored and the backdated timers began."""
        self.backdated_ends: set[float] = set()
        """The moments at which operations stand after a late start inside them has ended."""
        self._lateness_by_key: dict[str, float] = {}
        self._queue: list[tuple[float, str, int, LateEvent]] = []
        """A heap by the earliest time at which each could end. Forgotten ones are skipped."""
        self._inner_ends: dict[object, list[InnerEnd]] = {}
        """By parked operation, the late starts that it awaits."""
        self._numbers = itertools.count()
        self._last_began = 0
        self._routine = routine
        self._resumed_at = self._now()
        self._markers = markers
        self._wake_in = wake_in

    def note_start(self, key: str, as_of: float, has_old_answer: bool) -> None:
        """Store that something starts now, if it is late and there is anything to overtake."""
        now = self._now()
        if now - as_of < MIN_LATENESS_MS:
            return
        # What was not stored starts anew in the next invocation. If each of those first wrote a
        # marker, then invocations that all end at their first write would never get further.
        stored = self._markers.late_starts.get(key)
        if stored is not None and now - stored.began < MIN_LATENESS_MS:
            return
        if has_old_answer or self.is_late_for_timer(as_of, now):
            self._markers.add_late_start(key, LateStart(round(as_of), round(now)))

    def is_late_for_timer(self, as_of: float, began: float) -> bool:
        """Return whether a timer ran on during a delay from `as_of` until `began`."""
        if not self.running_timers or began - as_of < MIN_LATENESS_MS:
            return False
        return any(since <= as_of for since in self.running_timers.values())

    def is_old(self, moment: float, as_of: float, began: float) -> bool:
        """Return whether what arrived at `moment` gained by a delay from `as_of` until `began`."""
        if moment <= began or moment in self.backdated_ends:
            return True
        is_late = began - as_of >= MIN_LATENESS_MS
        return is_late and self.running_timers.get(moment, math.inf) <= as_of

    def expect(self, event: LateEvent, key: str, is_timeout: bool = False) -> None:
        """Keep `event`, if it is the end of a late start with this key."""
        start = self._markers.late_starts.get(key)
        if start is not None and start.lateness:
            self.pending[event] = start
            self._lateness_by_key[event.key] = start.lateness
            if is_timeout:
                self.timeouts.add(event)
                self._last_began = max(self._last_began, start.began)
            else:
                self._expect_overtaker(event, start)

    def note_parked(
        self, operation: object, awaited_ids: Iterable[str], journal: SharedJournal
    ) -> None:
        """Keep the late starts that an operation awaits, until `note_unparked` is called."""
        for id in awaited_ids:
            record = journal.get(id)
            start = find_late_start(journal, record)
            if record is not None and start is not None:
                end = InnerEnd(record)
                self._inner_ends.setdefault(operation, []).append(end)
                self.pending[end] = start
                self._expect_overtaker(end, start)

    def note_unparked(self, operation: object) -> None:
        if self._inner_ends:
            for end in self._inner_ends.pop(operation, ()):
                self.forget(end)

    def _expect_overtaker(self, event: LateEvent, start: LateStart) -> None:
        self._last_began = max(self._last_began, start.began)
        self._enqueue(event, start.as_of)

    def is_pending(self, event: object) -> bool:
        return event in self.pending

    def forget(self, event: object) -> None:
        if event in self.pending:
            del self.pending[event]
            self.timeouts.discard(event)

    def withdraw(self, timeout: LateEvent) -> None:
        """Note that a timeout counts from its answer, and so has not started late after all."""
        if timeout in self.pending:
            began = self.pending[timeout].began
            self._markers.add_late_start(timeout.key, LateStart(began, began))
            del self._lateness_by_key[timeout.key]
            self.forget(timeout)

    def moment_of(self, key: str, ended_at: float) -> float:
        """Return when the event with this key would have ended, had it started on time."""
        return ended_at - self._lateness_by_key.get(key, 0)

    def note_ready(self, event: object) -> None:
        """Note an event's end. We may hear of an invoke's end after we took it to be running."""
        if event in self.pending and event not in self.timeouts:
            self._enqueue(event, self.pending[event].as_of)

    def find_overtaker(
        self, moment: float, ready_keys: Container[str], list_answers: Callable[[], list[float]]
    ) -> LateEvent | None:
        """Return the late event that comes before what arrived at `moment`, ready or not.

        `list_answers` returns the sorted times of the answers that the tasks have yet to see.
        """
        may_be_old = moment in self.running_timers or moment in self.backdated_ends
        if moment > self._last_began and not may_be_old:
            return None
        ends = self._first_ends_before(moment, ready_keys)
        has_overtaker = bool(ends)
        answers = None
        for timeout in self.timeouts:
            end = self._earliest_end(timeout, ready_keys)
            if has_overtaker and timeout.key in ready_keys:
                ends[timeout] = end  # It must be able to cut short the late start that it guards.
            elif end < moment and self.is_old(moment, *self.pending[timeout]):
                if answers is None:
                    answers = list_answers()
                if not self._may_have_reply(timeout, answers):
                    ends[timeout] = end
        if not ends:
            return None

        first = min(ends, key=lambda event: (ends[event], event.key))
        if first.key not in ready_keys:
            self.is_holding_back = True
            if not first.due_time():
                ready_ends = [end for event, end in ends.items() if event.key in ready_keys]
                self._hold_until(first, min([moment, *ready_ends]))
        return first

    def _may_have_reply(self, timeout: LateEvent, answers: list[float]) -> bool:
        """Return whether an answer has come in time, and since the tasks began to act late."""
        acted_from = self._resumed_at
        # Tasks with rivals store a marker before they act, so that shows an earlier late resume.
        stored_times = self._markers.stored_times
        position = bisect.bisect_left(stored_times, self.pending[timeout].as_of)
        if position < len(stored_times):
            acted_from = min(acted_from, stored_times[position])
        first_since = bisect.bisect_right(answers, acted_from)
        return first_since < len(answers) and answers[first_since] <= timeout.due_time()

    def _first_ends_before(
        self, moment: float, ready_keys: Container[str]
    ) -> dict[LateEvent, float]:
        """Return the first sleeps, waits and invokes that may overtake `moment`, and how early.

        Thousands may do so, so this stops as soon as no later one can matter.
        """
        ends: dict[LateEvent, float] = {}
        taken: dict[LateEvent, float] = {}
        has_running_invoke = False
        while self._queue and self._queue[0][0] < moment:
            queued_end, _, _, event = heapq.heappop(self._queue)
            if event not in self.pending or event in taken:
                continue
            end = self._earliest_end(event, ready_keys)
            is_ready = event.key in ready_keys
            is_running_invoke = not is_ready and not event.due_time()
            if end > queued_end and not is_running_invoke:
                self._enqueue(event, end)  # Others may come before its real end.
                continue
            taken[event] = end
            if end >= moment or not self.is_old(moment, *self.pending[event]):
                continue
            ends[event] = end
            has_running_invoke = has_running_invoke or is_running_invoke
            # A running invoke is given time until the first ready end, so we must find that too.
            if is_ready or not has_running_invoke:
                break
        for event, end in taken.items():
            self._enqueue(event, end)
        return ends

    def _enqueue(self, event: LateEvent, earliest_end: float) -> None:
        heapq.heappush(self._queue, (earliest_end, event.key, next(self._numbers), event))

    def _hold_until(self, invoke: LateEvent, moment: float) -> None:
        until = moment + self.pending[invoke].lateness
        self.hold = Hold(invoke.key, until, delays_timer=moment in self.running_timers)
        self._wake_in((until - self._now()) / 1000)

    def _earliest_end(self, event: LateEvent, ready_keys: Container[str]) -> float:
        if event.key in ready_keys:
            real_end = event.ended_at()
        else:
            real_end = event.due_time() or self._now()
        return real_end - self.pending[event].lateness

    def _now(self) -> float:
        return self._routine.invocation.now() * 1000
