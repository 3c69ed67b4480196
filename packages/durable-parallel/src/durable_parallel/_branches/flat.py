"""A branch with no record of its own, so that its function runs in every invocation.

A worker runs it as it does a nested one, whose virtual context opens and closes with no update.
"""

from collections.abc import Sequence
from typing import Any

from durable_core.extend.operations import Identity, Kind, Outcome, Scope, StepSlot, Update
from durable_core.service import ErrorObject
from durable_parallel._branches.base import WORKER_DIED
from durable_parallel._branches.nested import ContextBranch
from durable_parallel._tasks.task import Closing, Task

FLAT = Kind("", "", "branch")


class FlatBranch(ContextBranch[None]):
    def __init__(
        self, scope: Scope, identity: Identity, index: int, item: Any, is_new: bool
    ) -> None:
        super().__init__(scope, identity, index, item, is_new)
        self._is_new = is_new
        self.has_begun = not is_new and self.slot.has_history()

    def recall(self) -> Outcome | None:
        if self._is_new:
            return None
        record = self.scope.strand.journal.get(self._failure().identity.id)
        return Outcome(error=record.error) if record else None

    def begin(self) -> tuple[Sequence[Update], Task[None]]:
        is_fresh = self._is_new and not self.has_begun
        return [], self._task(None, is_fresh, None, has_run_before=self.has_begun)

    def fail(self, error: ErrorObject) -> Closing:
        # Recorded, or each replay would kill more workers, and might come to another end.
        slot, outcome = self._failure(), Outcome(error=error)
        return [*slot.opening(), slot.ending(outcome)], outcome

    def _failure(self) -> StepSlot:
        own = self.identity
        # Position 0 is free, since the branch's operations count from 1.
        return StepSlot(self.scope.strand, own.child(WORKER_DIED, 0, own.name, own.path))
