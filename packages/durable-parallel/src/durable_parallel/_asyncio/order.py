"""Chooses which event the tasks see next, and decides when that choice must be stored.

The service's timestamps may tie or run backwards, so they cannot tell a replay the order. It has
a default instead: of the operations that we end ourselves, the one that was called first. An event
that follows the default needs no record. Any other needs a marker, which lists all the events
since the last marker, and which is stored before anything acts on that order.

Suppose that tasks call the steps A, B and C, in that order, and that a marker exists already:

    ends     still open    would replay choose it?    so
    A        B, C          yes                        nothing is stored
    C        B             no, it would choose B      a marker is now needed
    (C's task calls step D)                           D is held until the marker "A C" is stored
    B        D             yes                        nothing is stored

Replay finds that all have ended. It delivers A and C, as listed, and then B and D by the default.

The end of a wait, a callback or an invoke follows the default only if nothing else was open. A
timer that fires in this process never does, since a marker is the only record that it leaves.

All of that says whether a choice must be stored. The choice itself is made as follows. Of the
events that are ready, those that we end ourselves go first. Answers and timers then go by the time
at which they arrived, and wait for any operation that may yet end earlier. See arrivals.py.
"""

import heapq
import math
from collections import OrderedDict
from enum import IntEnum
from itertools import chain
from typing import Protocol

from durable_core.extend.operations import Update
from durable_parallel._asyncio.arrivals import Arrivals
from durable_parallel._asyncio.format1 import Format1Replay
from durable_parallel._asyncio.late_starts import LateStarts
from durable_parallel._asyncio.markers import Markers


class Source(IntEnum):
    """What brings an event about."""

    SDK = 0
    """This process, as for a step or a child context."""
    SERVICE = 1
    """The service, as for a wait, a callback, an invoke, or an operation that rests on one."""
    CLOCK = 2
    """This machine's clock, as for a timer."""


class Event(Protocol):
    """An operation's end, the start of a child context's async function, or a timer's firing."""

    key: str
    """Names the event in markers. It is the same in every invocation."""
    call_number: int
    """The place of its operation in the order of calls."""
    source: Source
    enclosing: tuple["Event", ...]
    """The child contexts that it lies in. They cannot end before it."""

    def ended_at(self) -> float:
        """Return when the event or its answer arrived, by the service's clock, or 0 if unknown."""

    def deliver(self) -> None:
        """Let the tasks see the event."""


_Heap = list[tuple[float, int, str]]
"""Ready events, as their time, call number and key. Those that have been forgotten are skipped."""


class EventOrder:
    """The events of one handler or branch. Each is first expected, then ready, and then taken."""

    def __init__(
        self, markers: Markers, format1: Format1Replay, arrivals: Arrivals, late_starts: LateStarts
    ) -> None:
        self.had_choice = False
        """Whether, since the last marker, an event was taken while another was expected."""
        self._markers = markers
        self._format1 = format1
        self._arrivals = arrivals
        self._late_starts = late_starts
        # An OrderedDict finds its first key at once after many removals, and a dict does not.
        self._expected_from_sdk: OrderedDict[Event, None] = OrderedDict()
        self._expected_from_outside: set[Event] = set()
        self._ready: dict[str, Event] = {}
        self._own_ends: _Heap = []
        self._answers: _Heap = []
        self._alarms: _Heap = []
        """The timers that this invocation has both set and fired."""
        self._skipped_keys: set[str] = set()

    def expect(self, event: Event) -> None:
        """Note that `event` may come, and so competes with the others."""
        if event.source is Source.SDK:
            self._expected_from_sdk[event] = None
        else:
            self._expected_from_outside.add(event)

    def forget(self, event: Event) -> None:
        """Note that `event` has been taken, or will never be."""
        self._expected_from_sdk.pop(event, None)
        if self._expected_from_outside:  # Hashing an operation takes a call of Python code.
            self._expected_from_outside.discard(event)
        if self._late_starts.pending:
            self._late_starts.forget(event)
        self._ready.pop(event.key, None)

    def note_ready(self, event: Event) -> None:
        """Note that `event` has happened, and may be taken."""
        self._ready[event.key] = event
        if self._late_starts.pending:
            self._late_starts.note_ready(event)
        # In format 1, the timestamps decide for our own operations too.
        if event.source is Source.SDK and not self._format1.is_active:
            heapq.heappush(self._own_ends, (0, event.call_number, event.key))
            return
        is_stored = event in self._expected_from_outside
        heap = self._answers
        if event.source is Source.CLOCK and not is_stored:
            heap = self._alarms
        heapq.heappush(heap, (event.ended_at(), event.call_number, event.key))

    def has_rivals(self, event: Event) -> bool:
        """Return whether any other event is expected, apart from the contexts around `event`."""
        for other in chain(self._expected_from_outside, self._expected_from_sdk):
            if other is not event and other not in event.enclosing:
                return True
        return False

    @property
    def has_ready_answer(self) -> bool:
        return bool(self._answers) and self._first_in(self._answers) is not None

    @property
    def has_skipped_event_ready(self) -> bool:
        """Whether an event has come after all, since replay passed its place in the markers."""
        return not self._skipped_keys.isdisjoint(self._ready)

    def first_answer_at(self) -> float:
        """Return when the first of the ready answers arrived, or infinity if there is none."""
        if self._first_in(self._answers) is None:
            return math.inf
        return self._answers[0][0]

    def take_listed(self, pending: Event | None) -> Event | None:
        """Take the event that the markers list next, or return None if it is not ready.

        `pending` is the timer or the notice with that key, if any. It need not be due.
        """
        event = self._ready.get(self._markers.listed[0], pending)
        if event is not None:
            self._markers.listed.popleft()
            self.forget(event)
        return event

    def skip_listed(self) -> None:
        """Skip the event that the markers list next, because this replay will not produce it.

        That happens when its context has finished, when it is a timer that a library sets only on
        a cold start, or when a retry has reopened it.
        """
        self._skipped_keys.add(self._markers.listed.popleft())

    def find_next(self, may_wait: bool, first_in_line_at: float = math.inf) -> Event | None:
        """Return the ready event whose turn it is, if any. This is for when no marker lists one.

        If it `may_wait`, an answer or a timer lets the operations go first that stand before it.
        `first_in_line_at` is when the first answer arrived that an operation has yet to act on.
        """
        own_end = self._first_in(self._own_ends)
        if own_end is not None:
            return own_end

        self._arrivals.is_holding_back = False
        late_starts = self._late_starts
        late_starts.is_holding_back = False
        late_starts.hold = None
        if late_starts.pending and may_wait:
            moment = min(self.first_answer_at(), first_in_line_at)
            overtaker = late_starts.find_overtaker(moment, self._ready, self._list_answers)
            if overtaker is not None:
                return self._find_next_with_overtaker(overtaker.key)

        answer = self._first_in(self._answers)
        alarm = self._first_in(self._alarms)
        if answer is not None and (alarm is None or self._answers[0][0] <= self._alarms[0][0]):
            if not may_wait or answer.source is Source.SDK:
                return answer
            if not self._arrivals.is_held_back(self._answers[0][0]):
                return answer
        # An alarm waits for no step, since it may be the timeout of that very step.
        if alarm is None or not may_wait:
            return alarm
        if self._arrivals.is_storing_answer_before(self._alarms[0][0]):
            return None
        return alarm

    def _list_answers(self) -> list[float]:
        """Return the sorted times of the waiting answers, apart from timers and late starts."""
        times = self._arrivals.moments_in_line()
        for event in self._ready.values():
            is_answer = event.source is Source.SERVICE and not self._late_starts.is_pending(event)
            if is_answer and event.ended_at() not in self._late_starts.running_timers:
                times.append(event.ended_at())
        return sorted(times)

    def _find_next_with_overtaker(self, key: str) -> Event | None:
        """Return the late event that goes before all answers, or an alarm while it cannot."""
        event = self._ready.get(key)
        if event is not None:
            moment = self._late_starts.moment_of(key, event.ended_at())
            if not self._arrivals.is_held_back(moment):
                return event
        return self._first_in(self._alarms)

    def take(self, event: Event) -> None:
        """Take the event that `find_next` returned, and require a marker if replay needs one."""
        self.forget(event)
        self._markers.add_event(event.key)
        # If it was skipped, an old marker lists it too early, and a new one must correct that.
        if event.key in self._skipped_keys or not self._follows_default(event):
            self._markers.must_store = True

    def take_marker_updates(self) -> list[Update]:
        """Return the updates that store the order so far. The caller sends them."""
        self.had_choice = False
        return self._markers.take_updates()

    def _first_in(self, heap: _Heap) -> Event | None:
        while heap:
            event = self._ready.get(heap[0][-1])
            if event is not None:
                return event
            heapq.heappop(heap)
        return None

    def _follows_default(self, event: Event) -> bool:
        """Return whether replay would take `event` now with no marker. Also note any choice."""
        if event.source is Source.CLOCK:
            return False
        rival = self._first_rival_of(event)
        if rival is None and not self._expected_from_outside:
            return True

        self.had_choice = True
        if event.source is not Source.SDK or self._format1.would_be_assumed:
            return False
        return rival is None or rival.call_number > event.call_number

    def _first_rival_of(self, event: Event) -> Event | None:
        """Return the earliest called of our own operations that could have ended before `event`."""
        for other in self._expected_from_sdk:
            if other not in event.enclosing:
                return other
        return None
