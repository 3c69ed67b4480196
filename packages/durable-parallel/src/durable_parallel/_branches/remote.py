"""A part is several items of a map that another execution of this same function runs.

Here it is one chained invoke. Its task only starts that, or reads how it has ended. If Lambda could
not start it, a wait and another invoke follow, with the same event and so with the same keys.
"""

from collections.abc import Callable, Mapping, Sequence

from durable_core import Duration, InvokeError, RetryStrategy
from durable_core.extend.operations import (
    Failure,
    Identity,
    InvokeSlot,
    Kind,
    Kinds,
    Outcome,
    Outcomes,
    Record,
    Routine,
    Scope,
    Slot,
    Update,
    lateness_of,
)
from durable_core.service import ErrorObject, Status
from durable_parallel._branches.base import Branch
from durable_parallel._tasks import Closing, Supervisor, Task

WriteEvent = Callable[[], str]

_NO_PART: ErrorObject = {
    "ErrorType": "UsageError",
    "ErrorMessage": "the handler took it for an ordinary input. Import the module with the "
    "@dp.remote function at the top of the handler's own.",
}
# Lambda gives these only before any code has run, so another invoke repeats no effect.
_NOT_STARTED = {
    "TooManyRequestsException",
    "ThrottlingException",
    "EC2ThrottledException",
    "EC2UnexpectedException",
    "ENILimitReachedException",
    "ENINotReadyException",
    "SubnetIPAddressLimitReachedException",
    "ResourceConflictException",
    "ResourceNotReadyException",
    "SnapStartNotReadyException",
}


class PartBranch(Branch):
    """The parent's side of one part. Its item is the branch itself, since it runs on a thread."""

    runs_elsewhere = True

    def __init__(
        self,
        scope: Scope,
        identity: Identity,
        indexes: range,
        write_event: WriteEvent,
        retry: RetryStrategy,
        is_new: bool,
    ) -> None:
        super().__init__(scope, identity, indexes.start, self)
        self.size = len(indexes)
        self._write_event = write_event
        self._retry = retry
        self.slot = InvokeSlot(scope.routine, identity)
        self._attempt = 1
        if not is_new:
            self.slot, self._attempt = self._last_attempt(scope.routine)
        self.has_begun = self.slot.record is not None

    def recall(self) -> Outcome | None:
        record = self.slot.record
        if record and self.slot.has_ended and self._delay_after(record, self._attempt) is None:
            self.scope.routine.note_end_of(record, record.ended_at)
            return self.slot.outcome(record)
        return None

    def last_delay(self) -> Record | None:
        routine = self.scope.routine
        slot, attempt = self._last_attempt(routine)
        wait = routine.journal.get(self._identity_of(Kinds.PART_DELAY, "delay", attempt).id)
        return wait or slot.record

    def ended_as_of(self) -> float:
        record = self.slot.record
        assert record is not None
        return record.ended_at - lateness_of(self.scope.routine.journal, record)

    def advance(self, routine: Routine) -> Closing:
        """Start the part and suspend, or return how it has ended."""
        slot, attempt = self._last_attempt(routine)
        delay = self._delay_after(slot.record, attempt) if slot.record else None
        if delay:
            wait = Slot.claim(routine, self._identity_of(Kinds.PART_DELAY, "delay", attempt))
            if wait.record is None:
                raise _start(wait, wait.starting("internal", WaitOptions={"WaitSeconds": delay}))
            wait.await_end(wait.record)
            slot = InvokeSlot(routine, self._identity_of(Kinds.PART, "start", attempt + 1))
        # An invoke that a retry has opened again is READY, and gets today's event.
        if slot.record is None or slot.record.status == Status.READY:
            routine.go_live()
            if self.scope.routine.is_cancellable:
                routine.journal.post(*slot.forwarding_cancellation())
            raise _start(slot, slot.opening(self._write_event(), role="chunk"))
        record = slot.await_end(slot.record)
        if self._delay_after(record, attempt):
            return self.advance(routine)
        return [], slot.outcome(record)

    def _last_attempt(self, routine: Routine) -> tuple[InvokeSlot, int]:
        """Return the slot and the number of the latest attempt to start the part."""
        slot = InvokeSlot.claim(routine, self.identity)
        attempt = 1
        while slot.record and _was_not_started(slot.record):
            later = InvokeSlot.claim(routine, self._identity_of(Kinds.PART, "start", attempt + 1))
            if later.record is None:
                break
            slot = later
            attempt += 1
        return slot, attempt

    def _identity_of(self, kind: Kind, what: str, attempt: int) -> Identity:
        position = f"{self.index}-{what}-{attempt}"
        name = self.identity.name or ""
        identity = self.scope.identity.chunk(kind, position, name, self.indexes)
        return identity._replace(closed=False)

    def _delay_after(self, record: Record, attempt: int) -> Duration | None:
        """Return how long to wait before the next attempt to start, or None if there is none."""
        if not _was_not_started(record):
            return None
        return self._retry(InvokeError(Failure.from_wire(record.error)), attempt)

    def still_awaits(self) -> Mapping[str, str] | None:
        if self.slot.record and self.slot.record.status == Status.STARTED:
            return {self.slot.identity.id: Status.STARTED}
        return None

    def begin(self) -> tuple[Sequence[Update], Task]:
        return [], self._task(None, False, None)

    def fail(self, error: ErrorObject) -> Closing:
        raise AssertionError("A part's task runs on a thread, which cannot die.")

    def count_failures(self) -> int:
        """Count from the statuses alone, since the parent replays whenever any part ends."""
        assert self._outcome
        stored = Outcomes.read(self._outcome.text)
        return stored.statuses.count("F") if stored else super().count_failures()

    def _split(self, outcome: Outcome) -> Sequence[Outcome]:
        stored = Outcomes.read(outcome.text, self.slot.get_text)
        if stored is None or stored.items is None:
            return self._fail_items(outcome.error or _NO_PART)
        return [item_outcome for item_outcome in stored.items if item_outcome]

    def _fail_items(self, error: ErrorObject) -> list[Outcome]:
        """Return a failure for each item of a part that has failed as a whole."""
        cause = Failure.capture(InvokeError(Failure.from_wire(error)))
        message = f"Its part, {self.identity.path}, failed as a whole: {cause.message}"
        failure = cause._replace(message=message, raised_as="")
        outcomes = []
        for index in self.indexes:
            path = self.scope.identity.item(Kinds.STEP, index, None, index).path
            outcomes.append(Outcome(error=failure._replace(path=path).to_wire()))
        return outcomes


def _was_not_started(record: Record) -> bool:
    """Return whether Lambda refused an invoke before any of the function's code ran."""
    error = record.error
    is_from_lambda = record.status == Status.FAILED and not Failure.from_wire(error).lineage
    return is_from_lambda and (error.get("ErrorType") or "").rpartition(".")[2] in _NOT_STARTED


def _start(slot: Slot, opening: Update) -> BaseException:
    """Post the START of an invoke or a wait, and return the signal that suspends on it."""
    slot.routine.go_live()
    slot.routine.journal.post(opening)
    return slot.suspend(Status.STARTED)


def start_part(
    routine: Routine, task: Task, part: PartBranch, supervisor: Supervisor | None
) -> Closing:
    """Run the task of a part. This is the `Body` of a map on `Lambdas`."""
    return part.advance(routine)
