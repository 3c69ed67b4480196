"""Reads an execution's whole history, to find its open callbacks and what it has invoked.

A callee is an execution that another has invoked. The parts of a map on `Lambdas` are callees.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from durable_aws._runs.lambda_api import Denied, LambdaApi, NotFound
from durable_aws._runs.tail import Event
from durable_core.extend.clients import EVENT_MEANINGS
from durable_core.extend.hosts import Kinds
from durable_core.service import DETAILS, FINISHED, Operation


class History:
    """An execution's operations, as one reading of its events shows them."""

    def __init__(self, events: Iterable[Event]) -> None:
        self.is_running = True
        self.operations: dict[str, Operation] = {}
        """The operations by id, in the order in which they started, without the execution's own."""
        self.starts: dict[str, dict[str, Any]] = {}
        """The details with which each operation started, by its id."""
        self.end_event_ids: dict[str, int] = {}
        """The event that ended each operation, by the operation's id. Event ids count upwards."""
        self.last_invocation_end_event_id = 0
        """The id of the latest event that ended an invocation."""
        for event in events:
            if event["EventType"] in EVENT_MEANINGS:
                self._apply(event)
            elif event["EventType"] == "InvocationCompleted":
                self.last_invocation_end_event_id = event["EventId"]

    def _apply(self, event: Event) -> None:
        """Update the operation, or the execution, that an event is about."""
        kind, status = EVENT_MEANINGS[event["EventType"]]
        if kind == "EXECUTION":
            self.is_running = status == "STARTED"
            return

        operation: Any = self.operations.get(event["Id"], {"Type": kind})
        for key in ("Id", "Name", "SubType", "ParentId"):
            if event.get(key):
                operation[key] = event[key]
        operation["Status"] = status
        details = event.get(f"{event['EventType']}Details") or {}
        if status == "STARTED":
            self.starts[event["Id"]] = details
        else:
            self.end_event_ids[event["Id"]] = event["EventId"]
        result = details.get("Result") or {}
        operation[DETAILS[kind]] = {"Result": result.get("Payload") or ""}
        self.operations[event["Id"]] = operation

    def open_operations(self, kind: str) -> Iterator[Operation]:
        """Yield the operations of this type that have not finished."""
        for operation in self.operations.values():
            if operation["Type"] == kind and operation["Status"] not in FINISHED:
                yield operation

    def callee_arn(self, invoke: Operation) -> str | None:
        """Return the ARN of the execution that an invoke started, if its function is durable."""
        return self.starts.get(invoke["Id"], {}).get("DurableExecutionArn")

    def fetch_callee(self, api: LambdaApi, invoke: Operation) -> "History | None":
        """Read what an invoke started, unless it has only steps, or we may not read it."""
        arn = self.callee_arn(invoke)
        if not arn or is_part_of_map_steps(invoke.get("SubType"), self.starts[invoke["Id"]]):
            return None
        try:
            return History(fetch_events(api, arn))
        except (Denied, NotFound):
            return None


def fetch_events(api: LambdaApi, arn: str) -> list[Event]:
    """Return an execution's events, oldest first. Raise `NotFound` if AWS shows none."""
    listed_events = api.list_all(
        "get_durable_execution_history",
        "Events",
        DurableExecutionArn=arn,
        IncludeExecutionData=True,
    )
    events = sorted(listed_events, key=lambda event: event["EventId"])
    if not events:
        raise NotFound(f"{arn} has no history yet.")
    return events


def is_part_of_map_steps(subtype: str | None, start_details: dict[str, Any]) -> bool:
    """Return whether an invoke runs a part of a `map_steps`, given the details of its start."""
    if subtype != Kinds.PART.subtype:
        return False
    try:
        event = json.loads(start_details["Input"]["Payload"])
        # Only a map of steps sends its parts a retry policy.
        return event["retry"] is not None
    except (ValueError, LookupError, TypeError):
        return False
