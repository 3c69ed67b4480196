"""Handles on a flow's nodes, and the conditions and outputs that are made from them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Literal, NoReturn, Self, TypeVar

T_co = TypeVar("T_co", covariant=True)

Wanted = Literal["succeeded", "failed", "completed"]


class FlowDefinitionError(ValueError):
    """A flow cannot run as it is defined, for example because it has a cycle."""


class Condition:
    """A rule that says when a node may start.

    Get one from `Node.succeeded`, `Node.failed` or `Node.completed`. `a & b` holds when both do,
    and `a | b` when either does. Python's `and` and `or` raise `TypeError`.
    """

    def __and__(self, other: Condition) -> Condition:
        if not isinstance(other, Condition):
            return NotImplemented
        return join(self, other, is_any=False)

    def __or__(self, other: Condition) -> Condition:
        if not isinstance(other, Condition):
            return NotImplemented
        return join(self, other, is_any=True)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "A flow condition is not true or false yet. Combine conditions with & and |, "
            "not with `and` and `or`."
        )


@dataclass(frozen=True, eq=False)
class Edge(Condition):
    """The condition that one node ends with the wanted status."""

    node: Node[Any]
    wanted: Wanted


@dataclass(frozen=True, eq=False)
class Group(Condition):
    """Conditions joined by `|` if `is_any` is true, and otherwise by `&`."""

    parts: tuple[Edge | Group, ...]
    is_any: bool


ALWAYS = Group((), is_any=False)


class Node(Condition, Generic[T_co]):
    """A handle on one node of a flow, as `Flow.node` returns it.

    Used as a condition, it means `node.succeeded()`. Used as an output, it selects the node's
    value.

    Attributes:
        name: The name of the node.
    """

    def __init__(
        self,
        name: str,
        flow_id: str,
        add_condition: Callable[[Node[Any], Condition], None] | None = None,
    ) -> None:
        self.name = name
        self.__durable__ = flow_id
        self._add_condition = add_condition

    def succeeded(self) -> Condition:
        """Return the condition that this node succeeds."""
        return Edge(self, "succeeded")

    def failed(self) -> Condition:
        """Return the condition that this node fails.

        If a node with this condition runs, the failure counts as handled, so `flow` does not
        raise it.
        """
        return Edge(self, "failed")

    def completed(self) -> Condition:
        """Return the condition that this node succeeds, fails or is skipped.

        Unlike `failed`, it does not make a failure count as handled.
        """
        return Edge(self, "completed")

    def depends_on(self, condition: Condition) -> Self:
        """Add a condition that must hold, besides any earlier ones, before this node starts.

        Args:
            condition: A node or a condition, as for the `after` argument of `Flow.node`.

        Returns:
            This node.

        Raises:
            FlowDefinitionError: If the flow has already been run.
            TypeError: If `condition` is neither a node nor a condition.
        """
        if self._add_condition is None:
            raise FlowDefinitionError(f"The flow is frozen, so {self.name!r} cannot change.")
        self._add_condition(self, condition)
        return self

    def as_error(self) -> Output:
        """Return an output that selects this node's error, or None if it did not fail.

        A failure of the node then counts as handled, so `flow` does not raise it.
        """
        return Output(self, "error")

    def as_result(self) -> Output:
        """Return an output that selects this node's whole `NodeResult`.

        A failure of the node then counts as handled, so `flow` does not raise it.
        """
        return Output(self, "result")

    def __reduce__(self) -> tuple[Any, ...]:
        # A function that refers to a node can then go to a worker without the whole graph.
        return Node, (self.name, self.__durable__)

    def __repr__(self) -> str:
        return f"Node({self.name!r})"


@dataclass(frozen=True, eq=False)
class Output:
    """An entry for the `outputs` of `flow`. Get one from `Node.as_error` or `Node.as_result`.

    Attributes:
        node: The node whose outcome is selected.
        projection: Whether its value, its error or its whole `NodeResult` is selected.
    """

    node: Node[Any]
    projection: Literal["value", "error", "result"]


def as_expression(condition: object) -> Edge | Group:
    """Return a user's condition as an edge or a group. A bare node stands for its success."""
    if isinstance(condition, Node):
        return Edge(condition, "succeeded")
    if isinstance(condition, Edge | Group):
        return condition
    raise TypeError(f"A node depends on a node or a condition, not on {condition!r}.")


def join(*conditions: object, is_any: bool) -> Group:
    """Join conditions with `|` if `is_any` is true, and otherwise with `&`.

    Groups of the same kind are flattened, so that a long chain does not nest deeply.
    """
    parts: tuple[Edge | Group, ...] = ()
    for condition in conditions:
        expression = as_expression(condition)
        if isinstance(expression, Group) and expression.is_any == is_any:
            parts += expression.parts
        else:
            parts += (expression,)
    return Group(parts, is_any)


def walk(condition: Edge | Group) -> Iterator[tuple[Edge | Group, Group | None]]:
    """Yield every part of a condition with the group that holds it, from left to right."""
    stack: list[tuple[Edge | Group, Group | None]] = [(condition, None)]
    while stack:
        part, parent = stack.pop()
        yield part, parent
        if isinstance(part, Group):
            stack += ((inner, part) for inner in reversed(part.parts))


def edges(condition: Edge | Group) -> list[Edge]:
    """Return all the edges of a condition, from left to right."""
    return [part for part, _ in walk(condition) if isinstance(part, Edge)]
