"""Makes a caller wait for what an invoked function has started late.

    10:20   The invoked function is answered.
    11:00   The caller's timeout for that invoke ends.
    15:00   The run is resumed, and the function starts a wait of a minute.
    15:01   It ends. That counts as 10:21, and only now is the caller invoked.

A function whose caller may be in a race stores how late its waits start, as a branch does. The
caller cannot read that history, so the service holds the caller back. To be invoked later never
changes what it decides. On Lambda none of this arises, for each function is resumed by itself.

All times here are the service's, in epoch milliseconds.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from durable_core.extend.hosts import Record, find_late_start
from durable_core.service import Status
from durable_local._service.execution import Execution, RunStatus

_ANSWERS = ("WAIT", "CALLBACK", "CHAINED_INVOKE")


class _History(NamedTuple):
    """An execution's records, in the form in which `find_late_start` reads them."""

    execution: Execution

    def get(self, id: str) -> Record | None:
        operation = self.execution.operations.get(id)
        if operation is None:
            return None
        return Record(operation)


class _LateOperation(NamedTuple):
    """An open wait or invoke that started late, in a function below the caller."""

    due_at: int | None
    """When it will really end, or None for an invoke."""
    lateness: int
    began: int


def raced_from(executions: Sequence[Execution], callee: Execution) -> float | None:
    """Return the `Routine.raced_from` of an invoked function's handler.

    That is None if no caller above it awaits anything else, so that it is in no race. Otherwise it
    is the time of the execution's start for the first invocation, and 0 for any later one.
    """
    execution = callee
    while execution.caller is not None:
        index, invoke_id = execution.caller
        caller = executions[index]
        if _awaits_something_else(caller, invoke_id):
            if callee.invocations:
                return 0
            return callee.operations[callee.id]["StartTimestamp"]
        execution = caller
    return None


def _awaits_something_else(caller: Execution, invoke_id: str) -> bool:
    """Return whether anything could end for the caller before this invoke does."""
    if caller.awaited or any(id != caller.id for id, _ in caller.timers):
        return True
    is_part = invoke_id in caller.callees and caller.callees[invoke_id].is_part
    for id in caller.unseen:
        if caller.operations[id]["Type"] in _ANSWERS and not (is_part and id in caller.callees):
            return True
    if is_part:  # The parts of a map take turns here, which does not make them late for a race.
        return False
    running = (id for id, other in caller.callees.items() if other.status == RunStatus.RUNNING)
    return any(id != invoke_id for id in running)


def held_until(caller: Execution, now: int) -> int | None:
    """Return until when a caller must wait to see its unseen changes, or None if it need not."""
    late_operations = list(_late_operations_below(caller))
    if not late_operations:
        return None
    for id in caller.unseen:
        record = Record(caller.operations[id])
        moment = record.ended_at or round(1000 * (record.due or 0))
        is_timer = record.operation["Type"] in ("WAIT", "STEP")
        for end in late_operations:
            if moment > end.began and not is_timer:
                continue  # A new answer is never kept waiting.
            until = round(moment) + end.lateness
            if end.due_at is None and now < until:
                return until
            if end.due_at is not None and end.due_at < until:
                return end.due_at
    return None


def _late_operations_below(caller: Execution) -> Iterator[_LateOperation]:
    """Yield the late starts that the functions below `caller` await, at any depth."""
    # Each comes with the lateness of the invokes that lie between it and the caller's own.
    unvisited = [(callee, 0) for callee in caller.callees.values()]
    while unvisited:
        callee, inherited = unvisited.pop()
        if callee.status != RunStatus.RUNNING:
            continue
        history = _History(callee)
        for due_at, id in callee.awaited_timers(with_timeouts=True):
            start = find_late_start(history, history.get(id))
            if start is not None:
                yield _LateOperation(due_at, inherited + start.lateness, start.began)
        for id, nested in callee.callees.items():
            record = history.get(id)
            if record is None or record.status != Status.STARTED:
                continue
            start = find_late_start(history, record)
            if start is None:
                unvisited.append((nested, inherited))
            else:
                yield _LateOperation(None, inherited + start.lateness, start.began)
                unvisited.append((nested, inherited + start.lateness))
