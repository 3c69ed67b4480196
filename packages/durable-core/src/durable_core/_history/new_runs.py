"""Starts the runs that `spawn` and `continue_as_new` ask for.

Such an operation is a step whose last update carries the fact `NewRun`. The journal starts that run
just before it stores the update. So the call is always made by the process that holds the client,
wherever the branch runs. If the invocation dies in between, replay asks for the same name again.
"""

from typing import cast

from durable_core._basics.errors import ServiceError
from durable_core._basics.failure import Failure
from durable_core._history.records import Update
from durable_core.service import NewRun, RunStarter, ServiceClient


def start_new_runs(client: ServiceClient, arn: str, updates: list[Update]) -> list[Update]:
    """Start the runs that these updates ask for, and return the updates to store.

    A step whose run is refused for good fails. Any other failure is raised.
    """
    to_store = []
    for update in updates:
        if "NewRun" in update.facts:
            update = _start(client, arn, update)
        to_store.append(update)
    return to_store


def _start(client: ServiceClient, arn: str, ending: Update) -> Update:
    facts = ending.facts.copy()
    new_run: NewRun = facts.pop("NewRun")
    try:
        if not hasattr(client, "start_run"):
            message = f"The handler's client, a {type(client).__name__}, has no start_run method."
            raise ServiceError(message, retryable=False)
        cast(RunStarter, client).start_run(arn, new_run)
    except ServiceError as refusal:
        if refusal.retryable:
            raise
        failure = Failure.capture(refusal.__cause__ or refusal, facts["Path"])
        wire = ending.wire.copy()
        del wire["Payload"]
        wire["Action"] = "FAIL"
        wire["Error"] = failure._replace(message=str(refusal), stack_trace="").to_wire()
        return Update(wire, facts)
    return Update(ending.wire, facts)
