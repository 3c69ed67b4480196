"""Spares a resumed batch from building the branches that this invocation has no use for.

A map whose thousand branches wake one by one is resumed a thousand times, and each time only one of
them can go on. So we first glance at the record of each, which is many times cheaper than making a
`Branch`, and sort them:

    succeeded    They are only counted, and are built when the batch ends.
    resting      The history proves that they still wait. Only what they wait for is kept.
    not begun    Those for which `max_concurrency` has no room are built when it has.
    any other    They are built at once.

Whenever the batch needs to know more, it calls `wake_all`, and goes on as if all had been built.
That is so when it stops, when it turns out to be late, and when it runs for more than a moment.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import cast

from durable_core.extend.operations import (
    ContextSlot,
    Outcomes,
    Record,
    Scope,
    awaited_in,
    find_late_start,
    operation_id,
)
from durable_core.service import Status
from durable_parallel._batch.spec import Job
from durable_parallel._branches.base import Branch

# Building any branches means one pass over all indexes, so several are built together.
_UNSTARTED_AT_ONCE = 32


def may_rest(slot: ContextSlot, job: Job) -> bool:
    """Return whether this batch is being resumed, and needs only its totals to decide its end."""
    if job.layout.record_type is None or job.completion.min_successful or job.completion.decide:
        return False
    if slot.record is None or slot.record.status != Status.STARTED:
        return False
    routine = slot.routine
    if routine.only_undoes or routine.moment_in_race() is not None:
        return False
    if "Digests" in slot.record.facts and "Digest" not in slot.record.facts:
        return False  # A map of format 1 checks each item that has begun.
    return not routine.invocation.only_replays


class RestingBranches:
    """The branches of one batch that have not been built. Each is known by its first index."""

    def __init__(self, slot: ContextSlot, scope: Scope, job: Job) -> None:
        self.built: list[Branch] = []
        """All the branches that have been built so far."""
        self.success_count = 0
        """How many items the succeeded branches hold."""
        self.awaits: dict[str, str] = {}
        """The records for which the resting branches wait, with the status of each."""
        self._slot = slot
        self._scope = scope
        self._job = job
        self._succeeded: list[int] = []
        self._resting: list[int] = []
        self._unstarted: deque[int] = deque()

        others = self._sort_branches()
        free_places = (job.max_concurrency or math.inf) - len(self._resting)
        while self._unstarted and free_places > 0:
            others.append(self._unstarted.popleft())
            free_places -= 1
        self._build(others)

    @property
    def resting_count(self) -> int:
        return len(self._resting)

    def take_unstarted(self) -> list[Branch]:
        """Build and return the next few branches that have not begun."""
        count = min(_UNSTARTED_AT_ONCE, len(self._unstarted))
        return self._build([self._unstarted.popleft() for _ in range(count)])

    def wake_all(self) -> list[Branch]:
        """Build and return all the branches that have not ended."""
        unfinished = self._build([*self._resting, *self._unstarted])
        self._resting.clear()
        self._unstarted.clear()
        self.awaits.clear()
        return unfinished

    def build_succeeded(self) -> None:
        """Add the succeeded branches to `built`, with their outcomes."""
        for branch in self._build(self._succeeded):
            outcome = branch.recall()
            assert outcome is not None
            branch.end(outcome)
        self._succeeded.clear()

    def _build(self, starts: list[int]) -> list[Branch]:
        if not starts:
            return []
        branches = list(self._make_branches(set(starts).__contains__))
        self.built += branches
        return branches

    def _make_branches(self, is_wanted: Callable[[int], bool]) -> Iterable[Branch]:
        return self._job.make_branches(self._slot, self._scope, is_wanted)

    def _sort_branches(self) -> list[int]:
        """Sort all branches by their records, and return those that must be built now."""
        starts: list[int] = []
        # We only want to learn where each branch starts. `append` notes that and returns None, so
        # no branch is built. A function of our own would cost a Python call for every branch.
        note_and_refuse = cast("Callable[[int], bool]", starts.append)
        list(self._make_branches(note_and_refuse))

        journal = self._slot.routine.journal
        batch = self._slot.identity
        seed = batch.seed or batch.id
        record_type = self._job.layout.record_type
        others = []
        for start in starts:
            record = journal.get(operation_id(seed, start))
            if record is None:
                self._unstarted.append(start)
                continue
            operation = record.operation
            if operation["Type"] != record_type:
                others.append(start)  # Building it reports the mismatch.
            elif operation["Status"] == "SUCCEEDED":
                count = _count_successes(record)
                if count is None:
                    others.append(start)
                else:
                    self._succeeded.append(start)
                    self.success_count += count
            else:
                awaits = self._still_awaits(record)
                if awaits:
                    self._resting.append(start)
                    self.awaits.update(awaits)
                else:
                    others.append(start)
        return others

    def _still_awaits(self, record: Record) -> dict[str, str] | None:
        """Return what an unfinished branch certainly waits for, unless that has started late."""
        routine = self._slot.routine
        operation = record.operation
        awaits = None
        match operation["Type"], operation["Status"]:
            case "CONTEXT", "STARTED" if not routine.invocation.bridge.is_async:
                awaits = awaited_in(routine.journal, operation["Id"])
            case ("STEP", "PENDING") | ("CHAINED_INVOKE", "STARTED"):
                awaits = {operation["Id"]: operation["Status"]}
        if awaits and routine.invocation.has_late_starts:
            for id in awaits:
                if find_late_start(routine.journal, routine.journal.get(id)) is not None:
                    return None
        return awaits


def _count_successes(record: Record) -> int | None:
    """Return how many items a succeeded branch holds, or None if it takes a `Branch` to tell."""
    operation = record.operation
    if operation["Type"] == "CHAINED_INVOKE":
        return Outcomes.count_if_all_succeeded(record.result) or None
    if operation["Type"] == "CONTEXT" and record.details.get("ReplayChildren"):
        return None  # Its function has to run again, which may fail.
    return 1
