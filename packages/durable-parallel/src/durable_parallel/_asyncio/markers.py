"""Reads and writes markers: the small steps that store the order of events.

A marker's result is a list of entries, with spaces between them. It is a stored format:

    3fa85f641c2b     An event's key. Tasks saw the events in the order of these entries.
    +9c1d22e07a10    A task's first operation, where contexts share records. See unvisited.py.
    -77b0c4d5e6f1    A record that replay need not reach. See format1.py.
    @5d0e6b7a41c9:1798216577783
                     When the answer arrived on which an operation's end rests. See arrivals.py.
    ~8e2f1a9b3c70:1798216577783:1798233377783
                     When something should have started, and when it did. See late_starts.py.
    =41c9d07e5b2a:3fa85f641c2b
                     The alias and the key of a timer that fired with no WAIT. See timers.py.
    !task:3fa85f641c2b
                     A notice, which takes `Cancelled` one step further. See winding_up.py.

order.py decides when a marker is needed.
"""

from collections import deque

from durable_core.extend.operations import LateStart, Outcome, Routine, Scope, StepSlot, Update

_MAX_ENTRIES_PER_MARKER = 10_000
_FIRST_CALL = "+"
_EXCUSED = "-"
_ARRIVAL = "@"
_LATE_START = "~"
_ALIAS = "="


class Markers:
    """The markers of one handler or branch: what they hold, and what the next one will hold."""

    def __init__(self, scope: Scope, routine: Routine, is_fresh: bool) -> None:
        """Read the markers in `scope`, unless it `is_fresh` and so has no history.

        That scope is the handler's or the branch's. A child context's would not do, since its
        records are dropped when it finishes.
        """
        self.count = 0
        """How many markers there are."""
        self.listed: deque[str] = deque()
        """The keys of the stored events that replay has yet to deliver, in order."""
        self.first_calls: set[str] = set()
        """The keys of the stored `+` entries, which name tasks' first operations."""
        self.excused: set[str] = set()
        """The keys of the `-` entries, which name records that replay need not reach."""
        self.arrivals: dict[str, float] = {}
        """By key, the times that operations have inherited from their answers."""
        self.late_starts: dict[str, LateStart] = {}
        """By key, the timers, waits and invokes that started late."""
        self.timer_keys: dict[str, str] = {}
        """By alias, the keys of the timers that fired with no WAIT."""
        self.stored_times: list[float] = []
        """When earlier invocations stored the markers, in order and in epoch milliseconds."""
        self.must_store = False
        """Whether a replay would go wrong without the entries that are not stored yet."""
        self._identity = scope.identity
        self._first_count = scope.count
        self._routine = routine
        self._unstored: list[str] = []
        self._stored_arrivals: set[str] = set()
        if not is_fresh:
            self._read()

    def add_event(self, key: str) -> None:
        """List an event in the next marker, if one is ever stored."""
        self._unstored.append(key)

    def add_first_call(self, key: str) -> None:
        """Require a marker that names this operation as the first of a task."""
        if key not in self.first_calls:
            self._unstored.append(_FIRST_CALL + key)
            self.must_store = True

    def add_excused(self, key: str) -> None:
        """Require a marker that excuses replay from reaching this record."""
        self.excused.add(key)
        self._unstored.append(_EXCUSED + key)
        self.must_store = True

    def add_arrival(self, key: str, arrived_at: float) -> None:
        """Require a marker with the time of an operation's answer, which its end will hide."""
        entry = f"{_ARRIVAL}{key}:{arrived_at:.0f}"
        # An invocation that ends just after storing it must not make the next one store it again.
        if entry not in self._stored_arrivals:
            self._unstored.append(entry)
            self.must_store = True

    def add_late_start(self, key: str, start: LateStart) -> None:
        """Require a marker that says how late a timer, a wait or an invoke has started."""
        self.late_starts[key] = start
        self._unstored.append(f"{_LATE_START}{key}:{start.to_text()}")
        self.must_store = True

    def add_alias(self, alias: str, key: str) -> None:
        """List a timer's alias in the next marker, unless one has it already."""
        if alias != key and alias not in self.timer_keys:
            self._unstored.append(f"{_ALIAS}{alias}:{key}")

    def take_updates(self) -> list[Update]:
        """Return the updates that store the entries since the last marker, for sending."""
        entries = self._unstored
        self._unstored = []
        self.must_store = False

        updates: list[Update] = []
        for start in range(0, len(entries), _MAX_ENTRIES_PER_MARKER):
            text = " ".join(entries[start : start + _MAX_ENTRIES_PER_MARKER])
            slot = self._next_slot()
            updates.extend(slot.opening("internal"))
            updates.append(slot.ending(Outcome(text)))
            self.count += 1
        return updates

    def _read(self) -> None:
        entries: dict[str, None] = {}  # A dict serves as an ordered set.
        while True:
            record = self._routine.journal.get(self._next_slot().identity.id)
            if record is None:
                break
            self.count += 1
            self.stored_times.append(record.ended_at)
            for entry in record.result.split():
                # An event that a retry ran again is listed twice, and its later place counts.
                entries.pop(entry, None)
                entries[entry] = None

        for entry in entries:
            if entry.startswith(_FIRST_CALL):
                self.first_calls.add(entry.removeprefix(_FIRST_CALL))
            elif entry.startswith(_EXCUSED):
                self.excused.add(entry.removeprefix(_EXCUSED))
            elif entry.startswith(_ARRIVAL):
                key, _, arrived_at = entry.removeprefix(_ARRIVAL).partition(":")
                self.arrivals[key] = float(arrived_at)
                self._stored_arrivals.add(entry)
            elif entry.startswith(_LATE_START):
                key, _, start = entry.removeprefix(_LATE_START).partition(":")
                self.late_starts[key] = LateStart.from_text(start)
            elif entry.startswith(_ALIAS):
                alias, key = entry.removeprefix(_ALIAS).split(":")
                self.timer_keys[alias] = key
            else:
                self.listed.append(entry)

    def _next_slot(self) -> StepSlot:
        identity = self._identity.marker(self._first_count, self.count + 1)
        return StepSlot(self._routine, identity)
