"""Works out what else a retry must touch once one outcome changes.

Two rules are applied until nothing more follows:

1. If a node's outcome changes, so does its parent's. The parent is reopened.
2. Whatever saw an outcome that changes is removed, and so its own outcome changes.

In this history, the retry removes the failed step `order/pay`:

    load                 kept: it came earlier
    order                reopened, by rule 1
    +- order/reserve     kept: it began before pay did
    +- order/pay         removed
    +- order/note        removed, by rule 2: it saw pay fail
    mail                 removed, by rule 2: it saw the outcome of order

A stream's window hands out its results one at a time, so a follower may have seen only some. If
item 5 of the first window changes, a step that began after five results (items 0 to 4) is kept,
and one that began after six is removed.
"""

from collections.abc import Iterator
from typing import NamedTuple

from durable_core.extend.hosts import Kinds
from durable_core.limits import ALL_SEEN
from durable_local._retry.nodes import HistoryNode


class _Change(NamedTuple):
    """A node whose outcome may differ, from one of its items on."""

    node: HistoryNode
    from_index: int
    is_removal: bool


class Impact:
    """The nodes that a retry removes, and those whose outcomes it may change."""

    def __init__(self) -> None:
        self.removed: set[HistoryNode] = set()
        """The nodes that are taken out of the history, with all that lies inside them."""
        self.changed: dict[HistoryNode, int] = {}
        """The nodes whose outcomes may change, each with the index of the first item that may."""
        self._removed_followers: set[HistoryNode] = set()
        self._without_followers: set[HistoryNode] = set()

    def spare_followers_of(self, nodes: set[HistoryNode]) -> None:
        """Leave out rule 2 for these nodes, since what came after them cannot depend on them."""
        self._without_followers |= nodes

    def remove(self, node: HistoryNode) -> list[HistoryNode]:
        """Take a node out of the history. Return the nodes that this newly changes."""
        return self._propagate(_Change(node, node.indexes.start, is_removal=True))

    def reopen(self, node: HistoryNode) -> list[HistoryNode]:
        """Let a node run again over its children. Return the nodes that this newly changes."""
        return self._propagate(_Change(node, node.indexes.start, is_removal=False))

    def extend(self, window: HistoryNode) -> list[HistoryNode]:
        """Let a stream's window take more items. Return the nodes that this newly changes."""
        end = window.first_index + window.item_count
        return self._propagate(_Change(window, end, is_removal=False))

    def is_removed_as_follower(self, node: HistoryNode) -> bool:
        """Return whether a node, or one around it, is removed for having seen a changed outcome."""
        return not self._removed_followers.isdisjoint((node, *node.ancestors()))

    def _propagate(self, first_change: _Change) -> list[HistoryNode]:
        newly_changed = []
        pending = [first_change]
        while pending:
            change = pending.pop()
            node = change.node
            if change.is_removal and node not in self.removed:
                self.removed.update(node.walk())
                for handover in _handovers_of(node):
                    pending.append(_Change(handover, 0, is_removal=True))
            if self.changed.get(node, ALL_SEEN) <= change.from_index:
                continue  # An earlier change has had all the consequences that this one has.
            self.changed[node] = change.from_index
            newly_changed.append(node)

            for follower in self._take_followers(change):
                pending.append(_Change(follower, follower.indexes.start, is_removal=True))
            if node.parent is not None:
                pending.append(_Change(node.parent, _index_in_parent(change), is_removal=False))
        return newly_changed

    def _take_followers(self, change: _Change) -> list[HistoryNode]:
        """Return all that saw what changes, directly or not, and that no earlier call returned."""
        if change.node in self._without_followers:
            return []
        amount_unchanged = 0
        if change.node.role == "window":
            amount_unchanged = max(0, change.from_index - change.node.first_index)
        pending = [
            follower.node
            for follower in change.node.followers
            if follower.amount_seen > amount_unchanged
        ]

        found = []
        while pending:
            node = pending.pop()
            if node in self._removed_followers:
                continue
            self._removed_followers.add(node)
            found.append(node)
            # However little its followers saw of this node, they saw all that it had seen.
            pending.extend(follower.node for follower in node.followers)
        return found


def _handovers_of(node: HistoryNode) -> Iterator[HistoryNode]:
    """Yield the records that pass messages into or out of a node.

    They are not the node's children, so removing it would otherwise leave them behind.
    """
    for inner in node.walk():
        for follower in inner.followers:
            if follower.node.subtype in Kinds.HANDOVERS:
                yield follower.node


def _index_in_parent(change: _Change) -> int:
    """Return the index of the first of the parent's items that a change reaches."""
    if change.node.role == "chunk":
        # A chunk holds several of its parent's items, and the earlier ones stay as they are.
        return change.from_index
    return change.node.indexes.start
