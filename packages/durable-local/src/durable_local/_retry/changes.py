"""Turns a search's impact into the changes that `Execution` applies to its records.

Suppose that the map `checks` ran three items in one chunk, that item 1 failed, and that the step
`charge` followed. A retry with `--repeat` gives:

    Removed   charge
    Rerun     charge                        it had succeeded, so it gets a new idempotency key
    Carried   checks[0-2]: S, nothing, S    the chunk runs again, but only for item 1
    Ready     checks: digest, ----, digest  item 1 may now be replaced by another
"""

from collections import defaultdict
from typing import Any, NamedTuple

from durable_core.extend.hosts import Kinds, Outcome, Outcomes
from durable_core.extend.operations import BLANK_DIGEST, split_digests
from durable_local._retry.history import HistoryTree
from durable_local._retry.impact import Impact
from durable_local._retry.nodes import HistoryNode
from durable_local._service.execution import Execution, RunStatus

RetryDetails = dict[str, Any]
"""The details of an `ExecutionRetried` event. They are a stored format.

    Removed    The ids of the records to delete.
    Reopened   The ids of the contexts and invokes that count as started again.
    Carried    By a chunk's id, the outcomes that its next attempt keeps.
    Rerun      The ids of the operations that need new idempotency keys.
    Ready      By the id of a map or a part that starts again, the facts to replace.
    Held       Whether the execution is a part, which waits for its caller to send a new event.
"""


class Plan(NamedTuple):
    """All that must be written to the store for a retry."""

    changes: dict[Execution, RetryDetails]
    """The details of an `ExecutionRetried` event for each execution that the retry touches."""
    superseded: list[Execution]
    """The executions that are still running, though the invokes that started them are removed."""


def write_plan(history: HistoryTree, impact: Impact) -> Plan:
    """Return the plan that removes and reopens what the impact says."""
    return _PlanWriter(history, impact).write()


def _empty_details() -> RetryDetails:
    return {"Removed": [], "Reopened": [], "Carried": {}, "Rerun": [], "Ready": {}}


class _PlanWriter:
    """Writes one plan. It also removes emptied items, and asyncio's stale timeouts and markers."""

    def __init__(self, history: HistoryTree, impact: Impact) -> None:
        self._history = history
        self._changed = impact.changed
        self._removed = set(impact.removed)
        self._details: defaultdict[Execution, RetryDetails] = defaultdict(_empty_details)
        self._superseded: list[Execution] = []

    def write(self) -> Plan:
        nodes = list(self._history.root.walk())
        # Children go before their parents, since removing its last item empties a chunk.
        for node in reversed(nodes):
            if self._is_emptied_item(node):
                self._removed.add(node)
        for node in nodes:
            if node not in self._removed and self._runs_again(node):
                self._removed.update(self._stale_async_records(node))
                self._removed.update(self._backoffs_of_empty_attempts(node))
        for node in nodes:
            self._write_node(node)
        return Plan(dict(self._details), self._superseded)

    def _runs_again(self, node: HistoryNode) -> bool:
        """Return whether the retry makes a node's code run again."""
        return node is self._history.root or node in self._changed

    def _is_emptied_item(self, node: HistoryNode) -> bool:
        """Return whether a node is an unfinished item or chunk in which nothing stays stored.

        Such an item is as good as unstarted. Removing it lets another item take its place.
        """
        if node.role not in ("item", "chunk"):
            return False
        if node.type == "CHAINED_INVOKE" or node.subtype == Kinds.NODE.subtype:
            return False
        is_unfinished = node in self._changed or (node.is_open and node.type == "CONTEXT")
        return is_unfinished and self._removed.issuperset(node.children)

    def _backoffs_of_empty_attempts(self, context: HistoryNode) -> list[HistoryNode]:
        """Return the waits of a `with_retry` whose attempts raised before they stored anything.

        Without them it starts afresh, and the fixed code is free to put its operations there.
        A context with no children has no such waits either.
        """
        if all(child.role == "backoff" for child in context.children):
            return context.children
        return []

    def _stale_async_records(self, context: HistoryNode) -> list[HistoryNode]:
        """Return the records of asyncio's timeouts and order that a reopened context must forget.

        Every timeout goes, so that the code sets it anew. A marker of the order of events goes if
        it was stored after the last operation that is kept, since then nothing depends on it.
        """
        if not any(child.subtype in Kinds.HIDDEN for child in context.children):
            return []
        positions = {id: position for position, id in enumerate(context.execution.operations)}
        last_kept = 0
        for node in context.walk():
            is_kept = node not in self._removed and node.subtype not in Kinds.HIDDEN
            if is_kept and node.execution is context.execution:
                last_kept = max(last_kept, positions.get(node.id, 0))

        stale = []
        for child in context.children:
            is_late_marker = (
                child.subtype == Kinds.ORDER.subtype and positions[child.id] > last_kept
            )
            if is_late_marker or child.subtype == Kinds.TIMEOUT.subtype:
                stale.append(child)
        return stale

    def _write_node(self, node: HistoryNode) -> None:
        if self._history.root_of(node.execution) in self._removed:
            # Nothing leads to this execution any longer, so its records stay as they are.
            return
        if node.type == "EXECUTION":
            if self._runs_again(node):
                self._details[node.execution]["Held"] = node.execution.is_part
        elif node in self._removed:
            self._write_removal(node)
        elif node.has_record and (node in self._changed or self._is_open_map(node)):
            self._write_reopening(node)

    def _is_open_map(self, node: HistoryNode) -> bool:
        """Return whether a node is an unfinished map in an execution that the retry reopens."""
        if not (node.is_open and _is_map(node)):
            return False
        return self._runs_again(self._history.root_of(node.execution))

    def _write_removal(self, node: HistoryNode) -> None:
        if node.has_record:
            self._details[node.execution]["Removed"].append(node.id)
        if _needs_new_key(node):
            self._details[node.execution]["Rerun"].append(node.id)
        callee = node.execution.callees.get(node.id)
        if callee is not None and callee.status == RunStatus.RUNNING:
            self._superseded.append(callee)

    def _write_reopening(self, node: HistoryNode) -> None:
        details = self._details[node.execution]
        if node.subtype == Kinds.PART.subtype:
            details["Ready"][node.id] = {}
        elif node.role == "chunk":
            details["Carried"][node.id] = self._kept_outcomes(node)
        elif _is_map(node):
            details["Ready"][node.id] = {"Digests": self._kept_digests(node)}
        else:
            details["Reopened"].append(node.id)

    def _kept_outcomes(self, chunk: HistoryNode) -> str:
        """Return a chunk's stored result, without the outcomes of the items that run again."""
        stored = Outcomes.read(chunk.record.result, self._history.get_text)
        assert stored is not None
        kept_indexes = {item.indexes.start for item in chunk.children if item not in self._removed}
        outcomes: list[Outcome | None] = []
        for index, outcome in zip(chunk.indexes, stored.items or (), strict=True):
            if index in kept_indexes:
                outcomes.append(outcome)
            else:
                outcomes.append(None)
        return Outcomes.of(outcomes).write()

    def _kept_digests(self, batch: HistoryNode) -> str:
        """Return a map's item digests, with dashes for each item of which nothing stays stored."""
        stored_indexes = self._stored_indexes(batch)
        kept = []
        for index, digest in enumerate(split_digests(batch.facts["Digests"]), batch.first_index):
            if index in stored_indexes:
                kept.append(digest)
            else:
                kept.append(BLANK_DIGEST)
        return "".join(kept)

    def _stored_indexes(self, batch: HistoryNode) -> set[int]:
        """Return the indexes of a map's items for which anything stays stored after the retry."""
        indexes: set[int] = set()
        pending = list(batch.children)
        while pending:
            node = pending.pop()
            if node in self._removed or node.role == "internal":
                continue
            if node.subtype == Kinds.PART.subtype and node not in self._changed:
                # The part keeps its event, which holds all its items.
                indexes.update(node.indexes)
            elif node.holds_items:
                pending.extend(node.children)
            else:
                has_stored_outcome = not node.is_open and not node.is_flat_branch
                if has_stored_outcome or not self._removed.issuperset(node.children):
                    indexes.update(node.indexes)
        return indexes


def _is_map(node: HistoryNode) -> bool:
    """Return whether a node is a map that stored digests of its items."""
    return "Digest" in node.facts


def _needs_new_key(node: HistoryNode) -> bool:
    """Return whether a removed node is a step that succeeded, or an invoke with one inside."""
    if node.type == "CONTEXT":
        return False
    if node.subtype == Kinds.SPAWN.subtype:
        # Even one that never ended may have started its run, with the input that it had then.
        return not node.has_failed
    if node.type == "STEP" and node.role == "chunk":
        # A chunk's id is also an item's, and each item is judged by its own node.
        return False
    return any(
        inner.type == "STEP" and inner.status == "SUCCEEDED" and inner.role != "chunk"
        for inner in node.walk()
    )
