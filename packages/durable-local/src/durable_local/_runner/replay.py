"""Checks today's code against a saved history, and runs no step."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from durable_core import Blobs, DurableError, Observer
from durable_core.extend.hosts import (
    DirectJournal,
    Facts,
    Kinds,
    Record,
    ReplayOnlyJournal,
    RunnerSettings,
    Storage,
)
from durable_core.service import CheckpointReply, Event, Operation, OperationUpdate, Page
from durable_local._errors import RunnerError
from durable_local._runner.host import LambdaContext, LocalHost
from durable_local._runner.invoker import mismatch_in
from durable_local._runner.settings import Handler
from durable_local._service.execution import Execution

_BRANCHES = Kinds.MAP_ITEM.subtype, Kinds.PARALLEL_BRANCH.subtype, Kinds.NODE.subtype
_AWS_PAYLOAD = re.compile(
    r'\{"t": ?("(m|br)", ?"v": ?\{|"[lt]", ?"v": ?\[|"(B|d|u|dt|D)", ?"v": ?")'
)


class _DiscardingClient:
    """A service that stores nothing."""

    def checkpoint(self, arn: str, token: str, updates: list[OperationUpdate]) -> CheckpointReply:
        return {"CheckpointToken": token}

    def get_state(self, arn: str, token: str, marker: str) -> Page:
        return {}


@dataclass(frozen=True)
class _ReplayHost(LocalHost):
    """A host under which a handler reads its history, and can do nothing new."""

    visited: set[str] = field(default_factory=set)

    def with_options(
        self,
        announce_steps: bool,
        observers: Sequence[Observer],
        storage: Storage,
        is_cancellable: bool = False,
    ) -> Self:
        # A check of a saved history is not a run to report.
        return replace(self, storage=self.choose_storage(storage))

    def choose_storage(self, handlers: Storage) -> Storage:
        stores = [store for store in (self.folder, handlers.blobs) if store is not None]
        return handlers._replace(blobs=None, also_read=tuple(stores))  # They are only read.

    def open_journal(self, event: Event) -> DirectJournal:
        return ReplayOnlyJournal(event, self.client, self.visited)


def _refuse_aws_payloads(execution: Execution) -> None:
    """Raise `RunnerError` if the history looks as if AWS's SDK wrote it."""
    results = {
        id: Record(operation).result
        for id, operation in execution.operations.items()
        if operation["Type"] in ("STEP", "CONTEXT")
    }
    if any('{"$t":' in text or text.startswith('{"layout":') for text in results.values()):
        return
    for id, text in results.items():
        if _AWS_PAYLOAD.match(text):
            raise RunnerError(
                f"{execution.path(id)} has a payload that AWS's SDK wrote, which this SDK "
                "would misread. Let such executions finish on the code that began them."
            )


def replay_only(
    execution: Execution,
    operations: dict[str, Operation],
    handler: Handler,
    folder: Blobs | None,
    runner: RunnerSettings,
    visited: set[str],
) -> tuple[Any, Facts]:
    """Call the handler on these records, and let it do nothing new.

    Returns its response, and the facts of its failure. Adds the ids that it reads to `visited`.
    """
    host = _ReplayHost(_DiscardingClient(), runner=runner, folder=folder, visited=visited)
    event = {
        "DurableExecutionArn": execution.arn,
        "CheckpointToken": "replay",
        "InitialExecutionState": {"Operations": list(operations.values())},
    }
    context = LambdaContext(execution.function or "replay", host, tenant_id=execution.tenant_id)
    return handler(event, context), host.failure


def find_mismatch(execution: Execution, handler: Handler, folder: Blobs | None) -> str | None:
    """Return the message of the `NonDeterminismError` that the next invocation would end with."""
    operations = {operation["Id"]: operation for operation in execution.visible_operations()}
    runner = RunnerSettings(is_local=True, is_part=True)
    response, _ = replay_only(execution, operations, handler, folder, runner, visited=set())
    return mismatch_in(response)


def find_difference(
    execution: Execution,
    handler: Handler,
    folder: Blobs | None,
    note_map: Callable[[str, str, Any], None] | None = None,
    may_fail: bool = False,
) -> str | None:
    """Describe what the handler does that the history does not show, or the reverse.

    Returns None if they agree. With `may_fail`, the handler may raise an error of its own once it
    has reached all the history.
    """
    _refuse_aws_payloads(execution)
    parents = {operation.get("ParentId") for operation in execution.operations.values()}
    operations = {
        id: _opened_for_checking(operation, id in parents)
        for id, operation in execution.operations.items()
    }
    visited: set[str] = set()
    # No step runs, so a part's history needs no key.
    runner = RunnerSettings(is_local=True, is_part=note_map is None, note_map=note_map)
    response, _ = replay_only(execution, operations, handler, folder, runner, visited)
    if may_fail:
        mismatch = mismatch_in(response)
        if mismatch:
            return mismatch
    elif response["Status"] == "FAILED":
        error = DurableError.as_raised(response["Error"])
        if error.error_type != (execution.error or {}).get("ErrorType"):
            return str(error)
    for id, operation in operations.items():
        parent = operations.get(operation.get("ParentId", ""))
        is_internal = (
            id == execution.id
            or execution.facts_of(id).get("Role") == "internal"
            or operation.get("SubType") in Kinds.HIDDEN
        )
        if id not in visited and not is_internal and _was_entered(parent, visited):
            path = execution.path(id)
            return f"{path}: the history has this operation, but the code never reaches it."
    return None


def _opened_for_checking(operation: Operation, has_children: bool) -> Operation:
    """Return a record in a form that lets the check go inside it, though it has finished."""
    if operation["Type"] == "EXECUTION" and operation["Status"] != "SUCCEEDED":
        return {**operation, "Status": "STARTED"}  # The code may rightly go further.
    if operation["Type"] != "CONTEXT" or operation["Status"] != "SUCCEEDED":
        return operation
    if operation.get("SubType") in _BRANCHES and not has_children and Record(operation).result:
        return operation  # There is nothing to check in it, and it may be hours of work.
    return with_children_replayed(operation)


def with_children_replayed(operation: Operation) -> Operation:
    """Return a finished context's record in a form that makes replay run its function."""
    return {**operation, "ContextDetails": {**Record(operation).details, "ReplayChildren": True}}


def _was_entered(parent: Operation | None, visited: set[str]) -> bool:
    """Return whether replay must have reached all of a context's children. A batch may not."""
    if parent is None:
        return True
    if parent["Id"] not in visited or parent.get("SubType") in Kinds.BATCHES:
        return False
    is_open = parent["Status"] == "STARTED" and parent.get("SubType") not in _BRANCHES
    return is_open or bool(Record(parent).details.get("ReplayChildren"))
