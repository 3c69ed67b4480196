"""How far a map on `Lambdas` has come. Its parent learns that only as whole parts end."""

from collections.abc import Iterable
from itertools import islice

from durable_core import Progress
from durable_core.extend.hosts import Kinds, Outcomes, Record
from durable_local._service.execution import Execution
from durable_local._service.service import LocalService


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
