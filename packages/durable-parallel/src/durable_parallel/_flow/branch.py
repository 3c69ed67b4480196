"""A flow's node as a kind of branch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from durable_core import Serde
from durable_core.extend.operations import ContextSlot, Outcome, Scope, Strand, Update, bind
from durable_parallel._branches.nested import ContextBranch
from durable_parallel._flow.results import NodeContext
from durable_parallel._tasks.task import Closing, Supervisor, Task


class NodeItem(NamedTuple):
    fn: Callable[..., Any]
    serde: Serde[Any] | None
    dependency_serdes: Mapping[str, Serde[Any] | None]
    flow_id: str


class NodeBrief(NamedTuple):
    matched: Mapping[str, Outcome | None]
    """The dependencies that it may see. A skipped one has None."""
    must_wait: bool
    """Whether it would act on something that a crash could change: a choice, or a pure step."""


class NodeBranch(ContextBranch[NodeBrief]):
    def release(self, brief: NodeBrief, choice: Sequence[Update]) -> None:
        """Its condition holds. `choice` records by which side of a `|`, if that is not stored."""
        self._brief = brief
        self._choice = choice

    def begin(self) -> tuple[Sequence[Update], Task[NodeBrief]]:
        choice, self._choice = self._choice, ()
        opening, task = self._open(self._brief)
        return [*choice, *opening], task


def run_node(
    strand: Strand, task: Task[NodeBrief], item: NodeItem, supervisor: Supervisor | None
) -> Closing:
    if task.brief.must_wait:
        strand.commit()
    slot = ContextSlot(strand, task.identity, task.record)

    def body(scope: Scope) -> Any:
        node = NodeContext(scope, slot, item.flow_id, task.brief.matched, item.dependency_serdes)
        return bind(item.fn, extra=node)()

    outcome, _ = slot.run_body(body, item.serde)
    return slot.closing(outcome), outcome
