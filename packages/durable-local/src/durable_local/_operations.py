"""Operations and history events, as tests and the command line look at them."""

import copy
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from durable_core import DurableError, OperationInfo, SerializationError
from durable_core.extend.hosts import DEFAULT_SERDE, DEFAULT_STORAGE, Record, Storage, moment
from durable_core.service import Status
from durable_local._chunks import is_chunk, items_in, read_part
from durable_local._service.execution import PART, Execution
from durable_local._service.world import World


@dataclass(frozen=True)
class Operation(OperationInfo):
    payload: str | None
    """The stored text of its result."""
    _reader: Storage = field(default=DEFAULT_STORAGE, repr=False, compare=False)

    @property
    def result(self) -> Any:
        """Its result, decoded. What a serde of the user's wrote may stay as text."""
        if self.payload is None or self.type == "CALLBACK":
            return self.payload
        try:
            if self.type == "CHAINED_INVOKE":
                return json.loads(self.payload)
            return self._reader.read(DEFAULT_SERDE, self.payload)
        except (ValueError, LookupError, TypeError, SerializationError):
            return self.payload


def operations_of(execution: Execution) -> list[Operation]:
    return [_view(execution, id) for id in list(execution.operations) if id != execution.id]


def find_operation(execution: Execution, path: str) -> Operation:
    """The first operation with that path or, failing that, with that name. It may be in a part."""
    executions = list(with_parts(execution))
    labelled = [
        (each, id, each.label(id))
        for each in executions
        for id in list(each.operations)
        if id != each.id
    ]
    for key in ("path", "name"):
        for owner, id, label in labelled:
            if getattr(label, key) == path:
                return _view(owner, id)
    for owner, id, label in labelled:
        if path.startswith(label.path.rpartition("[")[0]):
            for item in items_of(owner, _view(owner, id)):
                if item.path == path:
                    return item
    some = ", ".join(repr(label.path) for _, _, label in labelled[:8])
    raise LookupError(f"There is no operation {path!r}. The first paths are: {some or 'none'}.")


def with_parts(execution: Execution) -> Iterator[Execution]:
    """The execution, and those that run the parts of its maps."""
    yield execution
    for callee in list(execution.callees.values()):
        if callee.is_part:
            yield from with_parts(callee)


def items_of(execution: Execution, chunk: Operation) -> list[Operation]:
    """The ended items of a chunk or a part, each as if it were a step. Others have none."""
    if chunk.payload and chunk.subtype == PART:
        stored = read_part(chunk.payload)[1]
    elif chunk.payload and is_chunk(chunk.path, chunk.type):
        stored = chunk.payload
    else:
        return []
    try:
        text = execution.reader.get_text(stored)
    except SerializationError:  # it lies in the handler's own store
        return []
    return [
        replace(
            chunk,
            path=path,
            name=None,
            type="STEP",
            subtype="Step",
            status=Status.SUCCEEDED if outcome.error is None else Status.FAILED,
            error=DurableError.as_raised(outcome.error, path) if outcome.error else None,
            payload=outcome.text or None,
            started=None,
        )
        for path, outcome in items_in(chunk.path, text)
    ]


def history_of(execution: Execution) -> list[dict[str, Any]]:
    events = []
    for number, entry in enumerate(list(execution.events), 1):
        event = {key: value for key, value in entry.items() if key not in ("Local", "Execution")}
        event = copy.deepcopy(event)
        for holder in (event, event[f"{event['EventType']}Details"]):
            holder.update({k: moment(v) for k, v in holder.items() if k.endswith("Timestamp")})
        events.append({"EventId": number, **event})
    return events


def _view(execution: Execution, id: str) -> Operation:
    operation = execution.operations[id]
    record = Record(operation)
    label = execution.label(id)
    return Operation(
        execution_arn=execution.arn,
        id=id,
        parent_id=operation.get("ParentId"),
        path=label.path,
        name=label.name,
        type=operation["Type"],
        subtype=operation.get("SubType"),
        status=Status(record.status),
        attempts=record.attempts,
        started=moment(operation.get("StartTimestamp")),
        ended=moment(operation.get("EndTimestamp")),
        error=DurableError.as_raised(record.error, label.path) if record.error else None,
        payload=record.result or None,
        _reader=execution.reader,
    )


def failed_items(world: World, chunk: OperationInfo) -> list[DurableError]:
    """The errors of a chunk's items, as it is stored now."""
    for execution in world.executions if is_chunk(chunk.path, chunk.type) else ():
        if execution.arn == chunk.execution_arn:
            return [
                each.error for each in items_of(execution, _view(execution, chunk.id)) if each.error
            ]
    return []
