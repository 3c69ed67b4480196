"""What a flow returns, and what a node can see of the nodes before it."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Any, Generic, TypeVar, cast

from durable_core import Context, DurableError, Serde
from durable_core.extend.operations import ContextSlot, Outcome, Scope, needs_fetching, sum_up
from durable_parallel._asyncio.context import AsyncContext
from durable_parallel._flow.handles import Node
from durable_parallel._values.results import Deferred, defer

T = TypeVar("T")


class NodeStatus(StrEnum):
    """How a node of a flow ended."""

    SUCCEEDED = "SUCCEEDED"
    """The node's function returned."""
    FAILED = "FAILED"
    """The node's function raised."""
    SKIPPED = "SKIPPED"
    """The node did not run, because its condition could not hold or no output needed it."""


@dataclass(frozen=True)
class NodeResult(Deferred, Generic[T]):
    """The outcome of one node of a flow.

    Attributes:
        status: Whether the node succeeded, failed or was skipped.
        value: What the node returned, or None if it did not succeed.
        error: The node's error, or None if it did not fail.
    """

    status: NodeStatus
    value: T | None = None
    error: DurableError | None = None


# The class's default of None would hide a deferred value, since `__getattr__` would not be called.
delattr(NodeResult, "value")


class FlowError(DurableError):
    """A node failed and nothing handled its failure, or a node whose value was needed has none."""

    result: "FlowResult | None" = None
    """The whole result, when `flow` itself raised this."""


def status_of(outcome: Outcome | None) -> NodeStatus:
    """Return the status of a node that has this outcome. A skipped node has None."""
    if outcome is None:
        return NodeStatus.SKIPPED
    return NodeStatus.SUCCEEDED if outcome.error is None else NodeStatus.FAILED


def node_result(
    slot: ContextSlot, outcome: Outcome | None, serde: Serde[T] | None
) -> NodeResult[T]:
    """Decode a node's outcome. A value that is stored as a blob is fetched when it is read."""
    if outcome is None:
        return NodeResult(NodeStatus.SKIPPED)
    if outcome.error is not None:
        return NodeResult(NodeStatus.FAILED, error=slot.error(outcome.error))
    if needs_fetching(outcome.text):
        empty: NodeResult[T] = NodeResult(NodeStatus.SUCCEEDED)
        return defer(empty, "value", partial(slot.decode, serde, outcome.text))
    return NodeResult(NodeStatus.SUCCEEDED, slot.decode(serde, outcome.text))


class _Lookups:
    """The shortcuts that `FlowResult` and the contexts of nodes build on their `result` method."""

    def result(self, node: Node[T]) -> NodeResult[T]:
        raise NotImplementedError

    def value(self, node: Node[T]) -> T:
        """Return the value that a node returned.

        Args:
            node: The handle that `Flow.node` returned.

        Raises:
            FlowError: If the node failed or was skipped.
            LookupError: If `result` cannot find the node.
        """
        result = self.result(node)
        if result.status == NodeStatus.SUCCEEDED:
            return cast(T, result.value)
        why = result.error or "it was skipped"
        message = f"The node {node.name!r} has no value: {why}"
        raise sum_up(FlowError, message, [result.error] if result.error else [])

    def error(self, node: Node[Any]) -> DurableError | None:
        """Return a node's error, or None if it did not fail.

        Args:
            node: The handle that `Flow.node` returned.

        Raises:
            LookupError: If `result` cannot find the node.
        """
        return self.result(node).error


@dataclass(frozen=True)
class FlowResult(_Lookups):
    """What `flow` returns: the selected outputs, and the outcome of every node.

    Attributes:
        nodes: The `NodeResult` of each node, by the node's name.
        outputs: One value for each entry of `flow`'s `outputs` argument, in the same order.
    """

    nodes: Mapping[str, NodeResult[Any]]
    outputs: list[Any]

    def result(self, node: Node[T]) -> NodeResult[T]:
        """Return the outcome of a node.

        Args:
            node: The handle that `Flow.node` returned.

        Raises:
            LookupError: If the flow has no node of that name.
        """
        if node.name not in self.nodes:
            raise LookupError(f"This flow has no node {node.name!r}.")
        return self.nodes[node.name]


class _Dependencies(_Lookups):
    """The lookups that a node's context adds, whether it is plain or async.

    Each lookup decodes afresh, so no consumer sees another's changes.
    """

    _slot: ContextSlot
    _flow_id: str
    _matched: Mapping[str, Outcome | None]
    _serdes: Mapping[str, Serde[Any] | None]

    def result(self, node: Node[T]) -> NodeResult[T]:
        """Return the outcome of a node that this node depends on.

        Args:
            node: The handle that `Flow.node` returned.

        Raises:
            LookupError: If this node's condition did not match `node`. See `matched`.
        """
        if not self.matched(node):
            raise LookupError(
                f"{self._slot.identity.path} cannot see {node.name!r}. A node sees only the "
                f"dependencies that its condition matched: {list(self._matched)}."
            )
        return node_result(self._slot, self._matched[node.name], self._serdes[node.name])

    def matched(self, node: Node[Any]) -> bool:
        """Return whether `node` is one of the dependencies that made this node's condition hold.

        A node that runs after `a | b` uses this to learn which of the two it may read.

        Args:
            node: The handle that `Flow.node` returned.
        """
        return node.name in self._matched and node.__durable__ == self._flow_id


class NodeContext(_Dependencies, Context):
    """The context that a node's function gets.

    It has every operation of `Context`, and can also read the results of the node's dependencies.
    """

    def __init__(
        self,
        scope: Scope,
        flow_id: str,
        matched: Mapping[str, Outcome | None],
        serdes: Mapping[str, Serde[Any] | None],
    ) -> None:
        super().__init__(scope)
        self._slot = ContextSlot(scope.routine, scope.identity)
        self._flow_id = flow_id
        self._matched = matched
        self._serdes = serdes


class AsyncNodeContext(_Dependencies, AsyncContext, twin_of=NodeContext):
    """The context that an async node's function gets.

    It has every operation of `AsyncContext`, and can also read the results of the node's
    dependencies. Those lookups are not awaited.
    """
