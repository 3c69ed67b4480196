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
        self._write_event, self._retry = write_event, retry
        self.slot, self._attempt = InvokeSlot(scope.routine, identity), 1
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
        """Start it, or read how it has ended."""
        slot, attempt = self._last_attempt(routine)
        if slot.record and (delay := self._delay_after(slot.record, attempt)):
            wait = Slot.claim(routine, self._identity_of(Kinds.PART_DELAY, "delay", attempt))
            if wait.record is None:
                raise _start(wait, wait.starting("internal", WaitOptions={"WaitSeconds": delay}))
            wait.await_end(wait.record)
            slot = InvokeSlot(routine, self._identity_of(Kinds.PART, "start", attempt + 1))
        # One that a retry has opened again is READY, and gets today's event.
        if slot.record is None or slot.record.status == Status.READY:
            routine.go_live()
            if self.scope.routine.is_cancellable:
                routine.journal.post(*slot.forwarding_cancellation())
            raise _start(slot, slot.opening(self._write_event(), role="chunk"))
        record = slot.await_end(slot.record)
        return (
            self.advance(routine)
            if self._delay_after(record, attempt)
            else ([], slot.outcome(record))
        )

    def _last_attempt(self, routine: Routine) -> tuple[InvokeSlot, int]:
        slot, attempt = InvokeSlot.claim(routine, self.identity), 1
        while slot.record and _was_not_started(slot.record):
            later = InvokeSlot.claim(routine, self._identity_of(Kinds.PART, "start", attempt + 1))
            if later.record is None:
                break
            slot, attempt = later, attempt + 1
        return slot, attempt

    def _identity_of(self, kind: Kind, what: str, attempt: int) -> Identity:
        position, name = f"{self.index}-{what}-{attempt}", self.identity.name or ""
        identity = self.scope.identity.chunk(kind, position, name, self.indexes)
        return identity._replace(closed=False)

    def _delay_after(self, record: Record, attempt: int) -> Duration | None:
        if not _was_not_started(record):
            return None
        return self._retry(InvokeError(Failure.from_wire(record.error)), attempt)

    def still_awaits(self) -> Mapping[str, str] | None:
        is_open = self.slot.record and self.slot.record.status == Status.STARTED
        return {self.slot.identity.id: Status.STARTED} if is_open else None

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


def _was_not_started(record: Record) -> bool:
    error = record.error
    is_lambdas = record.status == Status.FAILED and not Failure.from_wire(error).lineage
    return is_lambdas and (error.get("ErrorType") or "").rpartition(".")[2] in _NOT_STARTED


def _start(slot: Slot, opening: Update) -> BaseException:
    slot.routine.go_live()
    slot.routine.journal.post(opening)
    return slot.suspend(Status.STARTED)


def start_part(
    routine: Routine, task: Task, part: PartBranch, supervisor: Supervisor | None
) -> Closing:
    return part.advance(routine)
