"""The order in which tasks see things end, and the markers that store it.

The service's timestamps may tie or run backwards, so they cannot tell a replay that order. It has
a rule instead: of the operations that we end ourselves, the one that was called first. An event
that keeps the rule needs no record, whenever the others turn out to end. After any other, a marker
lists the events since the last marker.
"""

import heapq
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Protocol

from durable_core.extend.operations import Kinds, Outcome, Routine, Scope, StepSlot, Update

_KEYS_IN_A_MARKER = 10_000
OWN, OUTSIDE, TIMER = range(3)


class Event(Protocol):
    """An operation's end, the start of a child's async function, or a timer's firing."""

    key: str
    """The same in every invocation."""
    number: int
    """Its place in the order of calls."""
    source: int
    """OWN; OUTSIDE, if the service ends it; or TIMER, if this machine's clock does."""
    around: tuple["Event", ...]
    """The child contexts that it lies in, which cannot end before it."""

    def ended_at(self) -> float: ...
    def deliver(self) -> None: ...


class Order:
    def __init__(self, scope: Scope, routine: Routine, is_fresh: bool) -> None:
        """The markers hang from `scope`, which outlives all that they order."""
        self._identity, self._first_count, self._routine = scope.identity, scope.count, routine
        self._markers = 0
        keys: dict[str, None] = {}
        while not is_fresh and (record := routine.journal.get(self._marker().identity.id)):
            self._markers += 1
            for key in record.result.split():  # a retry may have moved one, so the last counts
                keys.pop(key, None)
                keys[key] = None
        self.left_behind = {key[1:] for key in keys if key[0] == "-"}
        """Records that cancelled tasks made, when format 1 let them go on."""
        self.first_calls = {key[1:] for key in keys if key[0] == "+"}
        """Each task's first operation, where the history cannot tell whose a record is."""
        self.listed = deque(key for key in keys if key[0] not in "-+")
        """What the markers list, and replay has yet to hand out."""
        self.goes_by_time = not (is_fresh or self._markers)
        """Format 1 has no markers, and then timestamps are the best guess."""
        self.must_store = False
        """Whether a replay could not work out the order so far."""
        self.had_choice = self.has_cancelled = False
        self._passed: set[str] = set()
        self._unstored: list[str] = []
        self._own: OrderedDict[Event, None] = OrderedDict()
        self._outside: set[Event] = set()
        self._ready: dict[str, Event] = {}
        self._queue: list[tuple[float, float, int, str]] = []

    def expect(self, event: Event) -> None:
        if event.source == OWN:
            self._own[event] = None
        else:
            self._outside.add(event)

    def forget(self, event: Event) -> None:
        self._own.pop(event, None)
        self._outside.discard(event)
        self._ready.pop(event.key, None)

    def note_ready(self, event: Event) -> None:
        self._ready[event.key] = event
        if self.goes_by_time and event.source != TIMER:
            rank = OWN, event.ended_at()
        else:
            rank = event.source, event.ended_at() if event.source == OUTSIDE else 0
        heapq.heappush(self._queue, (*rank, event.number, event.key))

    def take_listed(self, timer: Event | None) -> Event | None:
        """The next listed event, if that is ready. A `timer` that is set always is."""
        if (event := self._ready.get(self.listed[0], timer)) is not None:
            self.listed.popleft()
            self.forget(event)
        return event

    def pass_listed(self) -> None:
        """It lay in a context that has finished, is set only when cold, or must run again."""
        self._passed.add(self.listed.popleft())

    def leave_behind(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.left_behind.add(key)
            self._unstored.append(f"-{key}")
            self.must_store = True

    def note_first_call(self, key: str) -> None:
        if key not in self.first_calls:
            self._unstored.append(f"+{key}")
            self.must_store = True

    def note_cancelling(self) -> None:
        """With no marker at all, a replay would take the history for one of format 1."""
        self.has_cancelled = True
        if not (self._markers or self.goes_by_time or self.left_behind):
            self.leave_behind([""])

    def take(self) -> Event | None:
        """The next of those that are ready, where no marker says which."""
        while self._queue:
            if (event := self._ready.get(heapq.heappop(self._queue)[-1])) is not None:
                self.forget(event)
                self._unstored.append(event.key)
                self.must_store |= event.key in self._passed or not self._keeps_rule(event)
                return event
        return None

    def store(self) -> list[Update]:
        """The markers for all that has been handed out since the last one."""
        keys, self._unstored = self._unstored, []
        self.must_store = self.had_choice = False
        updates = []
        for start in range(0, len(keys), _KEYS_IN_A_MARKER):
            slot, text = self._marker(), " ".join(keys[start : start + _KEYS_IN_A_MARKER])
            updates += [*slot.opening("internal"), slot.ending(Outcome(text))]
            self._markers += 1
        return updates

    def _keeps_rule(self, event: Event) -> bool:
        rival = next((each for each in self._own if each not in event.around), None)
        if event.source == TIMER:
            return False
        if rival is None and not self._outside:
            return True
        self.had_choice = True
        # With no marker at all, a replay would go by time.
        is_first = rival is None or rival.number > event.number
        return event.source == OWN and is_first and self._markers > 0

    def _marker(self) -> StepSlot:
        number = self._markers + 1
        position = f"order-{self._first_count}-{number}"
        identity = self._identity.child(Kinds.ORDER, position, label=f"order#{number}")
        return StepSlot(self._routine, identity)
