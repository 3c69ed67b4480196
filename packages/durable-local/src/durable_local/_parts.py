"""How far a map on `Lambdas` has come. Its parent learns that only as whole parts end."""

import re
from collections.abc import Iterable
from itertools import islice

from durable_core import Progress
from durable_core.extend.hosts import Record
from durable_local._chunks import indexes_in, read_part
from durable_local._service.execution import PART, Execution
from durable_local._service.world import World


def count_in_parts(parent: Execution, ids: Iterable[str]) -> tuple[int, int]:
    """How many items have succeeded in these parts, and how many have failed."""
    counts = [_count_in_part(parent, id) for id in ids]
    return sum(each[0] for each in counts), sum(each[1] for each in counts)


def progress_around(world: World, arn: str) -> Progress | None:
    """If that execution is a part: the progress of its map, with its own items left out."""
    part = next((each for each in reversed(world.executions) if each.arn == arn), None)
    if not (part and part.is_part and part.caller):
        return None
    parent, own = world.executions[part.caller[0]], part.caller[1]
    batch = parent.operations.get(own, {"ParentId": ""}).get("ParentId", "")
    if batch not in parent.progress:
        return None
    others = [
        id
        for id in parent.callees
        if id != own and parent.operations[id].get("ParentId") == batch and _is_part(parent, id)
    ]
    total = parent.progress[batch][0]
    return Progress(batch, parent.label(batch).path, total, *count_in_parts(parent, others))


def holds_item(parent: Execution, id: str, path: str) -> bool:
    """Whether the operation is a part, and `path` is its own or lies in it."""
    if not _is_part(parent, id):
        return False
    own = parent.label(id).path
    inside = re.match(re.escape(own.rpartition("[")[0]) + r"\[(\d+)", path)
    return inside is not None and int(inside[1]) in indexes_in(own)


def _is_part(parent: Execution, id: str) -> bool:
    return parent.operations[id].get("SubType") == PART


def _count_in_part(parent: Execution, id: str) -> tuple[int, int]:
    record, size = Record(parent.operations[id]), len(indexes_in(parent.label(id).path))
    if record.status not in ("STARTED", "SUCCEEDED"):
        return 0, size
    if part := parent.callees.get(id):
        its_map = next(islice(part.operations, 1, None), "")  # the first after its execution
        _, successes, failures = part.progress.get(its_map, (0, 0, 0))
        return successes, failures
    if record.status == "STARTED":  # on AWS, where the part's own history is not at hand
        return 0, 0
    failures = read_part(record.result)[0]
    return size - failures, failures
