"""A flow's definition: building it, checking it and drawing it."""

import graphlib
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from durable_core import Serde
from durable_core.extend.operations import require_callable
from durable_parallel._flow.handles import (
    ALWAYS,
    Condition,
    Edge,
    FlowDefinitionError,
    Group,
    Node,
    Output,
    edges,
    join,
    walk,
)
from durable_parallel._flow.results import AsyncNodeContext, FlowResult, NodeContext

T = TypeVar("T")

_COLOURS = {"SUCCEEDED": "#c8e6c9", "FAILED": "#ffcdd2", "SKIPPED": "#eeeeee"}


@dataclass
class Definition:
    """One node, as the user has defined it."""

    name: str
    fn: Callable[..., Any]
    serde: Serde[Any] | None
    condition: Group


class Graph:
    """The nodes of a `Flow`, with the methods that are not part of its public interface."""

    def __init__(self) -> None:
        self.id = os.urandom(8).hex()
        self.definitions: dict[Node[Any], Definition] = {}
        self._is_frozen = False

    def add_condition(self, node: Node[Any], condition: Condition) -> None:
        self.check_not_frozen(node.name)
        definition = self.definitions[node]
        definition.condition = join(definition.condition, condition, is_any=False)

    def check_not_frozen(self, name: str) -> None:
        if self._is_frozen:
            raise FlowDefinitionError(
                f"The flow is frozen because it has been run, so {name!r} cannot be added or "
                "changed. Build a new Flow."
            )

    def check_member(self, node: Node[Any], role: str) -> None:
        if node not in self.definitions:
            raise FlowDefinitionError(f"{role} {node.name!r}, which belongs to another Flow.")

    def freeze(self, outputs: Sequence[Output]) -> list[Definition]:
        """Check the whole graph, and return the nodes that the outputs need, in their order."""
        self._is_frozen = True
        self._check_names()
        needs = {node: self._dependencies(node) for node in self.definitions}
        try:
            graphlib.TopologicalSorter(needs).prepare()
        except graphlib.CycleError as error:
            cycle = " -> ".join(node.name for node in error.args[1])
            raise FlowDefinitionError(f"The flow has a cycle: {cycle}.") from None
        for output in outputs:
            self.check_member(output.node, "The outputs select")
        needed: set[Node[Any]] = set()
        stack = [output.node for output in outputs]
        while stack:
            node = stack.pop()
            if node not in needed:
                needed.add(node)
                stack += needs[node]
        return [definition for node, definition in self.definitions.items() if node in needed]

    def _check_names(self) -> None:
        for name, count in Counter(node.name for node in self.definitions).items():
            if not isinstance(name, str) or not name.strip():
                raise FlowDefinitionError(f"A node's name must be text, and not blank: {name!r}")
            if count > 1:
                raise FlowDefinitionError(f"The flow has duplicate nodes named {name!r}.")

    def _dependencies(self, node: Node[Any]) -> list[Node[Any]]:
        mentions = Counter(edge.node for edge in edges(self.definitions[node].condition))
        for other, count in mentions.items():
            self.check_member(other, f"The node {node.name!r} depends on")
            if other is node:
                raise FlowDefinitionError(f"The node {node.name!r} depends on itself.")
            if count > 1:
                raise FlowDefinitionError(
                    f"The node {node.name!r} has a duplicate dependency on {other.name!r}. "
                    "Name each dependency once; completed() matches every status."
                )
        return list(mentions)


class Flow:
    """A graph of functions, called nodes, with conditions that say when each may start.

    Add nodes with `node`, and run the graph with `flow`. Defining it runs nothing. Once it has been
    passed to `flow`, it can no longer be changed.
    """

    def __init__(self) -> None:
        self._graph = Graph()
        self.__durable__ = self._graph

    @overload
    def node(
        self,
        name: str,
        fn: Callable[[], Awaitable[T]],
        *,
        after: Condition | None = ...,
        serde: Serde[T] | None = ...,
    ) -> Node[T]: ...
    @overload
    def node(
        self,
        name: str,
        fn: Callable[[], T],
        *,
        after: Condition | None = ...,
        serde: Serde[T] | None = ...,
    ) -> Node[T]: ...
    @overload
    def node(
        self,
        name: str,
        fn: Callable[[NodeContext], T],
        *,
        after: Condition | None = ...,
        serde: Serde[T] | None = ...,
    ) -> Node[T]: ...
    @overload
    def node(
        self,
        name: str,
        fn: Callable[[AsyncNodeContext], Awaitable[T]],
        *,
        after: Condition | None = ...,
        serde: Serde[T] | None = ...,
    ) -> Node[T]: ...
    def node(
        self,
        name: str,
        fn: Callable[..., Any],
        *,
        after: Condition | None = None,
        serde: Serde[Any] | None = None,
    ) -> Node[Any]:
        """Add a node to the graph.

        Args:
            name: The name of the node, which must be unique in this flow.
            fn: The node's function. It takes no argument, or a `NodeContext`. Like a handler,
                it is replayed, so its effects belong in steps.
            after: The node starts once this condition holds, and is skipped if it never can.
                By default the node starts at once.
            serde: How the node's value is stored.

        Returns:
            A handle, for use in conditions and outputs, and for looking up the node's result.

        Raises:
            FlowDefinitionError: If the flow has already been run.
            TypeError: If `fn` is not callable, or `after` is neither a node nor a condition.
        """
        self._graph.check_not_frozen(name)
        require_callable(fn, "A node")
        condition = ALWAYS if after is None else join(after, is_any=False)
        if isinstance(name, str):
            name = str.__str__(name)  # An enum's member would be shown by its Python name.
        node: Node[Any] = Node(name, self._graph.id, self._graph.add_condition)
        self._graph.definitions[node] = Definition(name, fn, serde, condition)
        return node

    def to_mermaid(self, result: FlowResult | None = None) -> str:
        """Return the graph as the text of a Mermaid flowchart.

        An edge that is one side of a `|` is dotted.

        Args:
            result: The result of running this flow. If given, each node shows its status.

        Raises:
            FlowDefinitionError: If a node depends on a node of another flow.
        """
        ids = {node: f"n{index}" for index, node in enumerate(self._graph.definitions)}
        lines = ["flowchart TD"]
        for node, id in ids.items():
            label = _escaped(node.name)
            if result:
                status = result.result(node).status
                lines.append(f'    {id}["{label}<br>{status}"]:::{status.lower()}')
            else:
                lines.append(f'    {id}["{label}"]')
        for node, definition in self._graph.definitions.items():
            optional: set[Edge | Group] = set()
            for part, group in walk(definition.condition):
                if group is not None and (group.is_any or group in optional):
                    optional.add(part)
                if isinstance(part, Edge):
                    self._graph.check_member(part.node, f"The node {node.name!r} depends on")
                    arrow = "-.->" if part in optional else "-->"
                    label = "" if part.wanted == "succeeded" else f"|{part.wanted}|"
                    lines.append(f"    {ids[part.node]} {arrow}{label} {ids[node]}")
        if result:
            for name, colour in _COLOURS.items():
                lines.append(f"    classDef {name.lower()} fill:{colour},color:#000")
        return "\n".join(lines)


def _escaped(name: str) -> str:
    """Return a name with Mermaid's entity codes in place of any special characters."""
    escaped = []
    for character in name:
        if character.isalnum() or character in " -_.":
            escaped.append(character)
        else:
            escaped.append(f"#{ord(character)};")
    return "".join(escaped)
