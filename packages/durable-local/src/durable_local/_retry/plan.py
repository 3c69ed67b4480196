"""Turns a request into the changes to each execution, or refuses it."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from durable_core.extend.hosts import Kinds, Outcomes, Record
from durable_local._errors import RunnerError
from durable_local._retry.history import GetText, History, Node
from durable_local._retry.search import Search
from durable_local._service.execution import Execution, RunStatus

_MOST_NAMES = 20


class RetryRequest(NamedTuple):
    path: str | None = None
    repeat: bool = False
    failed: bool = False

    @property
    def options(self) -> tuple[str, ...]:
        """As the command line takes it."""
        words = []
        if self.path is not None:
            is_dashed = self.path.startswith("-")
            words += [f"--from={self.path}"] if is_dashed else ["--from", self.path]
        if self.failed:
            words.append("--failed")
        if self.repeat:
            words.append("--repeat")
        return tuple(words)


class Refusal(RunnerError):
    def __init__(self, reason: str, way_on: RetryRequest) -> None:
        options = shlex.join(way_on.options)
        super().__init__(f"{reason} To go on all the same, retry with {options}")
        self.reason = reason
        self.way_on = way_on


class Plan(NamedTuple):
    changes: dict[Execution, dict[str, Any]]
    """The details of an `ExecutionRetried` event for each."""
    superseded: list[Execution]
    """Those that are still running, though the invokes that started them are taken out."""


def plan_retry(execution: Execution, request: RetryRequest, get_text: GetText) -> Plan:
    """It raises `Refusal` if another request would do, and else `RunnerError`."""
    if execution.status == RunStatus.RUNNING:
        raise RunnerError("Only a run that has ended can be retried. Resume this one.")
    history = History(execution, get_text)
    search = _search(history, request)
    if execution.status == RunStatus.SUCCEEDED and not search.chosen and not request.failed:
        raise RunnerError(
            "This run has succeeded, so there is nothing to retry. To run again what failed in it, "
            "pass --failed, or --from PATH to start from an operation."
        )
    if not search.chosen and (request.path is not None or execution.status == RunStatus.SUCCEEDED):
        where = "in this run" if request.path is None else f"at {request.path}"
        raise RunnerError(f"Nothing has failed {where}, so there is nothing to retry.")
    is_forced = request.path is not None and (request.repeat or not request.failed)
    _check_undone(search, is_forced)
    if not is_forced:
        _check_repeats(search, request)
    return _write_plan(search)


def start_of_fault(execution: Execution, get_text: GetText) -> str | None:
    """The `path` from which a run can go on whose code or items no longer match its history."""
    history = History(execution, get_text)
    for origin in history.root.facts.get("Fault", ()):
        if node := history.records.get((execution, origin[0])):
            search = Search(history, ())
            search.restart(node)
            return _way_on(search).path
    return None


def _search(history: History, request: RetryRequest) -> Search:
    if request.path is None:
        search, root = Search(history, None), history.root
        if root.status != "SUCCEEDED":
            search.reopen_what_ended(root)
        if request.failed:
            search.reopen_every_failure(
                each for each in root.walk() if each.parent and not each.caller
            )
        return search
    found = _find(history, request.path)
    below = [each for node in found for each in node.walk()] if request.failed else []
    search = Search(history, set(below))
    search.reopen_every_failure(below)
    for node in found if not request.failed else ():
        search.restart(node)
    return search


def _find(history: History, path: str) -> list[Node]:
    own = [each for each in history.root.walk() if each.parent and not each.caller]
    if by_id := history.records.get((history.root.execution, path)):
        own = [by_id] if by_id.parent else []
    found = [each for each in own if each.path and (by_id or each.path == path)]
    # A part's map has its parent's path, and its only chunk has the part's.
    outer = set(found)
    found = [each for each in found if outer.isdisjoint(each.ancestors())]
    records = [each for each in found if each.has_record and each.role != "window"]
    if len(records) > 1:
        raise RunnerError(
            f"{len(records)} operations have the path {path!r}. Pass one of their ids, which "
            f"durable show --json lists. The last is {records[-1].id}."
        )
    # A virtual context, a task and a stream's item have no record.
    found = found or [each for each in own if each.path.startswith(f"{path}/")]
    if not found:
        raise RunnerError(f"There is no operation {path!r} to start from.")
    whole = Kinds.WAIT_FOR_CALLBACK.subtype
    return [e.parent if e.parent and e.parent.subtype == whole else e for e in found]


def _touched_blocks(search: Search) -> list[tuple[int, str]]:
    """Those that were undone, and of which the retry takes anything out."""
    touched = (key for key in search.blocks if key in search.undone)
    return [key for key in touched if not search.removed.isdisjoint(search.blocks[key])]


def _check_undone(search: Search, is_forced: bool) -> None:
    """A block that was undone runs again as a whole, or not at all."""
    restarted: set[tuple[int, str]] = set()
    while blocks := [key for key in _touched_blocks(search) if key not in restarted]:
        for key in blocks:
            first = search.blocks[key][0]
            if not (is_forced and (first in search.removed or search.covers(first))):
                undo = search.undo_steps(key)[0]
                raise Refusal(f"Undo steps have run, from {_names([undo])} on.", _way_on(search))
            restarted.add(key)
            for node in search.blocks[key]:
                search.restart(node)


def _check_repeats(search: Search, request: RetryRequest) -> None:
    removed = [each for each in search.history.root.walk() if each in search.removed]
    if once := [each for each in removed if each.role == "at_most_once"]:
        reason = "is at-most-once, and may have had its effect."
        if len(once) > 1:
            reason = "are at-most-once, and may have had their effects."
        raise Refusal(f"{_names(once)} {reason}", _way_on(search))
    if request.repeat:
        return
    if search.history.lacks_facts:
        again = _names(each for each in removed if each.type != "CONTEXT" and each.role != "chunk")
        reason = (
            "This run was stored in format 1, in which undo steps and at-most-once steps cannot "
            f"be recognised. A retry would run again: {again or 'nothing that is stored'}."
        )
        raise Refusal(reason, request._replace(repeat=True))
    if done := [each for each in removed if _had_effect(each)]:
        failures = _names(each for each in _innermost(search.chosen) if each.has_failed)
        what = f"the failure of {failures}" if failures else "the error that ended the run"
        reason = (
            f"A retry would repeat what has succeeded, as it may have seen {what}: {_names(done)}."
        )
        raise Refusal(reason, request._replace(repeat=True))


def _had_effect(node: Node) -> bool:
    if node.subtype == Kinds.INVOKE.subtype:
        return not node.has_failed
    is_own = node.role not in ("pure", "internal", "chunk")
    return node.status == "SUCCEEDED" and node.type in ("STEP", "CALLBACK") and is_own


def _way_on(search: Search) -> RetryRequest:
    """The request with a path that does what the refused one would have."""
    blocks = _touched_blocks(search)
    starts: dict[Node, None] = {}
    for node in _innermost(search.chosen):
        around = {key for each in (node, *node.ancestors()) for key in search.blocks_of(each)}
        start = next((search.blocks[key][0] for key in blocks if key in around), node)
        starts[start.caller or start] = None
    order = {node: place for place, node in enumerate(search.history.root.walk())}
    first, *others = sorted(starts, key=order.__getitem__)
    others = [each for each in others if not search.has_followed(each)]
    for shared in first.ancestors() if others else ():
        if shared.path and all(shared in each.ancestors() for each in others):
            return RetryRequest(_address(search.history, shared), repeat=True, failed=True)
    keeps_inside = first not in search.removed and first.has_failed and not first.caller
    keeps_inside = keeps_inside and not any(first is search.blocks[key][0] for key in blocks)
    return RetryRequest(_address(search.history, first), keeps_inside, keeps_inside)


def _innermost(nodes: Iterable[Node]) -> list[Node]:
    outer = {above for each in nodes for above in each.ancestors()}
    return [each for each in nodes if each not in outer]


def _address(history: History, node: Node) -> str:
    """Its path, or its id if that is ambiguous. In a part, ids are ambiguous too."""
    with suppress(RunnerError):
        first = _find(history, node.path)[0]
        is_meant = first is node or first in node.ancestors() or not node.has_record
        if is_meant and node.path.isprintable():
            return node.path
    if node.parent and not (node.has_record and node.execution is history.root.execution):
        return _address(history, node.parent)
    return node.id


def _names(nodes: Iterable[Node]) -> str:
    names = []
    for node in nodes:
        caller = node.caller
        names.append(f"{node.path} (in what {caller.path} invoked)" if caller else node.path)
    if len(names) > _MOST_NAMES:
        names[_MOST_NAMES:] = [f"and {len(names) - _MOST_NAMES:,} more"]
    return ", ".join(names)


def _write_plan(search: Search) -> Plan:
    root, removed = search.history.root, set(search.removed)
    # An item of which nothing is left is as good as unstarted, so another may take its place.
    for node in reversed(list(root.walk())):
        is_unsettled = node in search.changed or (node.is_open and node.type == "CONTEXT")
        is_item = node.role in ("item", "chunk") and node.type != "CHAINED_INVOKE"
        is_item = is_item and node.subtype != Kinds.NODE.subtype
        if is_item and is_unsettled and removed.issuperset(node.children):
            removed.add(node)
    for node in root.walk():
        if node not in removed and (node is root or node in search.changed):
            removed.update(_needless_order(node, removed))
    changes: defaultdict[Execution, dict[str, Any]] = defaultdict(
        lambda: {"Removed": [], "Reopened": [], "Carried": {}, "Rerun": [], "Ready": {}}
    )
    superseded = []
    for node in root.walk():
        if search.history.records[node.execution, node.execution.id] in removed:
            continue  # its execution is left as it is, and nothing leads there any longer
        if node.type == "EXECUTION":
            if node is root or node in search.changed:
                changes[node.execution]["Held"] = node.execution.is_part
        elif node in removed:
            if node.has_record:
                changes[node.execution]["Removed"].append(node.id)
            is_chunk = node.type == "STEP" and node.role == "chunk"  # its id is also an item's
            if node.type != "CONTEXT" and not is_chunk and any(map(_has_used_key, node.walk())):
                changes[node.execution]["Rerun"].append(node.id)
            if (callee := node.execution.callees.get(node.id)) and callee.status == "RUNNING":
                superseded.append(callee)
        elif node.has_record and (node in search.changed or _is_open_map(node, search)):
            _reopen(node, changes[node.execution], removed, search)
    return Plan(dict(changes), superseded)


def _needless_order(context: Node, removed: set[Node]) -> Iterator[Node]:
    """Async code sets its timeouts anew, and forgets an order on which nothing rests any longer."""
    if not any(each.subtype in Kinds.HIDDEN for each in context.children):
        return
    places = {id: place for place, id in enumerate(context.execution.operations)}
    kept = (e for e in context.walk() if e not in removed and e.subtype not in Kinds.HIDDEN)
    last = max(places.get(each.id, 0) for each in kept if each.execution is context.execution)
    for node in context.children:
        is_late = node.subtype == Kinds.ORDER.subtype and places[node.id] > last
        if is_late or node.subtype == Kinds.TIMEOUT.subtype:
            yield node


def _has_used_key(node: Node) -> bool:
    return node.type == "STEP" and node.status == "SUCCEEDED" and node.role != "chunk"


def _is_open_map(node: Node, search: Search) -> bool:
    """And in an execution that is retried. One that runs on by itself is left alone."""
    execution = search.history.records[node.execution, node.execution.id]
    is_retried = execution is search.history.root or execution in search.changed
    return node.is_open and "Digest" in node.facts and is_retried


def _reopen(node: Node, changes: dict[str, Any], removed: set[Node], search: Search) -> None:
    if node.subtype == Kinds.PART.subtype:
        changes["Ready"][node.id] = {}
    elif node.role == "chunk":
        text = Record(node.execution.operations[node.id]).result
        stored = Outcomes.read(text, search.history.get_text)
        assert stored
        kept = {each.indexes.start for each in node.children if each not in removed}
        pairs = zip(node.indexes, stored.items or (), strict=True)
        items = [outcome if index in kept else None for index, outcome in pairs]
        changes["Carried"][node.id] = Outcomes.of(items).write()
    elif "Digest" in node.facts:
        changes["Ready"][node.id] = {"Digests": _blank_free_items(node, removed, search)}
    else:
        changes["Reopened"].append(node.id)


def _blank_free_items(batch: Node, removed: set[Node], search: Search) -> str:
    """Keep only the digests of the items for which anything stays stored."""
    stored: set[int] = set()
    waiting = list(batch.children)
    while waiting:
        if (node := waiting.pop()) in removed or node.role == "internal":
            continue
        if node.subtype == Kinds.PART.subtype and node not in search.changed:
            stored.update(node.indexes)  # it keeps the event that it has
        elif node.holds_items:
            waiting += node.children
        elif not (node.is_open or node.is_flat) or not removed.issuperset(node.children):
            stored.update(node.indexes)
    digests, first = batch.facts["Digests"], batch.facts.get("FirstIndex", 0)
    width = len(batch.facts["Digest"])
    return "".join(
        digests[start : start + width] if first + start // width in stored else "-" * width
        for start in range(0, len(digests), width)
    )
