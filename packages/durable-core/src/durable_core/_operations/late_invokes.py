"""Gives an invoke that has started late its time against the other futures of a `wait_any`.

    10:20   A callback is answered, after which the code starts an invoke and races it.
    10:30   The other future of that race is answered.
    15:00   The run is resumed, and the invoke starts. It has ten minutes to beat that answer.
    15:01   It ends. That counts as 10:21, so it wins.

Nobody knows how long an invoke takes, so a WAIT wakes the run when it has used up its time. Only an
answer that was waiting as the invoke began can be overtaken. A new one is never kept waiting.

All times here are the service's, in epoch milliseconds.
"""

import math
from collections.abc import Mapping, Sequence

from durable_core._engine.slot import Slot
from durable_core._history.ids import HANDLER, Kinds
from durable_core._history.late_starts import LateStart, find_late_start
from durable_core._history.records import Update
from durable_core._operations.wait import wait_opening
from durable_core.limits import DELAY_SECONDS


class LateInvokes:
    """The contenders of one race that have started late."""

    def __init__(self, race: Slot, timer: Slot, invokes: Sequence[tuple[Slot, LateStart]]) -> None:
        self._race = race
        self._timer_id = timer.identity.id
        self._routine = race.routine
        self._slots = {slot.identity.id: slot for slot, _ in invokes}
        self._starts = {slot.identity.id: start for slot, start in invokes}
        self.alarm_id: str | None = None
        """The id of the WAIT that ends the holding back of an answer, if one is held back."""

    def pick_winner(self, arrivals: Mapping[str, float]) -> tuple[str | None, list[Update]]:
        """Return the winner, or None if it is not known yet, and what must be stored first.

        `arrivals` says when each contender or the timer has really ended, if it has.
        """
        self.alarm_id = None
        first = min(arrivals, key=arrivals.__getitem__, default=None)
        if first is None or not self._can_be_overtaken(first, arrivals[first]):
            return first, []

        really_first = first
        notes = []
        for id, start in self._starts.items():
            notes += self._slots[id].noting_late_start(start)
        moments = {id: ended_at - self._lateness_of(id) for id, ended_at in arrivals.items()}
        first = min(moments, key=moments.__getitem__)
        if first == self._timer_id:
            if self._may_be_reply(arrivals[really_first]):
                return really_first, notes
            return first, notes

        now = self._routine.invocation.now() * 1000
        running = [start for id, start in self._starts.items() if id not in arrivals]
        until = moments[first] + max((start.lateness for start in running), default=0)
        if not running or until <= now:
            return first, notes
        return None, notes + self._set_alarm(until, now)

    def _can_be_overtaken(self, id: str, ended_at: float) -> bool:
        if id == self._timer_id:
            return False
        its_start = self._starts.get(id)
        if its_start is None:
            return any(ended_at <= start.began for start in self._starts.values())
        # Invokes that were due together are equally late, so their real ends are in order.
        return any(start.as_of < its_start.as_of for start in self._starts.values())

    def _may_be_reply(self, answered_at: float) -> bool:
        """Return whether a step that ran late may have asked for this, and so has its timeout."""
        as_of = min(start.as_of for start in self._starts.values())
        for record in self._routine.journal.children(self._race.identity.parent_id or HANDLER.id):
            if as_of < record.operation.get("StartTimestamp", 0) <= answered_at:
                return True
        return False

    def _lateness_of(self, id: str) -> int:
        start = self._starts.get(id)
        if start is None:
            journal = self._routine.journal
            start = find_late_start(journal, journal.get(id))
        if start is None:
            return 0
        return start.lateness

    def _set_alarm(self, until: float, now: float) -> list[Update]:
        identity = self._race.identity.child(Kinds.SLEEP, f"hold-{round(until)}", label="hold")
        self.alarm_id = identity.id
        if self._routine.journal.get(identity.id) is not None:
            return []
        seconds = min(math.ceil((until - now) / 1000), DELAY_SECONDS)
        return [wait_opening(Slot(self._routine, identity), seconds, "internal")]
