"""Stored values, decoded for a reader who has no handler. A batch's is its `BatchResult`."""

import json
from collections import defaultdict
from importlib import import_module
from typing import Any

from durable_core import ChildContextError, Serde, SerializationError, StepError
from durable_core.extend.hosts import Failure, Kinds, Outcome, Outcomes, Record
from durable_local._service.execution import Execution

_STATUSES = {"S": "SUCCEEDED", "F": "FAILED", "R": "STARTED", "C": "CANCELLED"}


def value_of(execution: Execution, id: str | None, kind: str, text: str, serde: Serde[Any]) -> Any:
    """`id` is None for an item of a chunk, which has no record."""
    if kind == "CALLBACK":
        return text
    if kind == "CHAINED_INVOKE":
        return json.loads(text)
    if id and execution.operations[id].get("SubType") in Kinds.BATCHES:
        stored = Outcomes.read(text)
        if stored and "layout" in stored.header:  # or a serde of the user's has written it
            return _batch_result(execution, id, stored, serde)
    return execution.reader.read(serde, text)


def _batch_result(execution: Execution, id: str, stored: Outcomes, serde: Serde[Any]) -> Any:
    dp, facts = import_module("durable_parallel"), execution.facts_of(id)
    outcomes = stored.items or _outcomes_inside(execution, id)
    items = []
    for index, letter in enumerate(stored.statuses):
        status, path = dp.ItemStatus(_STATUSES[letter]), f"{facts['Path']}[{index}]"
        if letter not in "SF":
            items.append(dp.BatchItem(index, status))
        elif (outcome := outcomes[index]) is None:
            raise SerializationError(f"{path} is too large to have been stored by itself.")
        elif outcome.error is None:
            items.append(dp.BatchItem(index, status, execution.reader.read(serde, outcome.text)))
        elif stored.header["layout"] in ("nested", "flat"):
            error = ChildContextError(Failure.from_wire(outcome.error, path))
            items.append(dp.BatchItem(index, status, error=error))
        else:
            items.append(
                dp.BatchItem(index, status, error=StepError.as_raised(outcome.error, path))
            )
    return dp.BatchResult(items, dp.CompletionReason(stored.header["reason"]))


def _outcomes_inside(execution: Execution, batch: str) -> defaultdict[int, Outcome | None]:
    """A large batch stores only a summary, and its results lie with its items."""
    found: defaultdict[int, Outcome | None] = defaultdict(lambda: None)
    first = execution.facts_of(batch).get("FirstIndex", 0)
    for id, operation in execution.operations.items():
        if operation.get("ParentId") != batch:
            continue
        facts, record = execution.facts_of(id), Record(operation)
        if facts.get("Role") == "chunk":
            inner = Outcomes.read(record.result, execution.reader.get_text)
            found |= enumerate(inner.items or () if inner else (), facts["Items"][0] - first)
        elif facts.get("Role") == "item" and not record.details.get("ReplayChildren"):
            found[facts["Items"][0] - first] = Outcome(record.result, record.error or None)
    return found
