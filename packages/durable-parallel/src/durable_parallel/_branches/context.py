"""A branch that runs a function with a context: an item of a map or a parallel, or a flow's node.

A flat one has a virtual context, and so no record. Its function runs in every invocation.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from durable_core import Context, Serde
from durable_core.extend.operations import (
    ContextSlot,
    Facts,
    Identity,
    Kinds,
    Outcome,
    Routine,
    Scope,
    StepSlot,
    Update,
    bind,
)
from durable_core.service import ErrorObject
from durable_parallel._branches.base import Branch
from durable_parallel._tasks import Closing, Supervisor, Task


class ContextBranch(Branch):
    """The parent's side of a branch that has a context."""

    def __init__(
        self, scope: Scope, identity: Identity, index: int, item: Any, is_new: bool
    ) -> None:
        """`is_new` says that the batch or flow has no record, so no history need be searched."""
        super().__init__(scope, identity, index, item)
        if is_new:
            self.slot = ContextSlot(scope.routine, identity)
        else:
            self.slot = ContextSlot.claim(scope.routine, identity)
        self.only_rebuilds = self.slot.only_rebuilds
        self._is_flat = not identity.kind.type
        self._is_new = is_new
        self.has_begun = self.slot.record is not None
        if self._is_flat and not is_new:
            self.has_begun = self.slot.has_history()
        self._inputs: Any = None
        self._facts: Facts | None = None
        self._first: Sequence[Update] = ()

    def release(self, inputs: Any, facts: Facts, first: Sequence[Update]) -> None:
        """Prepare a node whose condition holds. The `first` updates go ahead of its START."""
        self._inputs = inputs
        self._facts = facts
        self._first = first

    def recall(self) -> Outcome | None:
        if not self._is_flat or self._is_new:
            return self.slot.recall()
        record = self.scope.routine.journal.get(self._given_up().identity.id)
        return Outcome(error=record.error) if record else None

    def holds_operations(self) -> bool:
        if self._is_flat or self.only_rebuilds:
            return self.has_begun
        return self.has_begun and bool(self.scope.routine.journal.children(self.identity.id))

    def still_awaits(self) -> Mapping[str, str] | None:
        if self.has_begun and not self.only_rebuilds:
            return self.slot.still_awaits()
        return None

    def begin(self) -> tuple[Sequence[Update], Task]:
        opening, task = self._begin()
        if self.scope.routine.is_cancellable:
            task = task._replace(is_cancellable=True)
        return opening, task

    def _begin(self) -> tuple[Sequence[Update], Task]:
        if self._is_flat:
            is_fresh = self._is_new and not self.has_begun
            return [], self._task(None, is_fresh, None, has_run_before=self.has_begun)
        opening = list(self._first)
        self._first = ()
        if not self.has_begun:
            opening += self.slot.opening("item", self._facts)
        return opening, self._task(self.slot.record, not self.has_begun, self._inputs)

    def fail(self, error: ErrorObject) -> Closing:
        outcome = Outcome(error=error)
        if not self._is_flat:
            return self.slot.closing(outcome), outcome
        # Unless this were recorded, each replay would kill more workers, and might end otherwise.
        slot = self._given_up()
        return [*slot.opening("internal"), slot.ending(outcome)], outcome

    def _given_up(self) -> StepSlot:
        """Return the slot of the step which records that a flat branch was given up."""
        branch = self.identity
        # Position 0 is free, since the branch's operations count from 1.
        inside = branch.child(Kinds.WORKER_DIED, 0, branch.name)._replace(path=branch.path)
        return StepSlot(self.scope.routine, inside)


def run_context(
    routine: Routine, task: Task, body: Callable[[Scope], Any], serde: Serde[Any] | None
) -> Closing:
    """Run `body` in the task's context, and return what closes the branch."""
    slot = ContextSlot(routine, task.identity, task.record)
    outcome, _ = slot.run_body(body, serde)
    return slot.closing(outcome), outcome


class MapBody(NamedTuple):
    """The worker's side of `map` and `parallel`. It calls `fn` with a context and an item."""

    fn: Callable[..., Any]
    serde: Serde[Any] | None
    first_index: int = 0

    def __call__(
        self, routine: Routine, task: Task, item: Any, supervisor: Supervisor | None
    ) -> Closing:
        def body(scope: Scope) -> Any:
            return bind(self.fn, Context(scope), item, extra=self.first_index + task.key)()

        return run_context(routine, task, body, self.serde)


def call_branch(ctx: Context, fn: Callable[[Context], Any]) -> Any:
    """Call one function of a `parallel`, which runs as a map whose items are functions."""
    return fn(ctx)
