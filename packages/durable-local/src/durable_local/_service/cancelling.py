"""Delivers the request to cancel a local run, and reads where async code was given it.

The request is an entry of the log, like a message that is queued. It answers the callback that a
cancellable execution opens, also if that is opened only later.
"""

from collections.abc import Iterator

from durable_core.extend.clients import CANCEL_NOTICE_PREFIX, CANCEL_REQUEST_ID, forwarding_id
from durable_core.extend.hosts import Kinds, Record
from durable_core.service import Operation, Status
from durable_local._service.execution import Entry, Execution, RunStatus, event, payload


def cancel_notices_in(operation: Operation) -> list[str]:
    """Return the entries of an order marker that say where async code got `Cancelled`.

    Blocking code stores a `Cancellation` step instead. Any other record has no such entries.
    """
    if operation.get("SubType") != Kinds.ORDER.subtype:
        return []
    entries = Record(operation).result.split()
    return [entry for entry in entries if entry.startswith(CANCEL_NOTICE_PREFIX)]


def answers_to_request(root: Execution, requested_at: int) -> Iterator[tuple[Execution, Entry]]:
    """Yield the entries that pass a request to cancel on to each execution that awaits it."""
    executions = [root]
    for execution in executions:  # The list grows as we go.
        if execution.status != RunStatus.RUNNING:
            continue
        callback = execution.operations.get(CANCEL_REQUEST_ID)
        if callback is not None and callback["Status"] == Status.STARTED:
            answer = event("CallbackSucceeded", callback, requested_at, Result=payload(None))
            yield execution, answer
        for invoke_id, callee in execution.callees.items():
            if forwarding_id(invoke_id) in execution.operations:
                executions.append(callee)
