"""A branch as the parent sees it: how it is recalled, begun and given up."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from durable_core import Context, DurableError, Serde
from durable_core.extend import (
    Failure,
    Kind,
    Outcome,
    Place,
    Scope,
    Slot,
    Strand,
    Update,
    bind,
    child_error,
    closing_updates,
    first_record,
    is_replay_of_children,
    open_context,
    operation_id,
    recall_context,
    run_body,
)
from durable_core.service import ErrorObject
from durable_parallel._tasks import Task

WORKER_DIED = Kind("STEP", "WorkerDied", "step")


class WorkerDiedError(DurableError):
    """An item killed its worker process every time it was tried."""


class Branch:
    """A branch with a context of its own in the history."""

    def __init__(self, strand: Strand, place: Place, index: int, item: Any, is_new: bool) -> None:
        """If its map `is_new`, the history need not be searched."""
        self.slot = Slot(strand, place) if is_new else Slot.claim(strand, place)
        self.index = index
        self.item = item
        self.notes: Any = None
        self.has_begun = self.slot.record is not None
        self.deaths = 0

    @property
    def indexes(self) -> range:
        """The items that it stands for."""
        return range(self.index, self.index + 1)

    @property
    def only_rebuilds(self) -> bool:
        """Whether it has ended, and runs only because its result was too large to store."""
        return is_replay_of_children(self.slot)

    def recall(self) -> Outcome | None:
        return recall_context(self.slot)

    def begin(self) -> Task:
        is_fresh, self.has_begun = not self.has_begun, True
        if is_fresh and not self.slot.strand.invocation.replay_only:
            open_context(self.slot)
        return Task(self.index, self.slot.place, self.slot.record, is_fresh, self.notes)

    def give_up(self, cause: str) -> tuple[Sequence[Update], Outcome]:
        outcome = Outcome(error=self._death(cause))
        return closing_updates(self.slot, outcome), outcome

    def split(self, outcome: Outcome) -> Sequence[Outcome]:
        """The outcome of each of its items."""
        return (outcome,)

    @staticmethod
    def rebuild_error(error: ErrorObject) -> DurableError:
        return child_error(error, "")

    def _death(self, cause: str) -> ErrorObject:
        path = self.slot.place.path
        message = (
            f"{path} was tried {self.deaths} times, and each time its worker died ({cause}). "
            "Look for a crash in native code, a call to exit, or a lack of memory."
        )
        return Failure.capture(WorkerDiedError(message), path).to_wire()


class FlatBranch(Branch):
    """A branch with no record of its own, so that its function runs in every invocation."""

    def __init__(self, strand: Strand, place: Place, index: int, item: Any, is_new: bool) -> None:
        super().__init__(strand, place, index, item, is_new)
        self._is_new = is_new
        self.has_begun = not is_new and bool(first_record(strand.journal, place.id))

    def recall(self) -> Outcome | None:
        record = None if self._is_new else self.slot.strand.journal.get(self._grave().place.id)
        return Outcome(error=record.error) if record else None

    def begin(self) -> Task:
        has_run, self.has_begun = self.has_begun, True
        return Task(self.index, self.slot.place, None, self._is_new and not has_run, has_run)

    def give_up(self, cause: str) -> tuple[Sequence[Update], Outcome]:
        # Recorded, or each replay would kill more workers, and might come to another end.
        grave, error = self._grave(), self._death(cause)
        return [grave.update("START"), grave.update("FAIL", Error=error)], Outcome(error=error)

    def _grave(self) -> Slot:
        place = self.slot.place
        id = operation_id(place.id, 0)  # its own operations count from 1
        return Slot(self.slot.strand, place._replace(kind=WORKER_DIED, id=id))


def run_branch(
    slot: Slot, body: Callable[[Scope], Any], serde: Serde[Any]
) -> tuple[Sequence[Update], Outcome]:
    outcome, _ = run_body(slot, body, serde)
    return closing_updates(slot, outcome), outcome


class MapBody(NamedTuple):
    fn: Callable[..., Any]
    serde: Serde[Any]

    def __call__(self, slot: Slot, item: Any, has_run: Any) -> tuple[Sequence[Update], Outcome]:
        slot.strand.has_run_before = bool(has_run)
        value, index = item
        return run_branch(
            slot, lambda scope: bind(self.fn, Context(scope), value, extra=index)(), self.serde
        )


def call_branch(ctx: Context, fn: Callable[[Context], Any]) -> Any:
    """A parallel is a map whose items are functions."""
    return fn(ctx)
