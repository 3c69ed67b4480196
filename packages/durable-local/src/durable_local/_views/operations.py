"""Operations and history events, as tests and the command line look at them."""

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
    Outcomes,
    Record,
    describe_unfinished_undo,
    is_failed_undo,
    is_undo_mark,
    moment,
)
from durable_core.service import ErrorObject, Status
from durable_local._errors import RunnerError
from durable_local._service.execution import Execution
from durable_local._service.service import LocalService
from durable_local._views.messages import received_by
from durable_local._views.values import value_of


@dataclass(frozen=True)
class Operation(OperationInfo):
    payload: str | None
    """The stored text of its result."""
    facts: Facts = field(default_factory=Facts, repr=False, compare=False)
    _execution: Execution = field(default_factory=Execution, repr=False, compare=False)

    @property
    def result(self) -> Any:
        """Its result, decoded. What a serde of the user's wrote may stay as text."""
        try:
            return self._decode(DEFAULT_SERDE)
        except (ValueError, LookupError, TypeError, ImportError, SerializationError):
            return self.payload

    def _decode(self, serde: Serde[Any]) -> Any:
        if self.payload is None:
            return None
        if self.subtype == Kinds.RECEIVE.subtype:
            return self.payload
        id = self.id if self.type == "CONTEXT" else None
        return value_of(self._execution, id, self.type, self.payload, serde)


def load_value(execution: Execution, path: str) -> Any:
    """It raises the error of one that failed. The windows of a stream are put together."""
    first = find_operation(execution, path)
    found = [first]
    if first.facts.get("Role") == "window":
        found = [
            each for each in operations_of(execution) if each.path == first.path and each.ended
        ]
    if first.error:
        raise (StepError if first.type == "STEP" else DurableError)(first.error.failure)
    if first.status != Status.SUCCEEDED or (first.type == "CONTEXT" and first.payload is None):
        why = "was too large to store" if first.ended else "has not ended"
        raise RunnerError(f"{first.path} {why}. Load an operation that lies in it.")
    first_value, *more = (each._decode(Pickle()) for each in found)  # noqa: SLF001
    if not more:
        return first_value
    items = (item for batch in (first_value, *more) for item in batch.items)
    return replace(first_value, items=[replace(each, index=n) for n, each in enumerate(items)])


def operations_of(execution: Execution) -> list[Operation]:
    records = list(execution.operations.items())
    shown = (id for id, each in records if each.get("SubType") not in Kinds.HIDDEN)
    views = [_view(execution, id) for id in shown if id != execution.id]
    # A part that Lambda could not start is shown as its last attempt.
    parts = {(e.parent_id, e.path): e for e in views if e.subtype == Kinds.PART.subtype}
    return [each for each in views if parts.get((each.parent_id, each.path), each) is each]


def find_operation(execution: Execution, path: str) -> Operation:
    """The first operation with that path or, failing that, with that name. It may be in a part."""
    views = [(owner, view) for owner in with_parts(execution) for view in operations_of(owner)]
    for key in ("path", "name"):
        for _, view in views:
            if getattr(view, key) == path:
                return view
    for owner, view in views:
        if holds_item(owner, view.id, path):
            for item in items_of(owner, view):
                if item.path == path:
                    return item
    some = ", ".join(repr(view.path) for _, view in views[:8])
    raise LookupError(f"There is no operation {path!r}. The first paths are: {some or 'none'}.")


def holds_item(execution: Execution, id: str, path: str) -> bool:
    """Whether the operation is a chunk or a part, and `path` is its own or lies in it."""
    if id == execution.id or (facts := execution.facts_of(id)).get("Role") != "chunk":
        return False
    batch = execution.path(execution.operations[id]["ParentId"])
    inside = re.match(re.escape(batch) + r"\[(\d+)", path)
    return inside is not None and int(inside[1]) - facts["Items"][0] in range(facts["Items"][1])


def with_parts(execution: Execution) -> Iterator[Execution]:
    """The execution, and those that run the parts of its maps."""
    yield execution
    for callee in list(execution.callees.values()):
        if callee.is_part:
            yield from with_parts(callee)


def failed_undo_steps(execution: Execution) -> Iterator[tuple[str, ErrorObject]]:
    """Yield the path and the error of each undo step that failed for good, also in parts."""
    for owner in with_parts(execution):
        for id, operation in list(owner.operations.items()):
            if id == owner.id or operation["Status"] != Status.FAILED:
                continue
            error = Record(operation).error
            if is_failed_undo(error) or _is_undo_step_by_facts(owner, id):
                yield owner.path(id), error


def _is_undo_step_by_facts(execution: Execution, id: str) -> bool:
    """Return whether the fact `Undoes` shows an undo step. Format 2 put no mark in the error."""
    if id == execution.id:
        return False  # The execution's own record has no facts.
    block = execution.facts_of(id).get("Undoes")
    if not block:
        return False
    # The operations inside an undo step have the same fact as the step itself.
    parent_id = execution.operations[id].get("ParentId")
    return not parent_id or execution.facts_of(parent_id).get("Undoes") != block


def abandoned_undos(execution: Execution) -> Iterator[str]:
    """Yield a sentence for each block whose undoing has begun and can never end, also in parts."""
    for owner in with_parts(execution):
        by_block: dict[str, Record] = {}
        for id, operation in list(owner.operations.items()):
            record = Record(operation)
            if record.ended_at or not (is_undo_mark(record) or _is_undo_step_by_facts(owner, id)):
                continue
            if _lies_in_ended_context(owner, id):
                # An undo step follows its block's mark, and says more, so it takes its place.
                by_block[record.facts.get("Undoes", id)] = record
        yield from map(describe_unfinished_undo, by_block.values())


def _lies_in_ended_context(execution: Execution, id: str) -> bool:
    while id != execution.id:
        id = execution.operations[id].get("ParentId") or execution.id
        if Record(execution.operations[id]).ended_at:
            return True
    return False


def items_of(execution: Execution, chunk: Operation, only_failed: bool = False) -> list[Operation]:
    """The ended items of a chunk or a part, each as if it were a step. Others have none."""
    if chunk.facts.get("Role") != "chunk" or not (chunk.payload and chunk.parent_id):
        return []
    if only_failed and not Outcomes.may_hold_failures(chunk.payload):
        return []
    try:
        stored = Outcomes.read(chunk.payload, execution.reader.get_text)
    except SerializationError:  # it lies in the handler's own store
        return []
    batch = Identity(Kinds.MAP, chunk.parent_id, None, None, execution.path(chunk.parent_id))
    items = []
    for index, outcome in enumerate(stored.items or () if stored else (), chunk.facts["Items"][0]):
        if outcome and (outcome.error is not None or not only_failed):
            path = batch.item(Kinds.STEP, index, None, index).path
            item = replace(
                chunk,
                path=path,
                name=None,
                type="STEP",
                subtype="Step",
                status=Status.SUCCEEDED if outcome.error is None else Status.FAILED,
                error=DurableError.as_raised(outcome.error, path) if outcome.error else None,
                payload=outcome.text or None,
                started=None,
                facts={"Path": path, "Role": "item"},
            )
            items.append(item)
    return items


def history_of(execution: Execution, has_facts: bool = False) -> list[dict[str, Any]]:
    events, hidden = [], ("Local", "Execution", "" if has_facts else "Facts")
    for number, entry in enumerate(list(execution.events), 1):
        event = {key: value for key, value in entry.items() if key not in hidden}
        event = copy.deepcopy(event)
        for holder in (event, event[f"{event['EventType']}Details"]):
            holder.update({k: moment(v) for k, v in holder.items() if k.endswith("Timestamp")})
        events.append({"EventId": number, **event})
    return events


def _view(execution: Execution, id: str) -> Operation:
    operation = execution.operations[id]
    record = Record(operation)
    facts = execution.facts_of(id)
    is_receive = operation.get("SubType") == Kinds.RECEIVE.subtype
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
        error=DurableError.as_raised(record.error, facts["Path"]) if record.error else None,
        payload=received_by(execution, record) if is_receive else record.result or None,
        facts=facts,
        _execution=execution,
    )


def failed_items(service: LocalService, chunk: OperationInfo) -> list[DurableError]:
    """The errors of a chunk's items, as it is stored now."""
    for execution in service.executions if chunk.type == "STEP" else ():
        if (
            execution.arn == chunk.execution_arn
            and execution.facts_of(chunk.id).get("Role") == "chunk"
        ):
            items = items_of(execution, _view(execution, chunk.id), only_failed=True)
            return [each.error for each in items if each.error]
    return []
