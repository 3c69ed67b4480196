"""Operations and history events, in the form in which tests and the command line look at them.

A chunk is one step that stores the outcomes of several items of a map. A part is an execution that
runs some of a map's items. Both have the role "chunk" in their facts.
"""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from durable_core import DurableError, OperationInfo, Pickle, Serde, SerializationError, StepError
from durable_core.extend.hosts import (
    DEFAULT_SERDE,
    Facts,
    Identity,
    Kinds,
    Outcome,
    Outcomes,
    Record,
    moment,
)
from durable_core.service import Status
from durable_local._errors import RunnerError
from durable_local._service.execution import Execution
from durable_local._service.service import LocalService
from durable_local._views.messages import received_by
from durable_local._views.values import value_of

_MAX_PATHS_SUGGESTED = 8


@dataclass(frozen=True)
class Operation(OperationInfo):
    """One operation of a run, such as a step or a wait, as it was when it was looked up.

    It has all the fields of `OperationInfo`, and also its result.
    """

    payload: str | None
    """The stored text of its result, or None if it has none."""
    facts: Facts = field(default_factory=Facts, repr=False, compare=False)
    """What the SDK has noted about it, such as its path and its role in a batch."""
    _execution: Execution = field(default_factory=Execution, repr=False, compare=False)

    @property
    def result(self) -> Any:
        """The decoded result. If the default serde cannot read it, this is the stored text."""
        try:
            return self._decode(DEFAULT_SERDE)
        except (ValueError, LookupError, TypeError, ImportError, SerializationError):
            return self.payload

    def _decode(self, serde: Serde[Any]) -> Any:
        if self.payload is None:
            return None
        if self.subtype == Kinds.RECEIVE.subtype:
            return self.payload
        context_id = self.id if self.type == "CONTEXT" else None
        return value_of(self._execution, context_id, self.type, self.payload, serde)


def load_value(execution: Execution, path: str) -> Any:
    """Return the result of the operation at a path, or raise the error with which it has failed.

    The windows of a stream share one path, and are put together as one `BatchResult`.
    """
    first = find_operation(execution, path)
    if first.error:
        error_class = StepError if first.type == "STEP" else DurableError
        raise error_class(first.error.failure)
    is_too_large = first.type == "CONTEXT" and first.payload is None
    if first.status != Status.SUCCEEDED or is_too_large:
        reason = "was too large to store" if first.ended else "has not ended"
        raise RunnerError(f"{first.path} {reason}. Load an operation that lies in it.")

    operations = [first]
    if first.facts.get("Role") == "window":
        operations = [
            window
            for window in operations_of(execution)
            if window.path == first.path and window.ended
        ]
    first_value, *later_values = [operation._decode(Pickle()) for operation in operations]  # noqa: SLF001
    if not later_values:
        return first_value

    items: list[Any] = []
    for batch in (first_value, *later_values):
        for item in batch.items:
            items.append(replace(item, index=len(items)))
    return replace(first_value, items=items)


def operations_of(execution: Execution) -> list[Operation]:
    """Return an execution's operations in order, without those that only the SDK cares about."""
    operations = [
        _operation_of(execution, id)
        for id, record in list(execution.operations.items())
        if id != execution.id and record.get("SubType") not in Kinds.HIDDEN
    ]
    # A part that Lambda could not start is tried again, and only its last attempt is shown.
    last_attempts = {}
    for operation in operations:
        if operation.subtype == Kinds.PART.subtype:
            last_attempts[operation.parent_id, operation.path] = operation

    shown = []
    for operation in operations:
        last_attempt = last_attempts.get((operation.parent_id, operation.path))
        if last_attempt is None or last_attempt is operation:
            shown.append(operation)
    return shown


def find_operation(execution: Execution, path: str) -> Operation:
    """Return the first operation with this path, or else with this name. It may be in a part.

    An item of a chunk is found by its path too. Raises `LookupError` if nothing matches.
    """
    operations = []
    for owner in with_parts(execution):
        operations += operations_of(owner)

    for operation in operations:
        if operation.path == path:
            return operation
    for operation in operations:
        if operation.name == path:
            return operation
    for operation in operations:
        owner = operation._execution  # noqa: SLF001
        if holds_item(owner, operation.id, path):
            for item in items_of(owner, operation):
                if item.path == path:
                    return item

    paths = ", ".join(repr(operation.path) for operation in operations[:_MAX_PATHS_SUGGESTED])
    raise LookupError(f"There is no operation {path!r}. The first paths are: {paths or 'none'}.")


def holds_item(execution: Execution, id: str, path: str) -> bool:
    """Return whether an operation is the chunk or the part that holds a path.

    For example, the chunk with items 10 to 19 of `resize` holds `resize[12]` and `resize[12]/save`.
    """
    if id == execution.id:
        return False
    facts = execution.facts_of(id)
    if facts.get("Role") != "chunk":
        return False
    batch_path = execution.path(execution.operations[id]["ParentId"])
    match = re.match(re.escape(batch_path) + r"\[(\d+)", path)
    if match is None:
        return False
    first_index, item_count = facts["Items"]
    return first_index <= int(match[1]) < first_index + item_count


def with_parts(execution: Execution) -> Iterator[Execution]:
    """Yield an execution, and then the executions that run the parts of its maps."""
    yield execution
    for callee in list(execution.callees.values()):
        if callee.is_part:
            yield from with_parts(callee)


def items_of(execution: Execution, chunk: Operation, only_failed: bool = False) -> list[Operation]:
    """Return the ended items of a chunk or a part, each as if it were a step.

    Any other operation has no items.
    """
    if chunk.facts.get("Role") != "chunk" or not chunk.payload or not chunk.parent_id:
        return []
    if only_failed and not Outcomes.may_hold_failures(chunk.payload):
        return []
    try:
        stored = Outcomes.read(chunk.payload, execution.reader.get_text)
    except SerializationError:  # The outcomes lie in a blob store that only the handler knows.
        return []
    if not stored or not stored.items:
        return []

    batch = Identity(Kinds.MAP, chunk.parent_id, None, None, execution.path(chunk.parent_id))
    first_index = chunk.facts["Items"][0]
    items = []
    for index, outcome in enumerate(stored.items, first_index):
        if not outcome:
            continue
        if only_failed and outcome.error is None:
            continue
        path = batch.item(Kinds.STEP, index, None, index).path
        items.append(_item_as_step(chunk, path, outcome))
    return items


def _item_as_step(chunk: Operation, path: str, outcome: Outcome) -> Operation:
    status = Status.SUCCEEDED if outcome.error is None else Status.FAILED
    error = None
    if outcome.error:
        error = DurableError.as_raised(outcome.error, path)
    return replace(
        chunk,
        path=path,
        name=None,
        type="STEP",
        subtype="Step",
        status=status,
        error=error,
        payload=outcome.text or None,
        started=None,
        facts={"Path": path, "Role": "item"},
    )


def history_of(execution: Execution, has_facts: bool = False) -> list[dict[str, Any]]:
    """Return copies of an execution's events, as boto3 would give them.

    `has_facts` keeps the facts that the local service stores with an event.
    """
    hidden_keys = {"Local", "Execution"}
    if not has_facts:
        hidden_keys.add("Facts")
    events = []
    for number, entry in enumerate(list(execution.events), 1):
        event = {key: value for key, value in entry.items() if key not in hidden_keys}
        event = copy.deepcopy(event)
        _convert_timestamps(event)
        _convert_timestamps(event[f"{event['EventType']}Details"])
        events.append({"EventId": number, **event})
    return events


def _convert_timestamps(fields: dict[str, Any]) -> None:
    """Replace each timestamp in a dict with a datetime."""
    for key, value in fields.items():
        if key.endswith("Timestamp"):
            fields[key] = moment(value)


def _operation_of(execution: Execution, id: str) -> Operation:
    operation = execution.operations[id]
    record = Record(operation)
    facts = execution.facts_of(id)
    if operation.get("SubType") == Kinds.RECEIVE.subtype:
        payload = received_by(execution, record)
    else:
        payload = record.result or None
    error = None
    if record.error:
        error = DurableError.as_raised(record.error, facts["Path"])
    return Operation(
        execution_arn=execution.arn,
        id=id,
        parent_id=operation.get("ParentId"),
        path=facts["Path"],
        name=facts.get("Name"),
        type=operation["Type"],
        subtype=operation.get("SubType"),
        status=Status(record.status),
        attempts=record.attempts,
        started=moment(operation.get("StartTimestamp")),
        ended=moment(operation.get("EndTimestamp")),
        error=error,
        payload=payload,
        facts=facts,
        _execution=execution,
    )


def failed_items(service: LocalService, chunk: OperationInfo) -> list[DurableError]:
    """Return the errors of a chunk's items, as it is stored now. Other operations have none."""
    if chunk.type != "STEP":
        return []
    for execution in service.executions:
        if execution.arn != chunk.execution_arn:
            continue
        if execution.facts_of(chunk.id).get("Role") == "chunk":
            items = items_of(execution, _operation_of(execution, chunk.id), only_failed=True)
            return [item.error for item in items if item.error]
    return []
