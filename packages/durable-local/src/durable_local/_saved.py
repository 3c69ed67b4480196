"""An execution from the events that the service gives, or that `durable history` has printed."""

import re
from collections import defaultdict
from datetime import datetime
from typing import Any

from durable_core.extend.hosts import Label, Record, operation_id, typed_name
from durable_core.service import Operation
from durable_local._callbacks import OpenCallback
from durable_local._chunks import count_in_batch
from durable_local._errors import RunnerError
from durable_local._run import Run
from durable_local._service.execution import Execution

_MAPS = ("Map", "Parallel")
_NUMBERED = re.compile(r"(?:map-items?|parallel-branch)-(\d+(?:-\d+)?)")
_UNNAMED = {
    "Step": "step",
    "Wait": "wait",
    "Callback": "callback",
    "ChainedInvoke": "invoke",
    "RunInChildContext": "context",
    "WaitForCallback": "wait_for_callback",
    "WaitForCondition": "wait_for_condition",
    "WaitAny": "wait_any",
    "Map": "map",
    "Parallel": "parallel",
    "Flow": "flow",
}
_SPARE_POSITIONS = 16  # virtual contexts take positions, and leave no record


def read_history(saved: Any, needs_payloads: bool = True) -> Execution:
    """From the JSON of `durable history`, or of `aws lambda get-durable-execution-history`."""
    execution = Execution()
    try:
        events = saved["Events"] if isinstance(saved, dict) else saved
        events = sorted(events, key=lambda event: event["EventId"])
        _check_whole(saved, events)
        began = None  # when the next invocation can have begun, at the earliest
        for event in events:
            key = f"{event['EventType']}Details"
            details = event.get(key) or {}
            if needs_payloads and any(_is_truncated(each) for each in details.values()):
                raise RunnerError(
                    "The history's payloads are left out. Save it with --include-execution-data."
                )
            began = began or event["EventTimestamp"]
            if event["EventType"] == "InvocationCompleted":  # the emulator leaves its times out
                details = {
                    "StartTimestamp": began,
                    "EndTimestamp": event["EventTimestamp"],
                } | details
                began = None
            execution.apply(_in_milliseconds(event) | {key: _in_milliseconds(details)})
        execution.invocations = len(execution.invocation_times())
        _restore_labels(execution)
        _restore_progress(execution)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise RunnerError(f"This is not an execution's history ({error!r}).") from None
    if not execution.operations or execution.events[0]["EventType"] != "ExecutionStarted":
        raise RunnerError("This is not a whole history: it does not begin with ExecutionStarted.")
    return execution


def _check_whole(saved: Any, events: list[Any]) -> None:
    has_more = isinstance(saved, dict) and (saved.get("NextMarker") or saved.get("NextToken"))
    has_gap = events and events[-1]["EventId"] - events[0]["EventId"] >= len(events)
    if has_more or has_gap:
        raise RunnerError(
            "This is not a whole history: a page of it is missing. Save all the pages, as "
            "aws lambda get-durable-execution-history does without --no-paginate or --max-items."
        )


def _is_truncated(detail: object) -> bool:
    return isinstance(detail, dict) and bool(detail.get("Truncated"))


def _in_milliseconds(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {k: _milliseconds(v) for k, v in fields.items() if k.endswith("Timestamp")}


def _milliseconds(stamp: str | float | datetime) -> int:
    when = datetime.fromisoformat(stamp) if isinstance(stamp, str) else stamp
    return round(1000 * (when.timestamp() if isinstance(when, datetime) else when))


def _restore_labels(execution: Execution) -> None:
    """The service keeps no paths. But an id is the hash of a position, so that can be found."""
    children: defaultdict[str, list[Operation]] = defaultdict(list)
    for id, operation in execution.operations.items():
        if id != execution.id:
            children[operation.get("ParentId", "")].append(operation)
    for parent_id, operations in children.items():  # a parent starts before its children
        parent = execution.operations.get(parent_id)
        subtype = parent.get("SubType") if parent else None
        above = execution.label(parent_id).path if parent else ""
        count = len(operations) + _SPARE_POSITIONS
        positions = {operation_id(parent_id, n): n for n in range(count)}
        flat = _flat_branches(positions, operations) if subtype in _MAPS else {}
        for operation in operations:
            id = operation["Id"]
            name = typed_name(operation.get("Name"))
            if id in flat:
                index, position = flat[id]
                path = f"{above}[{index}]/{_segment(operation, name, position)}"
            elif subtype in _MAPS and (index_text := _index(name, subtype, positions.get(id))):
                path = f"{above}[{index_text}]"
            else:
                segment = _segment(operation, name, positions.get(id))
                segment = "timeout" if subtype == "WaitAny" else segment
                path = f"{above}/{segment}" if above else segment
            execution.labels[id] = Label(path, name)


def _flat_branches(positions: dict[str, int], found: list[Operation]) -> dict[str, tuple[int, int]]:
    """By id: the index of the flat branch that an operation lies in, and its position there."""
    unplaced = {each["Id"] for each in found} - positions.keys()
    placed = {}
    for branch, index in positions.items() if unplaced else ():
        position = 1
        while (id := operation_id(branch, position)) in unplaced:
            placed[id] = index, position
            position += 1
    return placed


def _index(name: str | None, batch: str | None, position: int | None) -> str | None:
    if numbered := _NUMBERED.fullmatch(name or ""):
        return numbered[1]
    # An item with a name of its own. A named chunk's position is no item's index.
    is_item = batch == "Map" and position is not None and " to " not in (name or "")
    return str(position) if is_item else None


def _segment(operation: Operation, name: str | None, position: int | None) -> str:
    kind = _UNNAMED.get(operation.get("SubType", ""), operation["Type"].lower())
    return name or (f"{kind}#{position}" if position else kind)


def _restore_progress(execution: Execution) -> None:
    for id, operation in execution.operations.items():
        if operation.get("SubType") in _MAPS and (
            counts := count_in_batch(Record(operation).result)
        ):
            execution.progress[id] = counts


class SavedRun(Run):
    """A history from a file, which can only be looked at."""

    def __init__(self, name: str, saved: Any) -> None:
        self.name = name
        self._read = read_history(saved, needs_payloads=False)

    @property
    def callbacks(self) -> list[OpenCallback]:
        return []

    @property
    def _execution(self) -> Execution:
        return self._read

    @property
    def _state(self) -> str:
        return self._read.status.lower()
