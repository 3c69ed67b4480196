"""Works out facts for records that have none: those on AWS, and those of format 1.

An id is the hash of a position, so the position can be found by trying. Names of virtual contexts
and of asyncio's tasks leave no trace in a record, so paths lack them.
"""

import re
from collections import defaultdict
from collections.abc import Mapping

from durable_core._history.ids import (
    Kind,
    Kinds,
    deadline_id,
    inner_path,
    item_path,
    operation_id,
    range_path,
    typed_name,
)
from durable_core._history.outcomes import Outcomes
from durable_core._history.records import Facts, Record
from durable_core.limits import ID_STEM
from durable_core.service import Operation

_LABELS = {kind.subtype: kind.label for kind in vars(Kinds).values() if isinstance(kind, Kind)}
_DEFAULT_NAME = re.compile(r"(?:map-items?|parallel-branch)-(\d+(?:-\d+)?)")
_ITEMS = re.compile(r"\[(\d+)(?:-(\d+))?\]")
_SPARE_POSITIONS = 16  # Virtual contexts take positions, and leave no record.

Positions = dict[str, tuple[int, ...]]
"""The place of each operation in its parent, by the stem of its id.

The third operation has the place `(3,)`. If the third is a virtual context, the first operation in
that has the place `(3, 1)`.
"""


def infer_facts(
    operations: Mapping[str, Operation], known: Mapping[str, Facts]
) -> dict[str, Facts]:
    """Return the facts of every operation, by id. Those that are `known` stay as they are."""
    children: defaultdict[str, list[Operation]] = defaultdict(list)
    for operation in operations.values():
        if operation["Type"] != "EXECUTION":
            children[operation.get("ParentId") or ""].append(operation)
    facts_by_id: dict[str, Facts] = {}
    for parent_id, siblings in children.items():  # A parent starts before its children.
        parent_facts = facts_by_id.setdefault(parent_id, {"Path": ""})
        parent_subtype = operations[parent_id].get("SubType") if parent_id in operations else None
        seed = parent_facts.get("Seed", parent_id)
        positions = _find_positions(seed, siblings)
        chunk_size = _chunk_size(parent_subtype, siblings)
        for operation in siblings:
            id = operation["Id"]
            place = positions.get(id[:ID_STEM], ())
            path = _path(operation, place, parent_facts["Path"], parent_subtype, chunk_size)
            facts: Facts = {"Path": path, "Name": typed_name(operation.get("Name"))}
            facts |= known.get(id, {})
            facts_by_id[id] = (
                _more_facts(operation, place, facts, parent_facts["Path"], parent_subtype) | facts
            )
            if operation.get("SubType") in Kinds.BATCHES and place:
                inside = operation_id(seed, place[0]) if len(place) == 2 else seed
                facts_by_id[id].setdefault("Seed", operation_id(inside, place[-1]))
            items = facts_by_id[id].get("Items")
            if items and len(place) == 1 and chunk_size:
                parent_facts.setdefault("FirstIndex", max(0, items[0] - place[0] * chunk_size))
    for number in range(1, len(operations)):
        id = deadline_id(number)
        if id not in facts_by_id:
            break
        facts_by_id[id]["Role"] = "internal"
    return facts_by_id


def _find_positions(seed: str, siblings: list[Operation]) -> Positions:
    """Find the places of one context's operations, by hashing each position in turn."""
    unplaced = {operation["Id"][:ID_STEM] for operation in siblings}
    positions: Positions = {}
    for position in range(len(siblings) + _SPARE_POSITIONS):
        id = operation_id(seed, position)
        if id[:ID_STEM] in unplaced:
            positions[id[:ID_STEM]] = (position,)
            continue
        within = 1
        while (stem := operation_id(id, within)[:ID_STEM]) in unplaced:
            positions[stem] = position, within
            within += 1
    return positions


def _chunk_size(parent_subtype: str | None, siblings: list[Operation]) -> int:
    """Return how many items each step of a batch holds, or 0 if the parent is no batch.

    Parts take a position for each item, so for them it is 1.
    """
    if parent_subtype not in Kinds.BATCHES:
        return 0
    size = 1
    for operation in siblings:
        if operation["Type"] == "STEP":
            size = max(size, _count_items(operation))
    return size


def _count_items(step: Operation) -> int:
    numbered = _DEFAULT_NAME.fullmatch(step.get("Name") or "")
    if numbered:
        first, _, last = numbered[1].partition("-")
        return int(last or first) - int(first) + 1
    stored = Outcomes.read(Record(step).result)
    return len(stored.statuses) if stored else 1


def _path(
    operation: Operation,
    place: tuple[int, ...],
    parent_path: str,
    parent_subtype: str | None,
    chunk_size: int,
) -> str:
    """Return the path of an operation that has this place in its parent."""
    name = typed_name(operation.get("Name"))
    label = _LABELS.get(operation.get("SubType", "")) or operation["Type"].lower()
    if operation.get("SubType") == Kinds.RECEIVE.subtype:  # It is stored under its inbox's name.
        name = None
    if name:
        label = name
    elif place:
        label = f"{label}#{place[-1]}"
    if parent_subtype in Kinds.RACES:
        return inner_path(parent_path, "timeout")
    if parent_subtype not in Kinds.BATCHES:
        return inner_path(parent_path, label)
    if len(place) == 2:  # It lies in a flat branch.
        return inner_path(item_path(parent_path, place[0]), label)
    numbered = _DEFAULT_NAME.fullmatch(name or "")
    if numbered:
        return f"{parent_path}[{numbered[1]}]"
    if parent_subtype != Kinds.MAP.subtype or not place:
        return inner_path(parent_path, label)
    if chunk_size == 1:
        return item_path(parent_path, place[0])
    first = place[0] * chunk_size
    return range_path(parent_path, range(first, first + _count_items(operation)))


def _more_facts(
    operation: Operation,
    place: tuple[int, ...],
    known: Facts,
    parent_path: str,
    parent_subtype: str | None,
) -> Facts:
    """Return the `Items`, `Role` and `Statuses` that follow from an operation's path and kind."""
    facts: Facts = {}
    subtype = operation.get("SubType")
    if parent_subtype in Kinds.BATCHES:
        indexes = _ITEMS.match(known["Path"], len(parent_path))
        if indexes:
            first = int(indexes[1])
            last = int(indexes[2] or first)
            facts["Items"] = (first, last - first + 1)
            if indexes.end() == len(known["Path"]):
                facts["Role"] = "chunk" if indexes[2] else "item"
        elif place:  # It is a named branch of a parallel.
            facts["Items"] = place[0], 1
    if subtype in (Kinds.PARALLEL_BRANCH.subtype, Kinds.NODE.subtype):
        facts["Role"] = "item"
    elif subtype in (
        Kinds.CHOICE.subtype,
        Kinds.WORKER_DIED.subtype,
        Kinds.ORDER.subtype,
        Kinds.LATENESS.subtype,
    ):
        facts["Role"] = "internal"
    elif subtype == Kinds.MAP.subtype and len(place) == 2 and parent_subtype not in Kinds.BATCHES:
        stream = inner_path(parent_path, known["Name"] or f"{Kinds.STREAM.label}#{place[0]}")
        if known["Path"] == stream:
            facts["Role"] = "window"
    if subtype in Kinds.BATCHES:
        stored = Outcomes.read(Record(operation).result)
        if stored:
            facts["Statuses"] = stored.runs
    return facts
