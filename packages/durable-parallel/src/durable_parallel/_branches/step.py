"""An item of map_steps that is a step of its own. Its payload is its result, as for any step."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from durable_core.extend.operations import (
    Identity,
    Outcome,
    Scope,
    StepPlan,
    StepSlot,
    Strand,
    Update,
    Verdict,
)
from durable_core.service import ErrorObject, Status
from durable_parallel._branches.base import Branch
from durable_parallel._tasks.task import Closing, Supervisor, Task

IsAnnounced = bool
"""A step's brief: whether the parent has posted the attempt's START."""


class StepBranch(Branch[IsAnnounced]):
    def __init__(
        self, scope: Scope, identity: Identity, index: int, item: Any, is_new: bool
    ) -> None:
        super().__init__(scope, identity, index, item)
        self.slot = (StepSlot if is_new else StepSlot.claim)(scope.strand, identity)
        self.has_begun = self.slot.record is not None

    def recall(self) -> Outcome | None:
        return self.slot.recall() if self.slot.has_ended else None

    def still_awaits(self) -> Mapping[str, str] | None:
        record = self.slot.record
        if record and record.status == Status.PENDING:
            return {self.identity.id: record.status}
        return None

    def begin(self) -> tuple[Sequence[Update], Task[IsAnnounced]]:
        if self.has_begun:
            return [], self._task(self._reread().record, False, False)
        # Only the first START may go ahead of its result, since a START erases stored items.
        is_announced = self.scope.strand.invocation.announce_steps
        opening = self.slot.opening() if is_announced else []
        return opening, self._task(None, True, is_announced)

    def fail(self, error: ErrorObject) -> Closing:
        slot, outcome = self._reread(), Outcome(error=error)
        return [*slot.opening(), slot.ending(outcome)], outcome

    def _reread(self) -> StepSlot:
        return StepSlot.claim(self.scope.strand, self.identity)


class StepBody(NamedTuple):
    plan: StepPlan

    def __call__(
        self, strand: Strand, task: Task[IsAnnounced], item: Any, supervisor: Supervisor | None
    ) -> Closing:
        slot = await_attempt(strand, task)
        verdict, _ = slot.run_attempt(self.plan, item)
        return end_attempt(slot, task, verdict)


def await_attempt(strand: Strand, task: Task[IsAnnounced]) -> StepSlot:
    slot = StepSlot(strand, task.identity, task.record)
    slot.recall()  # suspends during a retry delay
    strand.go_live()
    return slot


def end_attempt(slot: StepSlot, task: Task[IsAnnounced], verdict: Verdict) -> Closing:
    opening = [] if task.brief else slot.opening()
    updates = [*opening, slot.ending(*verdict)]
    if verdict.delay is not None:
        slot.strand.journal.post(*updates)
        raise slot.suspend(Status.PENDING)
    return updates, verdict.outcome
