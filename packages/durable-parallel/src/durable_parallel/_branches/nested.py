"""A branch with a context of its own in the history: an item of a map, or of a parallel."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from durable_core import Context, Serde
from durable_core.extend.operations import (
    ContextSlot,
    Identity,
    Outcome,
    Scope,
    Strand,
    Update,
    bind,
)
from durable_core.service import ErrorObject
from durable_parallel._branches.base import Branch
from durable_parallel._tasks.task import Closing, Supervisor, Task
from durable_parallel._values.results import WorkerDiedError

B = TypeVar("B")


class ContextBranch(Branch[B]):
    def __init__(
        self, scope: Scope, identity: Identity, index: int, item: Any, is_new: bool
    ) -> None:
        """If its batch or flow `is_new`, the history need not be searched."""
        super().__init__(scope, identity, index, item)
        self.slot = (ContextSlot if is_new else ContextSlot.claim)(scope.strand, identity)
        self.has_begun = self.slot.record is not None
        self.only_rebuilds = self.slot.only_rebuilds

    def recall(self) -> Outcome | None:
        record = self.slot.record
        if record and record.error.get("ErrorType") == WorkerDiedError.__name__:
            return Outcome(error=record.error)  # not even a survey may enter it
        return self.slot.recall()

    def still_awaits(self) -> Mapping[str, str] | None:
        if self.has_begun and not self.only_rebuilds:
            return self.slot.still_awaits()
        return None

    def fail(self, error: ErrorObject) -> Closing:
        outcome = Outcome(error=error)
        return self.slot.closing(outcome), outcome

    def _open(self, brief: B) -> tuple[list[Update], Task[B]]:
        is_fresh = not self.has_begun
        opening = self.slot.opening() if is_fresh else []
        return opening, self._task(self.slot.record, is_fresh, brief)


class NestedBranch(ContextBranch[None]):
    def begin(self) -> tuple[Sequence[Update], Task[None]]:
        return self._open(None)


class MapBody(NamedTuple):
    fn: Callable[..., Any]
    serde: Serde[Any] | None
    first_index: int = 0

    def __call__(
        self, strand: Strand, task: Task[None], item: Any, supervisor: Supervisor | None
    ) -> Closing:
        def body(scope: Scope) -> Any:
            return bind(self.fn, Context(scope), item, extra=self.first_index + task.key)()

        slot = ContextSlot(strand, task.identity, task.record)
        outcome, _ = slot.run_body(body, self.serde)
        return slot.closing(outcome), outcome


def call_branch(ctx: Context, fn: Callable[[Context], Any]) -> Any:
    """A parallel is a map whose items are functions."""
    return fn(ctx)
