"""Decodes stored results without the handler's code. A batch's result is a `BatchResult`."""

import json
from collections import defaultdict
from importlib import import_module
from typing import Any

from durable_core import ChildContextError, DurableError, Serde, SerializationError, StepError
from durable_core.extend.hosts import Failure, Kinds, Outcome, Outcomes, Record
from durable_core.service import ErrorObject
from durable_local._service.execution import Execution

# A batch stores one letter for the status of each item.
_STATUSES = {"S": "SUCCEEDED", "F": "FAILED", "R": "STARTED", "C": "CANCELLED"}


def value_of(execution: Execution, id: str | None, kind: str, text: str, serde: Serde[Any]) -> Any:
    """Return the value that an operation of the type `kind` has stored as `text`.

    `id` is needed only to recognize a batch. It is None for an item of a chunk, which has no
    record.
    """
    if kind == "CALLBACK":
        return text
    if kind == "CHAINED_INVOKE":
        return json.loads(text)
    if id and execution.operations[id].get("SubType") in Kinds.BATCHES:
        stored = Outcomes.read(text)
        # Without a layout, the result was written by a serde of the user's.
        if stored and "layout" in stored.header:
            return _batch_result(execution, id, stored, serde)
    return execution.reader.read(serde, text)


def _batch_result(execution: Execution, id: str, stored: Outcomes, serde: Serde[Any]) -> Any:
    """Rebuild the `BatchResult` that a map or a parallel has returned."""
    # This package does not depend on durable-parallel, but whoever has run a batch has it.
    parallel = import_module("durable_parallel")
    batch_path = execution.facts_of(id)["Path"]
    outcomes = stored.items or _outcomes_inside(execution, id)
    items = []
    for index, letter in enumerate(stored.statuses):
        status = parallel.ItemStatus(_STATUSES[letter])
        has_ended = letter in "SF"
        if not has_ended:
            items.append(parallel.BatchItem(index, status))
            continue

        path = f"{batch_path}[{index}]"
        outcome = outcomes[index]
        if outcome is None:
            raise SerializationError(f"{path} is too large to have been stored by itself.")
        if outcome.error is None:
            value = execution.reader.read(serde, outcome.text)
            items.append(parallel.BatchItem(index, status, value))
        else:
            error = _item_error(outcome.error, path, stored.header["layout"])
            items.append(parallel.BatchItem(index, status, error=error))
    return parallel.BatchResult(items, parallel.CompletionReason(stored.header["reason"]))


def _item_error(error: ErrorObject, path: str, layout: str) -> DurableError:
    """Return the exception of a failed item, which is either a child context or a step."""
    if layout in ("nested", "flat"):
        return ChildContextError(Failure.from_wire(error, path))
    return StepError.as_raised(error, path)


def _outcomes_inside(execution: Execution, batch_id: str) -> defaultdict[int, Outcome | None]:
    """Return the outcomes that a batch's children have stored, by index. A missing one is None.

    A large batch stores only a summary itself, so its results must be collected from there.
    """
    outcomes: defaultdict[int, Outcome | None] = defaultdict(lambda: None)
    first_index = execution.facts_of(batch_id).get("FirstIndex", 0)
    for id, operation in execution.operations.items():
        if operation.get("ParentId") != batch_id:
            continue
        facts = execution.facts_of(id)
        record = Record(operation)
        if facts.get("Role") == "chunk":
            chunk = Outcomes.read(record.result, execution.reader.get_text)
            if chunk and chunk.items:
                index = facts["Items"][0] - first_index
                outcomes.update(enumerate(chunk.items, index))
        elif facts.get("Role") == "item" and not record.details.get("ReplayChildren"):
            index = facts["Items"][0] - first_index
            outcomes[index] = Outcome(record.result, record.error or None)
    return outcomes
