"""Handles on a flow's nodes, and the conditions and outputs that are made from them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Literal, NoReturn, Self, TypeVar

T_co = TypeVar("T_co", covariant=True)

Wanted = Literal["succeeded", "failed", "completed"]


class FlowDefinitionError(ValueError):
    """The graph cannot be run as it is defined."""


class Condition:
    """When a node may start. Combine conditions with `&` and `|`."""

    def __and__(self, other: Condition) -> Condition:
        return join(self, other, is_any=False) if isinstance(other, Condition) else NotImplemented

    def __or__(self, other: Condition) -> Condition:
        return join(self, other, is_any=True) if isinstance(other, Condition) else NotImplemented

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "A flow condition is not true or false yet. Combine conditions with & and |, "
            "not with `and` and `or`."
        )


@dataclass(frozen=True, eq=False)
class Edge(Condition):
    node: Node[Any]
    wanted: Wanted


@dataclass(frozen=True, eq=False)
class Group(Condition):
    parts: tuple[Edge | Group, ...]
    is_any: bool


ALWAYS = Group((), is_any=False)


class Node(Condition, Generic[T_co]):
    """A handle on a node. As a condition it means `succeeded()`; as an output, its value."""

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
        return Edge(self, "succeeded")

    def failed(self) -> Condition:
        """Holds if the node fails. A node that runs on it handles that failure."""
        return Edge(self, "failed")

    def completed(self) -> Condition:
        """Holds once the node has succeeded, failed or been skipped. It handles no failure."""
        return Edge(self, "completed")

    def depends_on(self, condition: Condition) -> Self:
        """Add a condition, as `after` does."""
        if self._add_condition is None:
            raise FlowDefinitionError(f"The flow is frozen, so {self.name!r} cannot change.")
        self._add_condition(self, condition)
        return self

    def as_error(self) -> Output:
        """Select its error, or None, as an output. That handles its failure."""
        return Output(self, "error")

    def as_result(self) -> Output:
        """Select its whole `NodeResult` as an output. That handles its failure."""
        return Output(self, "result")

    def __reduce__(self) -> tuple[Any, ...]:
        return Node, (self.name, self.__durable__)  # a function that closes over it needs no graph

    def __repr__(self) -> str:
        return f"Node({self.name!r})"


@dataclass(frozen=True, eq=False)
class Output:
    node: Node[Any]
    projection: Literal["value", "error", "result"]


def as_expression(condition: object) -> Edge | Group:
    if isinstance(condition, Node):
        return Edge(condition, "succeeded")
    if isinstance(condition, Edge | Group):
        return condition
    raise TypeError(f"A node depends on a node or a condition, not on {condition!r}.")


def join(*conditions: object, is_any: bool) -> Group:
    """Like groups are flattened, so that a long chain of `&` or `|` is not deep."""
    parts: tuple[Edge | Group, ...] = ()
    for each in map(as_expression, conditions):
        parts += each.parts if isinstance(each, Group) and each.is_any == is_any else (each,)
    return Group(parts, is_any)


def walk(condition: Edge | Group) -> Iterator[tuple[Edge | Group, Group | None]]:
    """Every part with the group that holds it, in the order of the expression."""
    stack: list[tuple[Edge | Group, Group | None]] = [(condition, None)]
    while stack:
        part, _ = entry = stack.pop()
        yield entry
        if isinstance(part, Group):
            stack += ((inner, part) for inner in reversed(part.parts))


def edges(condition: Edge | Group) -> list[Edge]:
    return [part for part, _ in walk(condition) if isinstance(part, Edge)]
