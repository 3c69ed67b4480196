"""Finds the undo steps of a run that have failed, or that can never finish."""

from collections.abc import Iterator

from durable_core.extend.hosts import Record, describe_unfinished_undo, is_failed_undo, is_undo_mark
from durable_core.service import ErrorObject, Status
from durable_local._service.execution import Execution
from durable_local._views.operations import with_parts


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
            if record.ended_at:
                continue
            is_undo = is_undo_mark(record) or _is_undo_step_by_facts(owner, id)
            if is_undo and _lies_in_ended_context(owner, id):
                # An undo step follows its block's mark, and says more, so it takes its place.
                by_block[record.facts.get("Undoes", id)] = record
        yield from map(describe_unfinished_undo, by_block.values())


def _lies_in_ended_context(execution: Execution, id: str) -> bool:
    while id != execution.id:
        id = execution.operations[id].get("ParentId") or execution.id
        if Record(execution.operations[id]).ended_at:
            return True
    return False
