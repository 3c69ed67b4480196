"""The request to cancel a local run. It is an entry of the log, like a message that is queued.

It answers the callback that a cancellable execution opens, also if that is opened only later.
"""

from collections.abc import Iterator

from durable_core.extend.clients import CANCEL_REQUEST_ID, forwarding_id
from durable_core.service import Status
from durable_local._service.execution import Entry, Execution, RunStatus, event, payload


def answers_to_request(root: Execution, requested_at: int) -> Iterator[tuple[Execution, Entry]]:
    """Yield the entries that pass a request to cancel on to each execution that awaits it."""
    executions = [root]
    for execution in executions:  # The list grows as we go.
        if execution.status != RunStatus.RUNNING:
            continue
        callback = execution.operations.get(CANCEL_REQUEST_ID)
        if callback is not None and callback["Status"] == Status.STARTED:
            yield (
                execution,
                event("CallbackSucceeded", callback, requested_at, Result=payload(None)),
            )
        for invoke_id, callee in execution.callees.items():
            if forwarding_id(invoke_id) in execution.operations:
                executions.append(callee)
