"""An execution's operations as a hierarchy, for the tree and the timeline."""

import re
from collections import defaultdict
from collections.abc import Iterable
from heapq import nlargest
from itertools import islice
from typing import NamedTuple

from durable_core import Progress
from durable_core.extend.hosts import Kinds, Outcomes, Record, short_id
from durable_local._service.execution import Execution
from durable_local._service.service import LocalService
from durable_local._views.deadlines import describe_deadline, describe_heartbeat
from durable_local._views.operations import Operation, items_of, operations_of
from durable_local._views.text import batch_end, plural

_BATCHES = (*Kinds.BATCHES, Kinds.FLOW.subtype)
# An item that the user has not named gets a name like this, which says no more than its path.
_DEFAULT_NAME = re.compile(r"(map-items?|parallel-branch)-[\d-]+")
_MAX_UNFOLDED_CHILDREN = 12
_SLOWEST_SHOWN = 3


class _Counts(NamedTuple):
    """How many items a batch has, and how many of them have succeeded and failed."""

    total: int
    successes: int
    failures: int


def progress_around(service: LocalService, arn: str) -> Progress | None:
    """Return how far the other parts of a map have come, if this execution is one of its parts."""
    part = _find_execution(service, arn)
    if part is None or not part.is_part or not part.caller:
        return None
    parent = service.executions[part.caller[0]]
    invoke_id = part.caller[1]
    batch_id = ""
    if invoke_id in parent.operations:
        batch_id = parent.operations[invoke_id].get("ParentId", "")
    if batch_id not in parent.progress:
        return None

    other_part_ids = []
    for id in parent.callees:
        if id == invoke_id:
            continue
        invoke = parent.operations[id]
        if invoke.get("ParentId") == batch_id and invoke.get("SubType") == Kinds.PART.subtype:
            other_part_ids.append(id)
    total, _, _ = parent.progress[batch_id]
    successes, failures = _count_in_parts(parent, other_part_ids)
    return Progress(batch_id, parent.path(batch_id), total, successes, failures)


def _find_execution(service: LocalService, arn: str) -> Execution | None:
    for execution in reversed(service.executions):
        if execution.arn == arn:
            return execution
    return None


def _count_in_parts(parent: Execution, ids: Iterable[str]) -> tuple[int, int]:
    """Return how many items have succeeded in these parts, and how many have failed."""
    total_successes = 0
    total_failures = 0
    for id in ids:
        successes, failures = _count_in_part(parent, id)
        total_successes += successes
        total_failures += failures
    return total_successes, total_failures


def _count_in_part(parent: Execution, id: str) -> tuple[int, int]:
    record = Record(parent.operations[id])
    _, item_count = parent.facts_of(id)["Items"]
    if record.status not in ("STARTED", "SUCCEEDED"):
        return 0, item_count

    part = parent.callees.get(id)
    if part:
        # A part's first record is its own, and the second is that of the map which it runs.
        map_id = next(islice(part.operations, 1, None), "")
        _, successes, failures = part.progress.get(map_id, (0, 0, 0))
        return successes, failures

    # On AWS the part's own history is not at hand, so nothing is known until it has ended.
    if record.status == "STARTED":
        return 0, 0
    stored = Outcomes.read(record.result)
    failures = stored.statuses.count("F") if stored else 0
    return item_count - failures, failures


class Outline:
    """An execution's operations by parent, with the words that describe each of them."""

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._paths: dict[str | None, str] = {None: ""}
        self.children: defaultdict[str | None, list[Operation]] = defaultdict(list)
        """The operations by their parent's id, which is None at the top level."""
        self._interrupted_ids: set[str] = set()
        """The `short_id` of each operation whose wait a cancellation has ended."""
        if execution.is_asked_to_cancel:
            # This is imported late, since most runs are never cancelled.
            from durable_local._service.cancelling import cancel_notices_in

            for record in list(execution.operations.values()):
                self._interrupted_ids.update(
                    entry.partition(":")[2] for entry in cancel_notices_in(record)
                )
        for operation in operations_of(execution):
            if operation.subtype == Kinds.CANCELLATION.subtype and operation.result:
                self._interrupted_ids.add(short_id(operation.result))
            self.children[operation.parent_id].append(operation)
            self._paths[operation.id] = operation.path

    def label(self, operation: Operation) -> str:
        """Return an operation's path below its parent, with the name of a named item."""
        parent_path = self._paths[operation.parent_id]
        label = operation.path.removeprefix(parent_path).removeprefix("/")
        name = operation.name or ""
        if _DEFAULT_NAME.fullmatch(name) or label.endswith(name):
            return label
        return f"{label} {name}"

    def failed_items(self, chunk: Operation) -> list[Operation]:
        """Return the failed items of a chunk or a part. Other operations have none."""
        return items_of(self._execution, chunk, only_failed=True)

    def slowest(self, batch: Operation) -> list[tuple[float, Operation]]:
        """Return the few children of a batch that took longest, each with its seconds."""
        timed = [(self._seconds(child), child) for child in self.children[batch.id]]
        slowest = nlargest(_SLOWEST_SHOWN, timed, key=lambda pair: pair[0])
        return [(seconds, child) for seconds, child in slowest if seconds]

    def is_folded(self, operation: Operation) -> bool:
        """Return whether an operation is a batch that is summarized, and not shown in full."""
        is_large = len(self.children[operation.id]) > _MAX_UNFOLDED_CHILDREN
        return operation.subtype in _BATCHES and (is_large or self.has_parts(operation))

    def has_parts(self, operation: Operation) -> bool:
        """Return whether an operation is a map whose items run in other executions."""
        children = self.children[operation.id]
        return bool(children) and children[0].subtype == Kinds.PART.subtype

    def status(self, operation: Operation) -> str:
        """Return the word for an operation's state, which may say more than its stored status."""
        status = operation.status.lower()
        if not operation.ended and short_id(operation.id) in self._interrupted_ids:
            return "cancelled"
        is_open_wait = operation.type == "WAIT" and status == "started"
        if is_open_wait and self._execution.is_abandoned(operation.id):
            return "abandoned"
        counts = self._counts(operation)
        if counts is None:
            return status
        return batch_end(status, counts.total, counts.successes, counts.failures)

    def deadlines(self, operation: Operation) -> list[str]:
        """Say when an open wait or retry delay ends, or when a callback times out."""
        if short_id(operation.id) in self._interrupted_ids:
            return []
        phrases = (
            describe_deadline(self._execution, operation.id),
            describe_heartbeat(self._execution, operation.id),
        )
        return [phrase for phrase in phrases if phrase]

    def tally(self, operation: Operation) -> str | None:
        """Return how far a batch has come, as in `19/40 done, 1 failed`. Others give None."""
        counts = self._counts(operation)
        if counts is None:
            return None
        phrases = [f"{counts.successes}/{counts.total} done"]
        if counts.failures:
            phrases.append(f"{counts.failures} failed")
        if self.has_parts(operation):
            part_count = len(self.children[operation.id])
            phrases.append(f"in {plural(part_count, 'part')}")
        return ", ".join(phrases)

    def _seconds(self, operation: Operation) -> float:
        """Return how long an operation took, or 0 if that is not known."""
        if not operation.started or not operation.ended:
            return 0
        part = self._execution.callees.get(operation.id)
        if part:
            # It may have been queued for long, so only the time of its invocations counts.
            return sum(end - start for start, end in part.invocation_times()) / 1000
        return (operation.ended - operation.started).total_seconds()

    def _counts(self, operation: Operation) -> _Counts | None:
        """Count the items of a batch or a part. Return None for any other operation."""
        if operation.subtype == Kinds.PART.subtype:
            _, total = operation.facts["Items"]
            successes, failures = _count_in_parts(self._execution, [operation.id])
            return _Counts(total, successes, failures)
        if operation.subtype not in _BATCHES:
            return None

        # A batch that has ended has the status of each item in its facts.
        statuses = Outcomes.expand(operation.facts.get("Statuses", ""))
        if statuses:
            return _Counts(len(statuses), statuses.count("S"), statuses.count("F"))

        children = [
            child for child in self.children[operation.id] if child.facts.get("Role") != "internal"
        ]
        reported = self._execution.progress.get(operation.id)
        total, successes, failures = reported or (len(children), 0, 0)
        if self.has_parts(operation):
            if not reported:
                total = sum(part.facts["Items"][1] for part in children)
            successes, failures = _count_in_parts(self._execution, [part.id for part in children])
            return _Counts(total, successes, failures)

        # The reported progress can be ahead of what was stored, so we count the items if we can.
        are_children_items = bool(children) and children[0].facts.get("Role") == "item"
        if not reported or are_children_items:
            successes = sum(child.status == "SUCCEEDED" for child in children)
            failures = sum(child.status == "FAILED" for child in children)
        return _Counts(total, successes, failures)
