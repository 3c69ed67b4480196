"""An execution's operations as a hierarchy, for the tree and the timeline."""

from collections import defaultdict
from heapq import nlargest

from durable_local._chunks import indexes_in
from durable_local._operations import Operation, items_of, operations_of
from durable_local._parts import count_in_parts
from durable_local._service.execution import PART, Execution
from durable_local._views.text import batch_end

_BATCHES = ("Map", "Parallel", "Flow")
_BRANCHES = ("MapIteration", "ParallelBranch")
_MOST_UNFOLDED = 12
_SLOWEST = 3


class Outline:
    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._progress = execution.progress
        self._paths: dict[str | None, str] = {None: ""}
        self.children: defaultdict[str | None, list[Operation]] = defaultdict(list)
        for operation in operations_of(execution):
            self.children[operation.parent_id].append(operation)
            self._paths[operation.id] = operation.path

    def label(self, operation: Operation) -> str:
        """Its path below its parent, with the name of a named item."""
        label = operation.path.removeprefix(self._paths[operation.parent_id]).removeprefix("/")
        name = operation.name or ""
        is_default = name.startswith(("map-item", "parallel-branch-"))
        return label if is_default or label.endswith(name) else f"{label} {name}"

    def failed_items(self, chunk: Operation) -> list[Operation]:
        return [item for item in items_of(self._execution, chunk) if item.error]

    def slowest(self, batch: Operation) -> list[tuple[float, Operation]]:
        timed = [(self._seconds(each), each) for each in self.children[batch.id]]
        return [each for each in nlargest(_SLOWEST, timed, key=lambda pair: pair[0]) if each[0]]

    def is_folded(self, operation: Operation) -> bool:
        is_large = len(self.children[operation.id]) > _MOST_UNFOLDED
        return operation.subtype in _BATCHES and (is_large or self.has_parts(operation))

    def has_parts(self, operation: Operation) -> bool:
        return any(each.subtype == PART for each in self.children[operation.id][:1])

    def status(self, operation: Operation) -> str:
        status = operation.status.lower()
        return batch_end(status, *counts) if (counts := self._counts(operation)) else status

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
        if operation.subtype == PART:
            return len(indexes_in(operation.path)), *count_in_parts(self._execution, [operation.id])
        if operation.subtype not in _BATCHES:
            return None
        children = [each for each in self.children[operation.id] if not _is_note(each)]
        noted = self._progress.get(operation.id)
        total, done, failed = noted or (len(children), 0, 0)
        if self.has_parts(operation):
            if not noted:
                total = sum(len(indexes_in(each.path)) for each in children)
            return total, *count_in_parts(self._execution, [each.id for each in children])
        # What was noted can be ahead of what was stored, so count where children are items.
        if not noted or all(_is_one_item(each) for each in children[:1] or [operation]):
            done = sum(each.status == "SUCCEEDED" for each in children)
            failed = sum(each.status == "FAILED" for each in children)
        return total, done, failed


def _is_one_item(operation: Operation) -> bool:
    return operation.subtype in _BRANCHES or (operation.name or "").startswith("map-item-")


def _is_note(operation: Operation) -> bool:
    """The record of one death of a worker, which is no item."""
    return operation.subtype == "WorkerDied" and "/death#" in operation.path
