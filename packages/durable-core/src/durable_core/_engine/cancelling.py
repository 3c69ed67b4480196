"""Decides where blocking code is handed `Cancelled`, and makes replay hand it over there again.

Code is *cancellable* until it has been handed `Cancelled`, and never inside an undo step. Once the
run has been asked to cancel, such code gets it from the next operation that has not begun, or from
the one that it waits for. Raising it is itself an operation, a small step at the next position:

    the code                       position    the history
    ctx.step(charge)               1           Step, SUCCEEDED
    ctx.wait(a_week)               2           Wait, STARTED      <-- the request comes
      raises Cancelled             3           Cancellation, whose result is the id of 2
    the undo step                  4           Step, SUCCEEDED

Replay finds the record at 3, and raises `Cancelled` from the wait even if that has ended since. If
the request had come during the charge, the wait would not have begun. The `Cancellation` would
then take its place at 2, with no result.

A context or a batch in which it was raised needs no such step, since it stores `Cancelled` as its
own failure. A cancellable step stores its START before it runs. So after a crash, a step that may
have had its effect is run to its end, and is never taken for one that has not begun.

An async task has no one next position, so durable_parallel hands `Cancelled` to tasks itself.
"""

from collections.abc import Mapping

from durable_core._basics.errors import Cancelled
from durable_core._basics.failure import Failure, add_note
from durable_core._engine.routine import Routine
from durable_core._engine.scope import Scope, first_record
from durable_core._history.cancel_requests import CANCEL_REQUEST_ID
from durable_core._history.ids import Identity, Kinds
from durable_core._history.journal import Journal
from durable_core._history.records import Record, finished_step
from durable_core._inspect.classes import class_name
from durable_core.limits import ALL_SEEN
from durable_core.service import FINISHED, ErrorObject, Status


def cancel_requested_at(journal: Journal) -> float | None:
    """Return when the run was asked to cancel, in epoch milliseconds, or None if it was not."""
    request = journal.get(CANCEL_REQUEST_ID)
    if request is None or request.status not in FINISHED:
        return None
    return request.ended_at


def or_cancel_request(routine: Routine, awaits: Mapping[str, str]) -> Mapping[str, str]:
    """Return `awaits`, with the request to cancel added if that would end the wait too."""
    if not routine.is_cancellable:
        return awaits
    return {**awaits, CANCEL_REQUEST_ID: Status.STARTED.value}


def raise_if_cancelled_before(scope: Scope, identity: Identity) -> None:
    """Raise `Cancelled` in place of an operation that has taken its position and has not begun.

    One that has begun can be interrupted only where the code waits for it. For a callback or an
    invoke that is in `result()`, which may be many lines later.
    """
    journal = scope.routine.journal
    # A virtual context leaves no record, so the first operation in it raises instead.
    if not identity.kind.type or scope.belongs_to_task or cancel_requested_at(journal) is None:
        return
    record = journal.get(identity.id)
    if record is None:
        if not _was_passed_earlier(scope):
            raise _store_and_deliver(scope, None)
    elif _is_cancellation(record):
        raise _deliver(scope.routine, identity.id)


def check_wait(routine: Routine, awaited_id: str, ends_at: float | None) -> bool:
    """Check a wait of cancellable code against the request to cancel, and the history.

    `ends_at` is when the awaited answer arrived, or None if none has. The earlier of the answer and
    the request counts, so it does not matter when the run is resumed.

    Returns:
        Whether the caller must now `interrupt` the wait.

    Raises:
        Cancelled: An earlier invocation has interrupted this wait.
    """
    requested_at = cancel_requested_at(routine.journal)
    if requested_at is None:
        return False
    scope = _active_scope(routine)
    _raise_if_interrupted_earlier(scope, awaited_id)
    if ends_at is None:
        return True
    return requested_at < ends_at and not _was_passed_earlier(scope)


def interrupt(routine: Routine, awaited_id: str) -> Cancelled:
    """Store that the wait for an operation is cancelled, and return the exception to raise."""
    scope = _active_scope(routine)
    scope.count += 1
    return _store_and_deliver(scope, awaited_id)


def is_cancelled_failure(error: ErrorObject | None) -> bool:
    """Return whether a stored error is `Cancelled` itself, and not an error that reports one."""
    if error is None or error.get("ErrorType") != Cancelled.__name__:
        return False
    failure = Failure.from_wire(error)
    return class_name(Cancelled) in failure.lineage and not failure.raised_as


def pass_on_cancellation(routine: Routine, error: ErrorObject) -> Cancelled:
    """Return what to raise from a context, a batch or a `recurse` that ended with `Cancelled`."""
    routine.is_cancellable = False
    cancelled = Cancelled()
    stack_trace = Failure.from_wire(error).stack_trace
    if stack_trace:
        add_note(cancelled, stack_trace)
    return cancelled


def _active_scope(routine: Routine) -> Scope:
    assert isinstance(routine.active, Scope)
    return routine.active


def _is_cancellation(record: Record) -> bool:
    return record.operation.get("SubType") == Kinds.CANCELLATION.subtype


def _raise_if_interrupted_earlier(scope: Scope, awaited_id: str) -> None:
    cancellation_id = scope.next_id
    record = scope.routine.journal.get(cancellation_id)
    if record is not None and _is_cancellation(record) and record.result == f'"{awaited_id}"':
        scope.count += 1
        raise _deliver(scope.routine, cancellation_id)


def _was_passed_earlier(scope: Scope) -> bool:
    """Return whether the history shows that an earlier invocation passed this point."""
    if scope.belongs_to_task:  # Its next operation may have begun beside this one.
        return False
    if scope.identity.closed or first_record(scope.routine.journal, scope.next_id):
        return True
    is_virtual = not scope.identity.kind.type
    return is_virtual and scope.outer is not None and _was_passed_earlier(scope.outer)


def _store_and_deliver(scope: Scope, awaited_id: str | None) -> Cancelled:
    """Store a `Cancellation` at the last position that the scope has taken."""
    routine = scope.routine
    identity = scope.identity.child(Kinds.CANCELLATION, scope.count, label="cancelled")
    result = "null" if awaited_id is None else f'"{awaited_id}"'
    routine.go_live()
    routine.commit(*finished_step(identity, result, routine.provenance.starting()))
    return _deliver(routine, identity.id)


def _deliver(routine: Routine, cancellation_id: str) -> Cancelled:
    """Note that the routine's code gets `Cancelled` now, and return the exception to raise."""
    routine.is_cancellable = False
    routine.has_run_before = False
    routine.last_operation_id = cancellation_id
    routine.provenance.seen = {cancellation_id: ALL_SEEN}
    return Cancelled()
