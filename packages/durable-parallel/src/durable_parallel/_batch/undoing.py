"""Lets the branches of a batch that has ended early finish the undoing that they have begun.

Such a branch is resumed with `only_undoes`, so it starts nothing but undo steps. Its outcome is
neither stored nor counted, so the batch's result does not depend on how long the undoing takes.

The batch may have to suspend meanwhile. Replay could not work its decision out again: it sees the
ended branches in another order, and a flat branch leaves no end. So the decision is stored first.
"""

import json
from collections.abc import Iterable
from itertools import count

from durable_core.extend.operations import (
    ContextSlot,
    Identity,
    Kinds,
    Outcome,
    Record,
    StepSlot,
    is_undo_mark,
    lies_in,
    log_unfinished_undo,
    open_records,
)
from durable_parallel._branches.base import Branch
from durable_parallel._journal.gate import SharedJournal
from durable_parallel._values.results import CompletionReason


class UndoTracker:
    """Finds the undoing that a batch's branches have begun, and logs what they cannot finish."""

    def __init__(self) -> None:
        self.journal: SharedJournal | None = None
        """The journal to which the branches post, once they run."""
        self._abandoned: list[Branch] = []
        self._of_flat_branches: list[Record] | None = None

    def refresh(self) -> None:
        """Forget what was read, since the history may have changed."""
        self._of_flat_branches = None

    def is_undoing(self, branch: Branch) -> bool:
        """Return whether a branch has undoing left, once all that was posted has been stored."""
        if self.journal is not None and self._unfinished_in(branch):
            self.journal.commit()  # The end of its undoing may only have been posted.
            self.refresh()
        return bool(self._unfinished_in(branch))

    def abandon(self, branch: Branch) -> None:
        """Note that a branch has been stopped for good, whatever it was doing."""
        self._abandoned.append(branch)

    def log_abandoned(self) -> None:
        """Log the undoing that the abandoned branches had begun and not finished."""
        if self._abandoned:
            self._abandoned[0].scope.routine.commit()  # Some undoing may only just have ended.
        self.refresh()
        for branch in self._abandoned:
            for record in self._unfinished_in(branch):
                branch.scope.routine.journal.check()  # It raises if a history is only checked.
                log_unfinished_undo(branch.scope, record)

    def _unfinished_in(self, branch: Branch) -> list[Record]:
        """Return the open marks of a branch or, if it has none, its unfinished undo steps."""
        identity = branch.identity
        if not branch.has_begun or identity.kind.type not in ("CONTEXT", ""):
            return []
        if identity.kind.type:
            records = self._read(branch)
        else:
            # The records of all flat branches lie together, so they are read only once.
            if self._of_flat_branches is None:
                self._of_flat_branches = self._read(branch)
            records = [record for record in self._of_flat_branches if lies_in(record, identity)]
        return list(filter(is_undo_mark, records)) or records

    @staticmethod
    def _read(branch: Branch) -> list[Record]:
        records = open_records(branch.scope.routine.journal, branch.identity)
        # Undoing that format 2 began has no mark, and is known only by its fact.
        return [record for record in records if is_undo_mark(record) or "Undoes" in record.facts]


class EarlyEnd:
    """The stored decision of a batch that has ended early, but waits for undo steps.

    Decisions are numbered steps, of which the last holds. An empty one lifts the one before it, so
    that a batch which a retry reopens decides anew.
    """

    def __init__(self, slot: ContextSlot) -> None:
        self._slot = slot
        self._count = 0
        self.reason: CompletionReason | None = None
        self.ended_flat: set[int] = set()
        """The indexes of the flat branches whose outcomes count."""
        if slot.record is None or slot.only_rebuilds:
            return
        last = ""
        for number in count(1):
            record = slot.routine.journal.get(self._identity(number).id)
            if record is None:
                break
            self._count = number
            last = record.result
        if last:
            stored = json.loads(last)
            self.reason = CompletionReason(stored["reason"])
            self.ended_flat = set(stored["ended"])

    def store(self, reason: CompletionReason, branches: Iterable[Branch]) -> None:
        """Store the decision, unless that is done."""
        if self.reason is not None:
            return
        flat = [branch for branch in branches if not branch.identity.kind.type]
        ended = [branch.index for branch in flat if branch.has_ended]
        self._write(json.dumps({"reason": reason, "ended": ended}))
        self.reason = reason

    def lift(self) -> None:
        """Make the stored decision void, if there is one."""
        if self.reason is not None:
            self._write("")
            self.reason = None
            self.ended_flat = set()

    def _write(self, text: str) -> None:
        self._count += 1
        step = StepSlot(self._slot.routine, self._identity(self._count))
        self._slot.routine.journal.post(*step.opening("internal"), step.ending(Outcome(text)))

    def _identity(self, number: int) -> Identity:
        return self._slot.identity.child(Kinds.EARLY_END, f"end-{number}", label="end")
