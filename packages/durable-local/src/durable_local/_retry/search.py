"""Finds the failures that a retry reopens, and all that may have seen them."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from functools import cached_property
from typing import Any

from durable_core.extend.hosts import Facts, Kinds
from durable_core.limits import ALL_SEEN
from durable_local._retry.history import History, Node

_ASKS_OUTSIDE = (Kinds.CALLBACK.subtype, Kinds.WAIT_FOR_CALLBACK.subtype, Kinds.RECEIVE.subtype)


class Search:
    def __init__(self, history: History, within: Container[Node] | None) -> None:
        """Only the contexts `within` are searched for failures. None stands for all."""
        self.history = history
        self.chosen: dict[Node, None] = {}
        """The failures, or the operations that were asked for."""
        self.removed: set[Node] = set()
        self.changed: dict[Node, int] = {}
        """Those whose outcome may change, each with the first of its items that may."""
        self.blocks: defaultdict[tuple[int, str], list[Node]] = defaultdict(list)
        """The members and undo steps of each compensating block."""
        for node in history.root.walk():
            for key in self.blocks_of(node):
                self.blocks[key].append(node)
        self._within = within
        self._followed: set[Node] = set()
        self._searched: set[Node] = set()
        self._unsearched: list[Node] = []
        self._escaped: list[tuple[Node, Facts]] = []

    @staticmethod
    def blocks_of(node: Node) -> list[tuple[int, str]]:
        keys = (*node.facts.get("Blocks", ()), node.facts.get("Undoes"))
        return [(node.execution.index, key) for key in keys if key]

    def undo_steps(self, block: tuple[int, str]) -> list[Node]:
        return [each for each in self.blocks[block] if each.facts.get("Undoes") == block[1]]

    @cached_property
    def undone(self) -> set[tuple[int, str]]:
        return {block for block in self.blocks if self.undo_steps(block)}

    def covers(self, node: Node) -> bool:
        """Whether it lies where failures are searched for."""
        return self._within is None or node in self._within

    def has_followed(self, node: Node) -> bool:
        """Whether it is taken out since it may have seen another's outcome."""
        return not self._followed.isdisjoint((node, *node.ancestors()))

    def reopen_what_ended(self, root: Node) -> None:
        self._unsearched.append(root)
        self._finish()

    def reopen_every_failure(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.has_failed and node.role != "internal" and node.subtype not in _ASKS_OUTSIDE:
                self._retry(node)
        self._finish()

    def restart(self, node: Node) -> None:
        self.chosen[node] = None
        self._spread(node, is_removed=True)

    def _finish(self) -> None:
        while self._unsearched:
            while self._unsearched:
                self._search(self._unsearched.pop())
            # The error that ended a task was put up with, if whoever awaited it has gone on.
            escaped, self._escaped = self._escaped, []
            for context, task in escaped:
                last = (self.history.records.get((context.execution, id)) for id in task["After"])
                if any(each and self._is_followed(each, but=self.removed) for each in last):
                    self._escaped.append((context, task))
                else:
                    self._blame(context, task["Causes"])

    def _search(self, node: Node) -> None:
        """Its code will run again, so look for what it had failed by."""
        if node in self._searched or node in self.removed or not self.covers(node):
            return
        self._searched.add(node)
        self._blame(node, node.facts.get("Causes", ()))
        self._escaped += [(node, task) for task in node.facts.get("Escaped", ())]
        for child in node.children:
            if child.is_open:
                self._unsearched.append(child)
            elif child.role == "internal":
                if child.has_failed:  # its workers' deaths count from nothing again
                    self._spread(child, is_removed=True)
            elif node.status != "SUCCEEDED":  # or it has dealt with its failures
                self._retry_if_unanswered(child)

    def _retry_if_unanswered(self, node: Node) -> None:
        """A failure that no operation follows may be what made the code raise."""
        if "Undoes" in node.facts and not self._is_followed(node):
            self.restart(node)
        elif self.undone.intersection(self.blocks_of(node)):
            pass  # the undo steps are its answer
        elif node.subtype == Kinds.FLOW.subtype and node in self.changed:
            pass  # its error has named every node that no route handles
        elif node.role == "window":
            self._retry(node, max((count for _, count in node.followers), default=0))
        elif not self._is_followed(node):
            self._retry(node)

    def _is_followed(self, node: Node, but: Container[Node] = ()) -> bool:
        return any(count == ALL_SEEN and each not in but for each, count in node.followers)

    def _blame(self, context: Node, origins: Sequence[Any]) -> None:
        for origin in sorted(origins, key=lambda each: each[1:2] in ([None], (None,))):
            if isinstance(origin, str):
                node, first = self._failed_by_path.get((context.caller, origin)), 0
            else:
                node, first = self.history.records.get((context.execution, origin[0])), origin[1]
            if node and first is not None:
                self._retry(node, first)
            elif node and node not in self.removed:  # it ran as the error passed through
                self.restart(node)

    @cached_property
    def _failed_by_path(self) -> dict[tuple[Node | None, str], Node]:
        """The last of each path."""
        nodes = self.history.root.walk()
        return {(each.caller, each.path): each for each in nodes if each.path and each.has_failure}

    def _retry(self, node: Node, first: int = 0) -> None:
        """Reopen a failure or, from the `first` on, those of the items that it holds."""
        if node.has_failed and node.subtype == Kinds.RECEIVE.subtype:  # with a new timeout
            self.restart(node)
        elif node.has_failed and (node.children or node.type == "CONTEXT"):
            self.chosen[node] = None
            self._spread(node, is_removed=False)
        elif node.has_failed:
            self.restart(node)
        elif node.holds_items:
            lowest = first + node.facts.get("FirstIndex", 0) if node.role == "window" else first
            for child in node.children:
                is_meant = not child.indexes or child.indexes.stop > lowest
                if is_meant and child.has_failure and not self._is_followed(child):
                    self._retry(child, lowest)

    def _spread(self, start: Node, is_removed: bool) -> None:
        """Its outcome changes, and so does that of all around it. All that saw one is removed."""
        waiting = [(start, start.indexes.start, is_removed)]
        while waiting:
            node, index, is_removed = waiting.pop()
            if is_removed and node not in self.removed:
                self.removed.update(node.walk())
            if self.changed.get(node, ALL_SEEN) <= index:
                continue
            self.changed[node] = index
            self._unsearched.append(node)
            unchanged = 0
            if node.role == "window":  # a stream yields its results one by one
                unchanged = max(0, index - node.facts.get("FirstIndex", 0))
            followers = [each for each, count in node.followers if count > unchanged]
            while followers:
                if (follower := followers.pop()) not in self._followed:
                    self._followed.add(follower)
                    waiting.append((follower, follower.indexes.start, True))
                    followers += [each for each, _ in follower.followers]
            if node.parent:
                is_own = node.role != "chunk"
                waiting.append((node.parent, node.indexes.start if is_own else index, False))
