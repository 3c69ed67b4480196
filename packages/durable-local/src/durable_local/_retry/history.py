"""An execution and those that it invoked, as one tree, with who has seen whose outcome."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from durable_core.extend.hosts import Facts, Failure, Identity, Kinds, Outcomes, Record
from durable_core.limits import ALL_SEEN
from durable_core.service import FINISHED
from durable_local._service.execution import Execution

GetText = Callable[[str], str]
"""Fetches a payload that lies in a blob store."""

_STATUSES = {"S": "SUCCEEDED", "F": "FAILED"}
_TASK = re.compile(r"(?!context#)[^/]+#\d+(?=/)")


@dataclass(eq=False, repr=False)
class Node:
    """A record. An item of a chunk and a flat branch have none, and are nodes all the same."""

    execution: Execution
    id: str
    type: str
    subtype: str | None
    status: str
    facts: Facts
    parent: "Node | None"
    has_record: bool = True
    children: list["Node"] = field(default_factory=list)
    followers: list[tuple["Node", int]] = field(default_factory=list)
    """Those that began after they were handed so much of its outcome."""

    def __post_init__(self) -> None:
        if self.parent:
            self.parent.children.append(self)

    @property
    def path(self) -> str:
        return self.facts.get("Path", "")

    @property
    def role(self) -> str | None:
        return self.facts.get("Role")

    @property
    def indexes(self) -> range:
        first, count = self.facts.get("Items") or (0, 0)
        return range(first, first + count)

    @property
    def is_open(self) -> bool:
        return self.status not in FINISHED

    @property
    def is_flat(self) -> bool:
        return self.type == "CONTEXT" and not self.has_record

    @property
    def has_failed(self) -> bool:
        return not self.is_open and self.status not in ("SUCCEEDED", "CANCELLED")

    @property
    def holds_items(self) -> bool:
        """Whether it succeeds even if what it holds has failed."""
        if self.type == "EXECUTION":
            return self.execution.is_part
        return self.role == "chunk" or self.subtype in (*Kinds.BATCHES, Kinds.FLOW.subtype)

    @property
    def has_failure(self) -> bool:
        if self.has_failed:
            return self.role != "internal"
        return self.holds_items and any(each.has_failure for each in self.children)

    @property
    def caller(self) -> "Node | None":
        """The outermost invoke of another function that it lies in. Paths start anew in there."""
        invokes = [each for each in self.ancestors() if each.subtype == Kinds.INVOKE.subtype]
        return invokes[-1] if invokes else None

    def ancestors(self) -> Iterator["Node"]:
        node = self.parent
        while node:
            yield node
            node = node.parent

    def walk(self) -> Iterator["Node"]:
        """Itself and all that lies in it, in the order in which they started."""
        waiting = [self]
        while waiting:
            yield (node := waiting.pop())
            waiting += reversed(node.children)


class History:
    def __init__(self, execution: Execution, get_text: GetText) -> None:
        self.get_text = get_text
        self.lacks_facts = False
        """Whether any record is of format 1."""
        self.records: dict[tuple[Execution, str], Node] = {}
        self.root = self._read(execution, None)

    def _read(self, execution: Execution, invoke: Node | None) -> Node:
        status = "STARTED" if execution.status == "RUNNING" else execution.status
        facts = execution.facts.get(execution.id, {})
        root = Node(execution, execution.id, "EXECUTION", None, status, facts, invoke)
        self.records[execution, execution.id] = root
        flat: dict[tuple[Node, int], Node] = {}
        nodes = []
        for id, operation in execution.operations.items():
            if id == execution.id:
                continue
            facts = execution.facts_of(id)
            parent = self.records[execution, operation.get("ParentId") or execution.id]
            if "Items" in facts and facts.get("Role") not in ("item", "chunk"):
                key = parent, facts["Items"][0]
                parent = flat.get(key) or flat.setdefault(key, _flat_branch(*key))
            kind = operation["Type"], operation.get("SubType")
            node = Node(execution, id, *kind, operation["Status"], facts, parent)
            nodes.append(self.records.setdefault((execution, id), node))
        for node in nodes:
            self._look_inside(node, flat)
        for node in nodes:
            self._link(node)
        if old := [each for each in nodes if "After" not in each.facts]:
            self.lacks_facts = True
            _guess_format_1(root, old, [root, *nodes, *flat.values()])
        return root

    def _look_inside(self, node: Node, flat: dict[tuple[Node, int], Node]) -> None:
        record = Record(node.execution.operations[node.id])
        if node.subtype in Kinds.BATCHES:
            first = node.facts.get("FirstIndex", 0)
            for facts in node.facts.get("Branches", ()):
                key = node, facts["Items"][0]
                (flat.get(key) or flat.setdefault(key, _flat_branch(*key))).facts = facts
            statuses = Outcomes.expand(node.facts.get("Statuses", ""))
            for branch in (each for each in node.children if statuses and each.is_flat):
                branch.status = _STATUSES.get(statuses[branch.indexes.start - first], "STARTED")
        elif node.type == "STEP" and node.role == "chunk" and record.result:
            self._add_items(node, record.result)
        elif callee := node.execution.callees.get(node.id):
            if node.is_open and callee.status != "RUNNING":  # its end found nobody to tell
                node.status = callee.status
            if callee.is_part and callee.result and not self._outcomes(callee.result):
                node.status = "FAILED"  # the handler took its event for an ordinary input
            elif len(callee.operations) > 1:
                self._read(callee, node)

    def _outcomes(self, text: str) -> Outcomes | None:
        return Outcomes.read(text) or Outcomes.read(text, self.get_text)

    def _add_items(self, chunk: Node, text: str) -> None:
        stored, batch = self._outcomes(text), _identity(chunk.parent)
        first = chunk.parent.facts.get("FirstIndex", 0) if chunk.parent else 0
        for index, letter in zip(chunk.indexes, stored.statuses if stored else "", strict=False):
            if letter in _STATUSES:
                item = batch.item(Kinds.STEP, index - first, None, index)
                facts: Facts = {"Path": item.path, "Role": "item", "Items": (index, 1)}
                Node(chunk.execution, item.id, "STEP", None, _STATUSES[letter], facts, chunk, False)

    def _link(self, node: Node) -> None:
        waiting, passed = list(node.facts.get("After", {}).items()), set()
        while waiting:
            id, count = waiting.pop()
            if earlier := self.records.get((node.execution, id)):
                earlier.followers.append((node, count))
            elif id not in passed:  # a retry took it out, but what it had seen still counts
                passed.add(id)
                waiting += node.execution.facts.get(id, {}).get("After", {}).items()


def _identity(batch: Node | None) -> Identity:
    assert batch
    return Identity(Kinds.MAP, batch.id, None, None, batch.path, seed=batch.facts.get("Seed", ""))


def _flat_branch(batch: Node, index: int) -> Node:
    item = _identity(batch).item(Kinds.VIRTUAL, index, None, index)
    facts: Facts = {"Path": item.path, "Items": (index, 1)}
    return Node(batch.execution, "", "CONTEXT", None, "STARTED", facts, batch, False)


def _guess_format_1(root: Node, old: list[Node], nodes: list[Node]) -> None:
    """Its records say neither what they had seen nor what ended them. Times and paths must do."""
    for parent in {each.parent for each in old if each.parent}:
        if parent.subtype not in Kinds.BATCHES:
            _guess_followers(parent)
    for node in nodes:
        if node.has_failed and node.has_record and node.children and "Causes" not in node.facts:
            execution = node.execution
            error = execution.error if node is root else Record(execution.operations[node.id]).error
            failure = Failure.from_wire(error or {})
            causes: list[str] = [failure.path]
            if failure.error_type in ("BatchError", "FlowError"):  # these have no path
                causes += [e.path for e in node.children if e.holds_items and e.has_failure][-1:]
            node.facts = node.facts | {"Causes": causes}


def _guess_followers(parent: Node) -> None:
    """An operation follows those that had ended, in its own task or in one that this started."""
    unseen: defaultdict[tuple[str, ...], list[Node]] = defaultdict(list)
    last: dict[tuple[str, ...], Node] = {}
    for node in (each for each in parent.children if each.role != "internal"):
        times = node.execution.operations
        task = tuple(_TASK.findall(node.path, len(parent.path)))
        creators = [task[:length] for length in range(len(task) + 1)]
        before = [last[each] for each in creators if each in last][-1:] if task not in last else []
        still_unseen = []
        for earlier in (*before, *unseen[task]):
            ended = times[earlier.id].get("EndTimestamp", float("inf"))
            has_ended = ended <= times[node.id].get("StartTimestamp", 0)
            if "After" not in node.facts:
                earlier.followers.append((node, _guess_count(earlier, has_ended)))
            if not has_ended and earlier not in before:
                still_unseen.append(earlier)
        unseen[task], last[task] = still_unseen, node
        for creator in creators:
            unseen[creator].append(node)


def _guess_count(earlier: Node, has_ended: bool) -> int:
    if not has_ended:
        return int(earlier.type == "CALLBACK")
    failed = [each.indexes.start for each in earlier.walk() if each.has_failed and each.indexes]
    if earlier.role == "window" and failed:  # the loop got as far as the first failure
        return min(failed) - earlier.facts.get("FirstIndex", 0)
    if earlier.subtype == Kinds.NODE.subtype and earlier.has_failed:  # the others ran beside it
        return 0
    return ALL_SEEN
