"""An execution's operations as a hierarchy, for the tree and the timeline."""

import re
from collections import defaultdict
from collections.abc import Iterable
from heapq import nlargest
from itertools import islice

from durable_core import Progress
from durable_core.extend.hosts import Kinds, Outcomes, Record, short_id
from durable_local._service.cancelling import handovers_in
from durable_local._service.execution import Execution
from durable_local._service.service import LocalService
from durable_local._views.deadlines import describe_deadline, describe_heartbeat
from durable_local._views.operations import Operation, items_of, operations_of
from durable_local._views.text import batch_end


def count_in_parts(parent: Execution, ids: Iterable[str]) -> tuple[int, int]:
    """How many items have succeeded in these parts, and how many have failed."""
    counts = [_count_in_part(parent, id) for id in ids]
    return sum(each[0] for each in counts), sum(each[1] for each in counts)


def progress_around(service: LocalService, arn: str) -> Progress | None:
    """If that execution is a part: the progress of its map, with its own items left out."""
    part = next((each for each in reversed(service.executions) if each.arn == arn), None)
    if not (part and part.is_part and part.caller):
        return None
    parent, own = service.executions[part.caller[0]], part.caller[1]
    batch = parent.operations.get(own, {"ParentId": ""}).get("ParentId", "")
    if batch not in parent.progress:
        return None
    others = [
        id
        for id in parent.callees
        if id != own and parent.operations[id].get("ParentId") == batch and _is_part(parent, id)
    ]
    total = parent.progress[batch][0]
    return Progress(batch, parent.path(batch), total, *count_in_parts(parent, others))


def _is_part(parent: Execution, id: str) -> bool:
    return parent.operations[id].get("SubType") == Kinds.PART.subtype


def _count_in_part(parent: Execution, id: str) -> tuple[int, int]:
    record, size = Record(parent.operations[id]), parent.facts_of(id)["Items"][1]
    if record.status not in ("STARTED", "SUCCEEDED"):
        return 0, size
    if part := parent.callees.get(id):
        its_map = next(islice(part.operations, 1, None), "")  # the first after its execution
        _, successes, failures = part.progress.get(its_map, (0, 0, 0))
        return successes, failures
    if record.status == "STARTED":  # on AWS, where the part's own history is not at hand
        return 0, 0
    stored = Outcomes.read(record.result)
    failures = stored.statuses.count("F") if stored else 0
    return size - failures, failures


_BATCHES = (*Kinds.BATCHES, Kinds.FLOW.subtype)
_DEFAULT_NAME = re.compile(r"(map-items?|parallel-branch)-[\d-]+")
_MOST_UNFOLDED = 12
_SLOWEST = 3


class Outline:
    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._paths: dict[str | None, str] = {None: ""}
        self.children: defaultdict[str | None, list[Operation]] = defaultdict(list)
        self._interrupted_ids: set[str] = set()
        """The `short_id` of each operation whose wait a cancellation has ended."""
        if execution.is_asked_to_cancel:
            for record in list(execution.operations.values()):
                self._interrupted_ids.update(
                    entry.partition(":")[2] for entry in handovers_in(record)
                )
        for operation in operations_of(execution):
            if operation.subtype == Kinds.CANCELLATION.subtype and operation.result:
                self._interrupted_ids.add(short_id(operation.result))
            self.children[operation.parent_id].append(operation)
            self._paths[operation.id] = operation.path

    def label(self, operation: Operation) -> str:
        """Its path below its parent, with the name of a named item."""
        label = operation.path.removeprefix(self._paths[operation.parent_id]).removeprefix("/")
        name = operation.name or ""
        is_default = _DEFAULT_NAME.fullmatch(name)
        return label if is_default or label.endswith(name) else f"{label} {name}"

    def failed_items(self, chunk: Operation) -> list[Operation]:
        return items_of(self._execution, chunk, only_failed=True)

    def slowest(self, batch: Operation) -> list[tuple[float, Operation]]:
        timed = [(self._seconds(each), each) for each in self.children[batch.id]]
        return [each for each in nlargest(_SLOWEST, timed, key=lambda pair: pair[0]) if each[0]]

    def is_folded(self, operation: Operation) -> bool:
        is_large = len(self.children[operation.id]) > _MOST_UNFOLDED
        return operation.subtype in _BATCHES and (is_large or self.has_parts(operation))

    def has_parts(self, operation: Operation) -> bool:
        return any(each.subtype == Kinds.PART.subtype for each in self.children[operation.id][:1])

    def status(self, operation: Operation) -> str:
        status = operation.status.lower()
        if not operation.ended and short_id(operation.id) in self._interrupted_ids:
            return "cancelled"
        if (operation.type, status) == ("WAIT", "started") and self._execution.is_abandoned(
            operation.id
        ):
            return "abandoned"
        return batch_end(status, *counts) if (counts := self._counts(operation)) else status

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
        """For a batch, how far it has come: `19/40 done, 1 failed`."""
        if (counts := self._counts(operation)) is None:
            return None
        total, done, failed = counts
        facts = [f"{done}/{total} done"]
        if failed:
            facts.append(f"{failed} failed")
        if self.has_parts(operation):
            count = len(self.children[operation.id])
            facts.append("in 1 part" if count == 1 else f"in {count} parts")
        return ", ".join(facts)

    def _seconds(self, operation: Operation) -> float:
        if not (operation.started and operation.ended):
            return 0
        if part := self._execution.callees.get(operation.id):  # it may have queued for long
            return sum(end - start for start, end in part.invocation_times()) / 1000
        return (operation.ended - operation.started).total_seconds()

    def _counts(self, operation: Operation) -> tuple[int, int, int] | None:
        if operation.subtype == Kinds.PART.subtype:
            return operation.facts["Items"][1], *count_in_parts(self._execution, [operation.id])
        if operation.subtype not in _BATCHES:
            return None
        children = [e for e in self.children[operation.id] if e.facts.get("Role") != "internal"]
        noted = self._execution.progress.get(operation.id)
        if statuses := Outcomes.expand(operation.facts.get("Statuses", "")):
            return len(statuses), statuses.count("S"), statuses.count("F")
        total, done, failed = noted or (len(children), 0, 0)
        if self.has_parts(operation):
            if not noted:
                total = sum(each.facts["Items"][1] for each in children)
            return total, *count_in_parts(self._execution, [each.id for each in children])
        # What was noted can be ahead of what was stored, so count where children are items.
        if not noted or (children and children[0].facts.get("Role") == "item"):
            done = sum(each.status == "SUCCEEDED" for each in children)
            failed = sum(each.status == "FAILED" for each in children)
        return total, done, failed
