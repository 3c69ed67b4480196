"""Gives a branch that waits after a late resume the time that it would have had.

    10:20   Branch 0 is answered.
    10:30   Branch 1 is answered.
    15:00   The run is resumed. Branch 0 starts a wait of a minute, and parks. Branch 1 could end,
            but that wait counts as ending at 10:21. So branch 1 is held back, and we suspend.
    15:01   Branch 0 ends, and then branch 1.

durable-core stores how late the wait has started. A step or a part has no context in which it could
do that, so it is done here as the branch parks.

A branch that has run to its end has lost the time of its answer. So a hidden step keeps those times
whenever the batch suspends on a late start. Nobody knows how long an invoke takes, so a WAIT wakes
the run when a late one has used up its time.

All times here are the service's, in epoch milliseconds.
"""

import json
import math
from collections.abc import Mapping
from typing import NamedTuple

from durable_core.extend.operations import (
    ContextSlot,
    Kinds,
    Outcome,
    Slot,
    StepSlot,
    Update,
    find_late_start,
)
from durable_core.limits import DELAY_SECONDS
from durable_core.service import Status
from durable_parallel._batch.arrivals import first_new_answer_at
from durable_parallel._branches.base import Branch
from durable_parallel._journal.gate import SharedJournal


class _LateEnd(NamedTuple):
    """The end of a late start that a parked branch awaits."""

    id: str
    due_at: float
    """When it will really come, or 0 for an invoke."""
    lateness: int


class LateBranches:
    """The lateness of one batch or flow that is a race, or that lies in one."""

    def __init__(self, slot: ContextSlot, raced_from: float | None) -> None:
        """`raced_from` is the moment from which the batch goes on, as `Routine` defines it."""
        self.answered_at = 0.0
        """The latest moment of the ends that earlier invocations have settled."""
        self.moments: dict[int, float] = {}
        """By index, the moments of the ends that earlier invocations have held back."""
        self.is_raced = raced_from is not None
        self._routine = slot.routine
        self._identity = slot.identity
        self._lateness = 0.0
        self._lateness_by_index: dict[int, float] = {}
        """How late the steps and parts were as they last began to run."""
        self._awaited: dict[int, list[_LateEnd]] = {}
        self._alarms: dict[str, float] = {}
        """By the id of each invoke that holds something back, when it has used up its time."""
        self._note_count = 0
        if slot.record is not None:
            self._read_notes()
        elif raced_from:
            self.go_on_from(raced_from)

    def go_on_from(self, moment: float) -> None:
        """Note that the branches which begin from now on would have begun at `moment`."""
        self._lateness = self._now() - moment

    def note_start(self, branch: Branch) -> float:
        """Note that a branch starts to run now, and return its `Routine.raced_from`."""
        raced_from = 0.0
        if not branch.has_begun:
            raced_from = self._now() - self._lateness
        if branch.runs_elsewhere or branch.identity.kind.type == "STEP":
            as_of = raced_from or first_new_answer_at(branch) or self._now()
            self._lateness_by_index[branch.index] = self._now() - as_of
        return raced_from

    def store_lateness(
        self, index: int, parked: Branch, awaits: Mapping[str, str], journal: SharedJournal
    ) -> None:
        """Store how late a step's retry delay or a part has started, if it has."""
        lateness = self._lateness_by_index.get(index, 0)
        start = self._routine.late_start_since(self._now() - lateness)
        if start is None:
            return
        journal.commit()  # Its start has only been posted.
        for id in awaits:
            record = self._routine.journal.get(id)
            if record is not None:
                slot = Slot(self._routine, parked.identity._replace(id=id))
                journal.commit(*slot.noting_late_start(start, record.attempts))

    def note_parked(self, index: int, awaits: Mapping[str, str]) -> None:
        journal = self._routine.journal
        for id in awaits:
            record = journal.get(id)
            start = find_late_start(journal, record)
            if record is not None and start is not None:
                end = _LateEnd(id, 1000 * (record.due or 0), start.lateness)
                self._awaited.setdefault(index, []).append(end)

    def forget(self, index: int) -> None:
        """Note that a branch is no longer parked."""
        self._awaited.pop(index, None)

    def forget_all(self) -> None:
        self._awaited.clear()

    def holds_back(self, moment: float) -> bool:
        """Return whether a parked branch may yet go on before `moment`."""
        for ends in self._awaited.values():
            for end in ends:
                until = moment + end.lateness
                if (end.due_at or self._now()) >= until:
                    continue
                if not end.due_at:
                    self._alarms[end.id] = min(until, self._alarms.get(end.id, math.inf))
                return True
        return False

    def prepare_to_suspend(
        self, answered_at: float, moments: dict[int, float]
    ) -> tuple[list[Update], dict[str, str]]:
        """Return what the next invocation needs stored, and the WAITs that must bring it about."""
        updates: list[Update] = []
        awaits: dict[str, str] = {}
        if not self._awaited:
            return updates, awaits

        if answered_at > self.answered_at or moments.keys() - self.moments.keys():
            note = self._next_note()
            text = json.dumps([answered_at, list((self.moments | moments).items())])
            updates += [*note.opening("internal"), note.ending(Outcome(text))]

        for id, until in self._alarms.items():
            if until <= self._now():
                continue
            position = f"hold-{id}-{round(until)}"
            identity = self._identity.child(Kinds.SLEEP, position, label="hold")
            awaits[identity.id] = Status.STARTED
            if self._routine.journal.get(identity.id) is None:
                seconds = min(math.ceil((until - self._now()) / 1000), DELAY_SECONDS)
                alarm = StepSlot(self._routine, identity)
                updates.append(alarm.starting("internal", WaitOptions={"WaitSeconds": seconds}))
        return updates, awaits

    def _read_notes(self) -> None:
        while True:
            record = self._routine.journal.get(self._next_note().identity.id)
            if record is None:
                return
            self._note_count += 1
            self.answered_at, moments = json.loads(record.result)
            self.moments = dict(moments)

    def _next_note(self) -> StepSlot:
        number = self._note_count + 1
        identity = self._identity.child(Kinds.LATENESS, f"ends-{number}", label=f"ends#{number}")
        return StepSlot(self._routine, identity)

    def _now(self) -> float:
        return self._routine.invocation.now() * 1000
