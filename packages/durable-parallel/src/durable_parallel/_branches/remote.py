"""A part is several items of a map that another execution of this same function runs.

Here it is one chained invoke. Its task only starts that, or reads how it has ended.
"""

from collections.abc import Callable, Mapping, Sequence

from durable_core import InvokeError
from durable_core.extend.operations import (
    Failure,
    Identity,
    InvokeSlot,
    Kinds,
    Outcome,
    Outcomes,
    Routine,
    Scope,
    Update,
)
from durable_core.service import FINISHED, ErrorObject, Status
from durable_parallel._branches.base import Branch
from durable_parallel._tasks import Closing, Supervisor, Task

WriteEvent = Callable[[], str]

_NO_PART: ErrorObject = {
    "ErrorType": "UsageError",
    "ErrorMessage": "the handler took it for an ordinary input. Import the module with the "
    "@dp.remote function at the top of the handler's own.",
}


class PartBranch(Branch):
    runs_elsewhere = True

    def __init__(
        self, scope: Scope, identity: Identity, indexes: range, event: WriteEvent, is_new: bool
    ) -> None:
        super().__init__(scope, identity, indexes.start, event)
        self.size = len(indexes)
        self.slot = (InvokeSlot if is_new else InvokeSlot.claim)(scope.routine, identity)
        self.has_begun = self.slot.record is not None

    def recall(self) -> Outcome | None:
        record = self.slot.record
        return self.slot.outcome(record) if record and record.status in FINISHED else None

    def still_awaits(self) -> Mapping[str, str] | None:
        is_open = self.slot.record and self.slot.record.status == Status.STARTED
        return {self.identity.id: Status.STARTED} if is_open else None

    def begin(self) -> tuple[Sequence[Update], Task]:
        return [], self._task(None, False, None)

    def fail(self, error: ErrorObject) -> Closing:
        raise AssertionError("A part's task runs on a thread, which cannot die.")

    def count_failures(self) -> int:
        """Without reading its outcomes, since the parent replays whenever any part ends."""
        assert self._outcome
        stored = Outcomes.read(self._outcome.text)
        return stored.statuses.count("F") if stored else super().count_failures()

    def _split(self, outcome: Outcome) -> Sequence[Outcome]:
        stored = Outcomes.read(outcome.text, self.slot.get_text)
        if stored is None or stored.items is None:
            return self._fail_items(outcome.error or _NO_PART)
        return [each for each in stored.items if each]

    def _fail_items(self, error: ErrorObject) -> list[Outcome]:
        cause = Failure.capture(InvokeError(Failure.from_wire(error)))
        message = f"Its part, {self.identity.path}, failed as a whole: {cause.message}"
        failure = cause._replace(message=message, raised_as="")
        items = (self.scope.identity.item(Kinds.STEP, n, None, n) for n in self.indexes)
        return [Outcome(error=failure._replace(path=each.path).to_wire()) for each in items]


def start_part(
    routine: Routine, task: Task, write_event: WriteEvent, supervisor: Supervisor | None
) -> Closing:
    slot = InvokeSlot.claim(routine, task.identity)
    # One that a retry has opened again is READY, and gets today's event.
    if slot.record is None or slot.record.status == Status.READY:
        routine.go_live()
        routine.journal.post(slot.opening(write_event(), role="chunk"))
        raise slot.suspend(Status.STARTED)
    return [], slot.outcome(slot.await_end(slot.record))
