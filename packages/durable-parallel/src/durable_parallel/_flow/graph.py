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
    name: str
    fn: Callable[..., Any]
    serde: Serde[Any] | None
    condition: Group


class Graph:
    """The SDK's own side of a flow."""

    def __init__(self) -> None:
        self.id = os.urandom(8).hex()
        self.definitions: dict[Node[Any], Definition] = {}
        self._is_frozen = False

    def add_condition(self, node: Node[Any], condition: Condition) -> None:
        self.check_open(node.name)
        definition = self.definitions[node]
        definition.condition = join(definition.condition, condition, is_any=False)

    def check_open(self, name: str) -> None:
        if self._is_frozen:
            raise FlowDefinitionError(
                f"The flow is frozen because it has been run, so {name!r} cannot be added or "
                "changed. Build a new Flow."
            )

    def check_own(self, node: Node[Any], role: str) -> None:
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
            self.check_own(output.node, "The outputs select")
        needed: set[Node[Any]] = set()
        stack = [output.node for output in outputs]
        while stack:
            if (node := stack.pop()) not in needed:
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
        found = Counter(edge.node for edge in edges(self.definitions[node].condition))
        for other, count in found.items():
            self.check_own(other, f"The node {node.name!r} depends on")
            if other is node:
                raise FlowDefinitionError(f"The node {node.name!r} depends on itself.")
            if count > 1:
                raise FlowDefinitionError(
                    f"The node {node.name!r} has a duplicate dependency on {other.name!r}. "
                    "Name each dependency once; completed() matches every status."
                )
        return list(found)


class Flow:
    """A graph of nodes. Defining it runs nothing; `flow` checks it, freezes it and runs it."""

    def __init__(self) -> None:
        self._graph = self.__durable__ = Graph()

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
        """Add a node that runs `fn([node])` once `after` holds, or is skipped if it never can."""
        self._graph.check_open(name)
        require_callable(fn, "A node")
        condition = ALWAYS if after is None else join(after, is_any=False)
        if isinstance(name, str):
            name = str.__str__(name)  # an enum's member would be shown by its Python name
        node: Node[Any] = Node(name, self._graph.id, self._graph.add_condition)
        self._graph.definitions[node] = Definition(name, fn, serde, condition)
        return node

    def to_mermaid(self, result: FlowResult | None = None) -> str:
        """The graph as a Mermaid flowchart, with each node's status if given a result.

        An edge that is one side of a `|` is dotted.
        """
        ids = {node: f"n{index}" for index, node in enumerate(self._graph.definitions)}
        lines = ["flowchart TD"]
        for node, id in ids.items():
            status = result.result(node).status if result else None
            label = _escaped(node.name) + (f"<br>{status}" if status else "")
            lines.append(f'    {id}["{label}"]' + (f":::{status.lower()}" if status else ""))
        for node, definition in self._graph.definitions.items():
            optional: set[Edge | Group] = set()
            for part, group in walk(definition.condition):
                if group is not None and (group.is_any or group in optional):
                    optional.add(part)
                if isinstance(part, Edge):
                    self._graph.check_own(part.node, f"The node {node.name!r} depends on")
                    arrow = "-.->" if part in optional else "-->"
                    label = "" if part.wanted == "succeeded" else f"|{part.wanted}|"
                    lines.append(f"    {ids[part.node]} {arrow}{label} {ids[node]}")
        for name, colour in _COLOURS.items() if result else ():
            lines.append(f"    classDef {name.lower()} fill:{colour},color:#000")
        return "\n".join(lines)


def _escaped(name: str) -> str:
    return "".join(each if each.isalnum() or each in " -_." else f"#{ord(each)};" for each in name)
