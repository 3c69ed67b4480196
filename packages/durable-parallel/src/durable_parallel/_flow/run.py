"""Runs a flow on the scheduler, and stores its result."""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, NamedTuple, Required, TypedDict, Unpack, overload

from durable_core import Context, Serde
from durable_core.extend.operations import (
    BaseContext,
    ContextSlot,
    Facts,
    Identity,
    Kind,
    Kinds,
    Outcome,
    Outcomes,
    Provenance,
    Routine,
    Scope,
    StepSlot,
    bind,
    scope_of,
    sum_up,
)
from durable_parallel._asyncio.calls import perform
from durable_parallel._asyncio.context import AsyncContext
from durable_parallel._asyncio.futures import Started
from durable_parallel._batch.end_order import Ordering
from durable_parallel._batch.running import run_branches, run_waiting_in_place, tell_progress
from durable_parallel._batch.scheduler import Scheduler
from durable_parallel._batch.winding_up import raise_if_cancelled, winding_up_for
from durable_parallel._branches.base import Branch
from durable_parallel._branches.context import ContextBranch, run_context
from durable_parallel._flow.gates import Gate
from durable_parallel._flow.graph import Definition, Flow, Graph
from durable_parallel._flow.handles import (
    Edge,
    FlowDefinitionError,
    Group,
    Node,
    Output,
    edges,
    walk,
)
from durable_parallel._flow.results import (
    FlowError,
    FlowResult,
    NodeContext,
    NodeStatus,
    node_result,
    status_of,
)
from durable_parallel._part_event import compact_json
from durable_parallel._tasks import Closing, Supervisor, Task
from durable_parallel._values.results import load_now
from durable_parallel._values.settings import DEFAULT_WORKERS, Processes, Threads, check_settings

Ends = dict[str, Outcome | None]
"""The outcome of each node, by its name. A skipped node has None."""


class _Options(TypedDict, total=False):
    """The keyword options of `flow`, stated once for its overloads."""

    outputs: Required[Iterable[Node[Any] | Output]]
    name: str | None
    workers: Threads | Processes
    max_concurrency: int | None


@overload
def flow(ctx: Context, graph: Flow, **options: Unpack[_Options]) -> FlowResult: ...
@overload
def flow(ctx: AsyncContext, graph: Flow, **options: Unpack[_Options]) -> Started[FlowResult]: ...
def flow(
    ctx: BaseContext,
    graph: Flow,
    *,
    outputs: Iterable[Node[Any] | Output],
    name: str | None = None,
    workers: Threads | Processes = DEFAULT_WORKERS,
    max_concurrency: int | None = None,
) -> Any:
    """Run a graph of nodes, starting each node as soon as its condition holds.

    Only the nodes that `outputs` need are run.

    Args:
        ctx: The context in which the flow runs.
        graph: The nodes and their conditions. It cannot be changed afterwards.
        outputs: What to return. Each entry is a node, which selects its value, or a node's
            `as_error()` or `as_result()`.
        name: The name of the flow in the history.
        workers: Where the nodes run: `Threads` or `Processes`.
        max_concurrency: How many nodes may be unfinished at once, including suspended ones. By
            default there is no limit.

    Returns:
        A `FlowResult` with the selected outputs and every node's outcome. In async code, await it.

    Raises:
        FlowError: If a node failed and neither a `failed()` condition nor an output handled
            that, or if a node whose value is an output has none.
        FlowDefinitionError: If `outputs` is empty, or the graph has a cycle, a duplicate name,
            a duplicate dependency or a node of another flow.
        NonDeterminismError: If replay is given a graph that does not fit the history.
    """
    scope_of(ctx)
    check_settings(workers, max_concurrency)
    selected = []
    for output in outputs:
        if isinstance(output, Node):
            output = Output(output, "value")
        selected.append(output)
    if not selected or not all(isinstance(output, Output) for output in selected):
        raise FlowDefinitionError("outputs must list nodes, as_error() or as_result() selections.")
    needed = graph.__durable__.freeze(selected)

    def run(routine: Routine, identity: Identity) -> tuple[ContextSlot, Ends]:
        slot = ContextSlot.claim(routine, identity)
        stored = slot.recall()
        if stored:
            return slot, _restore(slot, stored, needed)
        ends = _FlowRun(slot, graph.__durable__, needed, max_concurrency).run(workers)
        names = [definition.name for definition in needed]
        outcomes = Outcomes.of([ends[node_name] for node_name in names], names=names)
        slot.close(Outcome(outcomes.write()))
        return slot, ends

    def act(scope: Scope) -> FlowResult:
        identity = scope.next_identity(Kinds.FLOW, name)
        slot, ends = run_waiting_in_place(scope.routine, partial(run, scope.routine, identity))
        slot.hand_over()
        result = _conclude(slot, graph.__durable__, needed, selected, ends)
        if isinstance(ctx, AsyncContext):  # Fetching a value later would block the event loop.
            scope.routine.block(partial(load_now, result.nodes.values()))
        return result

    return perform(ctx, act, Kinds.FLOW.label, name)


def _restore(slot: ContextSlot, stored: Outcome, needed: Sequence[Definition]) -> Ends:
    """Return the outcomes that a finished flow has stored, or raise its stored failure."""
    if stored.error is not None:
        raise_if_cancelled(slot, stored.error)
        raise slot.error(stored.error, slot.identity.path)
    read = Outcomes.read(stored.text)
    outcomes: Ends = {}
    if read:
        outcomes = dict(zip(read.header["names"], read.items or (), strict=True))
    differing = outcomes.keys() ^ {definition.name for definition in needed}
    if differing:
        raise slot.mismatch("one set of nodes", f"another, which differs in {min(differing)!r}")
    return outcomes


def _conclude(
    slot: ContextSlot,
    graph: Graph,
    needed: Sequence[Definition],
    selected: list[Output],
    outcomes: Ends,
) -> FlowResult:
    """Build the flow's result from its nodes' outcomes, or raise `FlowError`."""
    nodes = {
        definition.name: node_result(slot, outcomes.get(definition.name), definition.serde)
        for definition in graph.definitions.values()
    }
    for index, definition in enumerate(needed):
        node_error = nodes[definition.name].error
        if node_error:
            ContextSlot(slot.routine, slot.identity.child(Kinds.NODE, index)).blame(node_error)

    flow_result = FlowResult(nodes, [])
    for output in selected:
        node = output.node
        result = node_result(slot, outcomes[node.name], graph.definitions[node].serde)
        if output.projection == "result":
            flow_result.outputs.append(result)
        else:
            flow_result.outputs.append(getattr(result, output.projection))

    try:
        _raise_for_failures(slot, flow_result, selected, _handled_names(graph, selected, outcomes))
    except FlowError as error:
        error.result = flow_result
        raise
    return flow_result


def _handled_names(graph: Graph, selected: list[Output], outcomes: Ends) -> set[str]:
    """Return the names of the nodes whose failure, if they have failed, counts as handled."""
    handled = {output.node.name for output in selected if output.projection != "value"}
    # A node that ran handles every failure that its condition names, so no race decides this.
    for definition in graph.definitions.values():
        if outcomes.get(definition.name):
            for edge in edges(definition.condition):
                if edge.wanted == "failed":
                    handled.add(edge.node.name)
    return handled


def _raise_for_failures(
    slot: ContextSlot, flow_result: FlowResult, selected: list[Output], handled: set[str]
) -> None:
    """Raise `FlowError` for the failures that are not handled, or for a missing output."""
    errors = []
    for name, result in flow_result.nodes.items():
        if result.error and name not in handled:
            errors.append(result.error)
    if errors:
        message = f"No route of {slot.identity.path} handles this failure: {errors[0]}"
        raise sum_up(FlowError, message, errors)
    for output in selected:
        status = flow_result.nodes[output.node.name].status
        if output.projection == "value" and status != NodeStatus.SUCCEEDED:
            flow_result.value(output.node)  # This raises, and says why there is no value.


class _Node(NamedTuple):
    """What a worker needs to run a node. It is the item of the node's branch."""

    fn: Callable[..., Any]
    serde: Serde[Any] | None
    dependency_serdes: Mapping[str, Serde[Any] | None]
    flow_id: str


class _Inputs(NamedTuple):
    """What a node is told of the nodes before it, once its condition holds."""

    matched: Ends
    """The dependencies that a node may see."""
    must_wait: bool
    """Whether the node must first wait until a choice, or a pure step's result, is stored."""


def _run_node(routine: Routine, task: Task, node: _Node, supervisor: Supervisor | None) -> Closing:
    def body(scope: Scope) -> Any:
        context = NodeContext(scope, node.flow_id, task.inputs.matched, node.dependency_serdes)
        return bind(node.fn, extra=context)()

    if task.inputs.must_wait:
        routine.commit()
    return run_context(routine, task, body, node.serde)


def _has_choice(condition: Group) -> bool:
    """Return whether a condition has a `|` in it, whose outcome depends on what ends first."""
    return any(isinstance(part, Group) and part.is_any for part, _ in walk(condition))


class _FlowRun:
    """Runs an unfinished flow in one invocation.

    Each node has a `Gate`. When a node ends, the gates of its dependents are told. A node whose
    gate opens is given to the scheduler, and one whose gate can never open is skipped, which counts
    as an end too.

    Which side of a `|` holds first depends on timing. So that choice is stored as a step of its
    own before the node runs, and replay uses the stored choice in place of the condition.
    """

    def __init__(
        self, slot: ContextSlot, graph: Graph, needed: list[Definition], max_concurrency: int | None
    ) -> None:
        self._slot = slot
        scope = slot.enter()
        self._scope = scope
        self._needed = needed
        ordering = Ordering.NONE
        if any(_has_choice(definition.condition) for definition in needed):
            ordering = Ordering.ENDS
        invocation = slot.routine.invocation
        self._winding_up = winding_up_for(slot)
        self._scheduler = Scheduler(
            invocation,
            max_concurrency,
            self._on_node_end,
            ordering=ordering,
            winding_up=self._winding_up,
        )
        self._scheduler.order.is_race = ordering is not Ordering.NONE
        self._outcomes: Ends = {}
        self._status_counts: Counter[NodeStatus] = Counter()
        self._settled: deque[tuple[str, Outcome | None]] = deque()
        self._branches: list[ContextBranch] = []
        self._gates: dict[int, Gate] = {}
        """The gates of the nodes that are still undecided, by index."""
        self._unstored_choices: dict[int, StepSlot] = {}
        self._rests_on: dict[str, list[str]] = {}
        """By name: the node's own id or, if it was skipped, the ids of those that decided so."""
        self._unstored: set[str] = set()
        """The nodes whose end depends on a pure step that may not be stored yet."""
        self._dependents: defaultdict[str, list[tuple[int, Edge]]] = defaultdict(list)
        for index, definition in enumerate(needed):
            needs = (edge.node for edge in edges(definition.condition))
            serdes = {node.name: graph.definitions[node].serde for node in needs}
            item = _Node(definition.fn, definition.serde, serdes, graph.id)
            identity = self._identity(Kinds.NODE, index, definition.name)
            branch = ContextBranch(scope, identity, index, item, is_new=not slot.record)
            self._branches.append(branch)
            condition = self._condition(index, definition)
            self._gates[index] = Gate(condition)
            for edge in edges(condition):
                self._dependents[edge.node.name].append((index, edge))

    def run(self, workers: Threads | Processes) -> Ends:
        for index in list(self._gates):
            self._start_or_skip(index)
        self._propagate()
        is_async = all(iscoroutinefunction(definition.fn) for definition in self._needed)
        run_branches(self._slot, self._scope, self._scheduler, workers, _run_node, is_async)
        if self._winding_up:
            for outcome in filter(None, self._outcomes.values()):
                self._winding_up.note_end(outcome)
            self._winding_up.raise_if_cut_short()
        return self._outcomes

    def _choice_identity(self, index: int, definition: Definition) -> Identity:
        return self._identity(Kinds.CHOICE, f"{index}-choice", f"{definition.name} choice")

    def _identity(self, kind: Kind, position: int | str, name: str) -> Identity:
        # A skipped node has no record, even in a finished flow, so `closed` is checked later.
        return self._scope.identity.child(kind, position, name)._replace(closed=False)

    def _condition(self, index: int, definition: Definition) -> Group:
        """Return the node's condition or, if a `|` in it has been decided, the stored choice."""
        condition = definition.condition
        if not _has_choice(condition):
            return condition
        choice = StepSlot.claim(self._slot.routine, self._choice_identity(index, definition))
        if choice.record is None:
            self._unstored_choices[index] = choice
            return condition
        chosen = json.loads(choice.record.result)
        by_name = {edge.node.name: edge for edge in edges(condition)}
        if not by_name.keys() >= set(chosen):
            raise choice.mismatch(f"a choice of {chosen}", f"a condition on {list(by_name)}")
        return Group(tuple(by_name[name] for name in chosen), is_any=False)

    def _on_node_end(self, branch: Branch, outcome: Outcome, has_unstored: bool) -> None:
        name = self._needed[branch.index].name
        if has_unstored:
            self._unstored.add(name)
        self._settled.append((name, outcome))
        self._propagate()

    def _propagate(self) -> None:
        """Tell the gates of the nodes that have ended, and start or skip what that decides.

        This is a loop and not a recursion, since a long chain of nodes may be skipped at once.
        """
        while self._settled:
            touched = []
            while self._settled:
                name, outcome = self._settled.popleft()
                self._outcomes[name] = outcome
                self._status_counts[status_of(outcome)] += 1
                for index, edge in self._dependents[name]:
                    if index in self._gates:
                        self._gates[index].settle(edge, status_of(outcome))
                        touched.append(index)
            for index in touched:
                self._start_or_skip(index)
        counts = self._status_counts
        total = len(self._needed) - counts[NodeStatus.SKIPPED]
        tell_progress(self._slot, total, counts[NodeStatus.SUCCEEDED], counts[NodeStatus.FAILED])

    def _start_or_skip(self, index: int) -> None:
        """Start, recall or skip a node, if its condition has been decided."""
        gate = self._gates.get(index)
        if gate is None or gate.verdict is None:
            return
        del self._gates[index]
        branch = self._branches[index]
        definition = self._needed[index]
        sees_unstored = any(
            edge.node.name in self._unstored for edge in edges(definition.condition)
        )
        self._rests_on[definition.name] = [branch.identity.id]
        if not gate.verdict:
            settled = (edge.node.name for edge in edges(definition.condition))
            self._rests_on[definition.name] = self._ids(self._outcomes.keys() & set(settled))
            if branch.has_begun:
                raise branch.slot.mismatch("a node that ran", "a condition that skips it")
            if sees_unstored:
                self._unstored.add(definition.name)
            self._settled.append((definition.name, None))
        elif outcome := branch.recall():
            self._settled.append((definition.name, outcome))
        elif self._scope.identity.closed and not branch.has_begun:
            raise branch.slot.mismatch("a node that was skipped")
        else:
            names = gate.matched()
            choice = []
            after = self._after(self._ids(names))
            slot = self._unstored_choices.get(index)
            if slot:
                start = slot.starting("internal")
                choice = [start._replace(facts=start.facts | after)]
                choice.append(slot.ending(Outcome(compact_json(names))))
                after = self._after([slot.identity.id])
            matched = {name: self._outcomes[name] for name in names}
            branch.release(_Inputs(matched, sees_unstored or bool(choice)), after, choice)
            self._scheduler.add(branch)

    def _ids(self, names: Iterable[str]) -> list[str]:
        """Return the ids of the records that decided how these nodes ended, without duplicates."""
        ids = []
        for name in names:
            ids += self._rests_on[name]
        return list(dict.fromkeys(ids))

    @staticmethod
    def _after(ids: list[str]) -> Facts:
        """Return the facts which record that an operation started after those with these ids."""
        provenance = Provenance()
        for id in ids:
            provenance.add(id)
        return provenance.starting()
