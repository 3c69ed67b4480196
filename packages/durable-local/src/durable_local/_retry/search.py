"""Chooses the failures that a retry runs again.

A history may hold many failures, and the handler has dealt with most of them. The search starts at
the execution, and asks of each context whose code will run again why it failed. It chooses:

- the operations that the context's error came from, which its `Causes` fact lists;
- the failures in it that no operation followed, since one may have made the code raise;
- the causes of each error that ended an asyncio task, unless the code went on after that task.

Choosing a failure changes other nodes (see impact.py), and those are searched in turn.

    the execution        FAILED      Causes: order
    +- coupon            FAILED      followed by order
    +- order             FAILED      Causes: order/pay
       +- order/reserve  SUCCEEDED
       +- order/pay      FAILED

Searching the execution chooses `order`, which has children and so is reopened. It leaves `coupon`
alone, because the handler caught that failure and went on. Searching `order` then chooses
`order/pay`, which is removed. Only that step's function runs again.
"""

from collections.abc import Container, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from durable_core.extend.hosts import Facts, Kinds
from durable_core.limits import ALL_SEEN
from durable_local._retry.blocks import BlockIndex
from durable_local._retry.history import HistoryTree
from durable_local._retry.impact import Impact
from durable_local._retry.nodes import HistoryNode

_ANSWERED_FROM_OUTSIDE = (
    Kinds.CALLBACK.subtype,
    Kinds.WAIT_FOR_CALLBACK.subtype,
    Kinds.RECEIVE.subtype,
)

_Cause = Sequence[Any] | str
"""An entry of a `Causes` fact. It has one of three forms:

- `[id, index]`: the error came from this operation, or from its items from that index on.
- `[id, None]`: this operation ran while the error passed through, as one in `finally` does.
- A path: the error was stored inside a value, and knows only the path that it came from.
"""


class _FailedTask(NamedTuple):
    """An asyncio task that raised, with the facts that its context stored about it."""

    context: HistoryNode
    facts: Facts


class RetrySearch:
    """The nodes that are chosen to run again so far, and the impact of that."""

    def __init__(self, history: HistoryTree, within: Container[HistoryNode] | None) -> None:
        """Begin a search that looks for failures only in the nodes `within`.

        None stands for all nodes. With `()`, only what is passed to `restart` is chosen.
        """
        self.history = history
        self.blocks = BlockIndex(history.root)
        self.impact = Impact()
        self.chosen: dict[HistoryNode, None] = {}
        """The failures, or the operations that were asked for, as an ordered set."""
        self._within = within
        self._searched: set[HistoryNode] = set()
        self._to_search: list[HistoryNode] = []
        self._failed_tasks: list[_FailedTask] = []

    def covers(self, node: HistoryNode) -> bool:
        """Return whether a node lies where failures are searched for."""
        return self._within is None or node in self._within

    def choose_what_ended_the_run(self) -> None:
        """Choose the failures that a plain retry runs again."""
        self._to_search.append(self.history.root)
        self._search_until_done()

    def choose_every_failure(self, nodes: Iterable[HistoryNode]) -> None:
        """Choose all the failures among these nodes, even those that the handler tolerated.

        A callback that failed or timed out is left alone, since that was the outside's answer.
        """
        for node in nodes:
            if node.role == "internal" or node.subtype in _ANSWERED_FROM_OUTSIDE:
                continue
            if node.has_failed:
                self._choose_failure(node)
        self._search_until_done()

    def choose_failures(self, nodes: Iterable[HistoryNode]) -> None:
        """Choose these failures, and what made them fail, but nothing outside them."""
        inside: set[HistoryNode] = set()
        for node in nodes:
            inside.update(node.walk())
            self._choose_failure(node)
        self._within = inside
        self._search_until_done()

    def restart(self, node: HistoryNode) -> None:
        """Choose a node to run again from its start, whether or not it failed."""
        self.chosen[node] = None
        self._to_search.extend(self.impact.remove(node))

    def _reopen(self, node: HistoryNode) -> None:
        """Choose a node to run again, keeping what succeeded inside it."""
        self.chosen[node] = None
        self._to_search.extend(self.impact.reopen(node))

    def _extend(self, window: HistoryNode) -> None:
        """Reopen a window whose stream's source raised, so that it can take further items."""
        self.chosen[window] = None
        self._to_search.extend(self.impact.extend(window))

    def _search_until_done(self) -> None:
        while self._to_search:
            while self._to_search:
                self._search_context(self._to_search.pop())
            # Tasks are judged last, because the verdict depends on what has been removed.
            self._judge_failed_tasks()

    def _search_context(self, context: HistoryNode) -> None:
        """Choose what had made a context fail, now that its code is going to run again."""
        if context in self._searched or context in self.impact.removed or not self.covers(context):
            return
        self._searched.add(context)

        self._choose_causes(context, context.facts.get("Causes", ()))
        for task_facts in context.facts.get("Escaped", ()):
            self._failed_tasks.append(_FailedTask(context, task_facts))

        for child in context.children:
            if child.is_open:
                self._to_search.append(child)
            elif child.role == "internal":
                if child.has_failed:
                    # This record counts a worker's death, and a retry starts that count again.
                    self._to_search.extend(self.impact.remove(child))
            elif context.status != "SUCCEEDED":
                # A context that succeeded has dealt with the failures inside it.
                self._choose_if_unhandled(child)

    def _judge_failed_tasks(self) -> None:
        """Choose the causes of the errors that ended tasks, except where the code went on."""
        tolerated = []
        for task in self._failed_tasks:
            if self._went_on_after(task):
                # What went on may yet be removed, so the task is judged again in the next round.
                tolerated.append(task)
            else:
                self._choose_causes(task.context, task.facts["Causes"])
        self._failed_tasks = tolerated

    def _went_on_after(self, task: _FailedTask) -> bool:
        """Return whether an operation that is kept follows one of a failed task's last ones."""
        for id in task.facts["After"]:
            last = self.history.get(task.context.execution, id)
            if last is not None and _is_followed(last, ignoring=self.impact.removed):
                return True
        return False

    def _choose_if_unhandled(self, node: HistoryNode) -> None:
        """Choose the failures in a node that has ended, unless the code has reacted to them."""
        if "Undoes" in node.facts and not _is_followed(node):
            # The context ended as it undid a block, so that block must run again.
            self.restart(node)
            return
        if any(block.was_undone for block in self.blocks.blocks_of(node)):
            # The undo steps were the reaction.
            return
        if node.subtype == Kinds.FLOW.subtype and node in self.impact.changed:
            # The flow's error has already named every node that no route handles.
            return
        if node.role == "window":
            # The loop over the stream has reacted to the results that it was handed.
            yielded = max((follower.amount_seen for follower in node.followers), default=0)
            self._choose_failure(node, from_index=yielded)
            has_seen_source_fail = yielded > node.item_count
            if node.facts.get("IsCutShort") and not has_seen_source_fail:
                # Nothing has reacted to the source's error, which the loop may not have reached.
                self._extend(node)
        elif not _is_followed(node):
            self._choose_failure(node)

    def _choose_causes(self, context: HistoryNode, causes: Sequence[_Cause]) -> None:
        """Choose the operations that an error came from, and those that ran as it passed."""
        ran_meanwhile: list[HistoryNode] = []
        for cause in causes:
            from_index: Any  # It is an index, or None.
            if isinstance(cause, str):
                node = self._failures_by_path.get((context.outermost_invoke, cause))
                from_index = 0
            else:
                node = self.history.get(context.execution, cause[0])
                from_index = cause[1]
            if node is None:
                continue
            if from_index is None:
                ran_meanwhile.append(node)
            elif node.role == "window" and 0 < node.item_count <= from_index:
                # The error came after the window's last item, and so from the stream's source.
                self._extend(node)
            else:
                self._choose_failure(node, from_index)

        # These come last, since most of them have been removed by now as followers of a failure.
        for node in ran_meanwhile:
            if node not in self.impact.removed:
                self.restart(node)

    @cached_property
    def _failures_by_path(self) -> dict[tuple[HistoryNode | None, str], HistoryNode]:
        """The last node with a failure at each path, by its outermost invoke and that path."""
        failures = {}
        for node in self.history.root.walk():
            if node.path and node.has_failure:
                failures[node.outermost_invoke, node.path] = node
        return failures

    def _choose_failure(self, node: HistoryNode, from_index: int = 0) -> None:
        """Choose a node if it failed, or else the failed items that it holds from an index on."""
        if not node.has_failed:
            if node.holds_items:
                self._choose_failed_items(node, from_index)
        elif node.subtype == Kinds.RECEIVE.subtype:
            # Reopening would keep the timeout inside it, which has run out.
            self.restart(node)
        elif node.children or node.type == "CONTEXT":
            self._reopen(node)
        else:
            self.restart(node)

    def _choose_failed_items(self, holder: HistoryNode, from_index: int) -> None:
        """Choose the failed items of a batch, flow, chunk or part that nothing has followed."""
        if holder.role == "window":
            # A window counts from its own start, but its items have their indexes in the stream.
            from_index += holder.first_index
        for child in holder.children:
            if child.indexes and child.indexes.stop <= from_index:
                continue
            if child.has_failure and not _is_followed(child):
                self._choose_failure(child, from_index)


def _is_followed(node: HistoryNode, ignoring: Container[HistoryNode] = ()) -> bool:
    """Return whether any operation began after its code was handed a node's whole outcome."""
    return any(
        follower.amount_seen == ALL_SEEN and follower.node not in ignoring
        for follower in node.followers
    )
