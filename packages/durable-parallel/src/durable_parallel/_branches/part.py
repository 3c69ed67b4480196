"""A part is several items of a map that another execution of this same function runs.

Here it is one chained invoke. Its task only starts that, or reads how it has ended.
"""

from collections.abc import Callable, Mapping, Sequence

from durable_core import InvokeError
from durable_core.extend.operations import (
    Failure,
    Identity,
    InvokeSlot,
    Kind,
    Outcome,
    Part,
    Scope,
    Strand,
    Update,
)
from durable_core.service import FINISHED, ErrorObject, Status
from durable_parallel._branches.base import Branch
from durable_parallel._outcomes import unpack_chunk, unpack_part
from durable_parallel._tasks.task import Closing, Supervisor, Task

PART = Kind("CHAINED_INVOKE", "MapPart", "part")

WriteEvent = Callable[[], str]

_NO_PART: ErrorObject = {
    "ErrorType": "UsageError",
    "ErrorMessage": "the handler took it for an ordinary input. Import the module with the "
    "@dp.remote function at the top of the handler's own.",
}


class PartBranch(Branch[None]):
    runs_elsewhere = True

    def __init__(
        self, scope: Scope, identity: Identity, indexes: range, event: WriteEvent, is_new: bool
    ) -> None:
        super().__init__(scope, identity, indexes.start, event)
        self.size = len(indexes)
        self.slot = (InvokeSlot if is_new else InvokeSlot.claim)(scope.strand, identity)
        self.has_begun = self.slot.record is not None

    def recall(self) -> Outcome | None:
        record = self.slot.record
        return self.slot.outcome(record) if record and record.status in FINISHED else None

    def still_awaits(self) -> Mapping[str, str] | None:
        return {self.identity.id: Status.STARTED} if self.slot.record else None

    def begin(self) -> tuple[Sequence[Update], Task[None]]:
        return [], self._task(None, False, None)

    def fail(self, error: ErrorObject) -> Closing:
        raise AssertionError("A part's task runs on a thread, which cannot die.")

    def count_failures(self) -> int:
        """Without reading its outcomes, since the parent replays whenever any part ends."""
        assert self._outcome
        stored = unpack_part(self._outcome.text)
        return stored.failed if stored else self.size

    def report_to_survey(self) -> list[Part]:
        id = self.identity.id
        if survey := self.scope.strand.invocation.survey:
            survey.inputs[id] = self.item
        pairs = zip(self.indexes, self.outcomes, strict=True)
        return [Part(f"{id}-{index}", self._path(index), each.error, id) for index, each in pairs]

    def _split(self, outcome: Outcome) -> Sequence[Outcome]:
        if (stored := unpack_part(outcome.text)) is None:
            return self._fail_items(outcome.error or _NO_PART)
        return [each for each in unpack_chunk(self.slot.get_text(stored.outcomes)) if each]

    def _fail_items(self, error: ErrorObject) -> list[Outcome]:
        cause = Failure.capture(InvokeError(Failure.from_wire(error)))
        message = f"Its part, {self.identity.path}, failed as a whole: {cause.message}"
        failure = cause._replace(message=message, raised_as="")
        return [
            Outcome(error=failure._replace(path=self._path(index)).to_wire())
            for index in self.indexes
        ]

    def _path(self, index: int) -> str:
        return f"{self.scope.identity.path}[{index}]"


def start_part(
    strand: Strand, task: Task[None], write_event: WriteEvent, supervisor: Supervisor | None
) -> Closing:
    slot = InvokeSlot.claim(strand, task.identity)
    if slot.record is None:
        strand.go_live()
        strand.journal.post(slot.opening(write_event()))
        raise slot.suspend(Status.STARTED)
    slot.await_end(slot.record)
    return [], slot.outcome(slot.record)
