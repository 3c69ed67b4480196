"""with_retry: runs a block of operations again, as new operations, each time that it fails."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from durable_core._basics.delays import RetryStrategy
from durable_core._basics.errors import CompensationError, DurableError
from durable_core._basics.failure import members
from durable_core._engine.scope import Scope
from durable_core._history.ids import Kinds, short_id
from durable_core._operations.child import ContextSlot, run_child
from durable_core._operations.step import retry_delay
from durable_core._operations.wait import wait
from durable_core._serde import Serde

T = TypeVar("T")


def run_with_retry(
    scope: Scope,
    body: Callable[[Scope, int], T],
    name: str | None,
    retry: RetryStrategy,
    serde: Serde[T] | None,
) -> T:
    """Run the attempts at `body` in one child context, with a wait between each two."""
    slot = ContextSlot.reserve(scope, Kinds.CHILD, name)

    def attempts(child: Scope) -> Any:
        attempt = 1
        was_cancellable = child.routine.is_cancellable
        while True:
            try:
                result = child.routine.call(child, partial(body, child, attempt))
            except Exception as error:
                if was_cancellable and not child.routine.is_cancellable:
                    raise  # It has been handed `Cancelled`, whatever it has made of that.
                if _comes_from_failed_undo(error):
                    raise  # Another attempt would repeat the effect that was not undone.
                delay = retry_delay(slot, retry, error, attempt)
                if delay is None:
                    raise
            else:
                _visit_later_attempts(child)
                return result
            wait_name = f"{name}-backoff-{attempt}" if name else None
            wait(child, delay, wait_name, "backoff")
            attempt += 1

    return run_child(slot, attempts, serde, known_by=body)


def _visit_later_attempts(child: Scope) -> None:
    """Mark the records of any later attempts as visited, by reading them.

    After a run is retried with fixed code, an attempt that once failed may succeed. The attempts
    after it are then never replayed, and async code refuses to go on past unvisited records.
    """
    routine = child.routine
    if short_id(child.identity.id) not in routine.invocation.runner.reopened:
        return
    backoff = routine.journal.get(child.next_id)
    if backoff is None or backoff.operation["Type"] != Kinds.WAIT.type:
        return
    ids = [record.operation["Id"] for record in routine.journal.children(child.identity.id)]
    for id in ids[ids.index(child.next_id) :]:
        routine.journal.get(id)


def _comes_from_failed_undo(error: BaseException) -> bool:
    """Return whether a `CompensationError` is this error, lies in it, or is among its causes."""
    remaining = [error]
    visited = set()
    while remaining:
        for member in members(remaining.pop()):
            if id(member) in visited:
                continue
            visited.add(id(member))
            if isinstance(member, DurableError) and member.caused_by(CompensationError):
                return True
            # The error's own class may override how its attributes are read.
            cause = BaseException.__getattribute__(member, "__cause__")
            if cause is not None:
                remaining.append(cause)
    return False
