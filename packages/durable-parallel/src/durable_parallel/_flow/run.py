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
"""By node name. A skipped node has None."""


class _Options(TypedDict, total=False):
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
    """Run the nodes that `outputs` need, each as soon as its condition holds.

    An output is a node, or its `as_error()` or `as_result()`. A failure that no route or output
    handles raises `FlowError`. `workers` and `max_concurrency` are as for `map`, less `Lambdas`.
    """
    scope_of(ctx)
    check_settings(workers, max_concurrency)
    selected = [Output(each, "value") if isinstance(each, Node) else each for each in outputs]
    if not selected or not all(isinstance(each, Output) for each in selected):
        raise FlowDefinitionError("outputs must list nodes, as_error() or as_result() selections.")
    needed = graph.__durable__.freeze(selected)

    def run(routine: Routine, identity: Identity) -> tuple[ContextSlot, Ends]:
        slot = ContextSlot.claim(routine, identity)
        if stored := slot.recall():
            return slot, _restore(slot, stored, needed)
        ends = _FlowRun(slot, graph.__durable__, needed, max_concurrency).run(workers)
        names = [each.name for each in needed]
        slot.close(Outcome(Outcomes.of([ends[each] for each in names], names=names).write()))
        return slot, ends

    def act(scope: Scope) -> FlowResult:
        identity = scope.next_identity(Kinds.FLOW, name)
        slot, ends = run_waiting_in_place(scope.routine, partial(run, scope.routine, identity))
        slot.hand_over()
        result = _conclude(slot, graph.__durable__, needed, selected, ends)
        if isinstance(ctx, AsyncContext):  # later, it would block the loop
            scope.routine.block(partial(load_now, result.nodes.values()))
        return result

    return perform(ctx, act, Kinds.FLOW.label, name)


def _restore(slot: ContextSlot, stored: Outcome, needed: Sequence[Definition]) -> Ends:
    if stored.error is not None:
        raise_if_cancelled(slot, stored.error)
        raise slot.error(stored.error, slot.identity.path)
    read = Outcomes.read(stored.text)
    outcomes = dict(zip(read.header["names"], read.items or (), strict=True)) if read else {}
    if differing := outcomes.keys() ^ {each.name for each in needed}:
        raise slot.mismatch("one set of nodes", f"another, which differs in {min(differing)!r}")
    return outcomes


def _conclude(
    slot: ContextSlot,
    graph: Graph,
    needed: Sequence[Definition],
    selected: list[Output],
    outcomes: Ends,
) -> FlowResult:
    definitions = graph.definitions
    nodes = {
        each.name: node_result(slot, outcomes.get(each.name), each.serde)
        for each in definitions.values()
    }
    for index, each in enumerate(needed):
        if error := nodes[each.name].error:
            ContextSlot(slot.routine, slot.identity.child(Kinds.NODE, index)).blame(error)
    done = FlowResult(nodes, [])
    for output in selected:
        node = output.node
        result = node_result(slot, outcomes[node.name], definitions[node].serde)
        is_whole = output.projection == "result"
        done.outputs.append(result if is_whole else getattr(result, output.projection))

    # A route that ran handles every failure that it names, so no race decides this.
    handled = {output.node.name for output in selected if output.projection != "value"}
    for each in definitions.values():
        if outcomes.get(each.name):
            handled |= {edge.node.name for edge in edges(each.condition) if edge.wanted == "failed"}
    try:
        if errors := [
            each.error for name, each in nodes.items() if each.error and name not in handled
        ]:
            message = f"No route of {slot.identity.path} handles this failure: {errors[0]}"
            raise sum_up(FlowError, message, errors)
        for output in selected:
            if (
                output.projection == "value"
                and nodes[output.node.name].status != NodeStatus.SUCCEEDED
            ):
                done.value(output.node)
    except FlowError as error:
        error.result = done
        raise
    return done


class _Node(NamedTuple):
    """A node as a branch's item."""

    fn: Callable[..., Any]
    serde: Serde[Any] | None
    dependency_serdes: Mapping[str, Serde[Any] | None]
    flow_id: str


class _Inputs(NamedTuple):
    matched: Ends
    """The dependencies that a node may see."""
    must_wait: bool
    """Whether it would act on something that a crash could change: a choice, or a pure step."""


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
    def __init__(
        self, slot: ContextSlot, graph: Graph, needed: list[Definition], max_concurrency: int | None
    ) -> None:
        self._slot = slot
        self._scope = scope = slot.enter()
        self._needed = needed
        ordering = Ordering.NONE
        if any(_has_choice(definition.condition) for definition in needed):
            ordering = Ordering.ENDS
        invocation = slot.routine.invocation
        self._winding_up = winding_up_for(slot)
        self._scheduler = Scheduler(
            invocation, max_concurrency, self._ended, ordering=ordering, winding_up=self._winding_up
        )
        self._scheduler.order.is_race = ordering is not Ordering.NONE
        self._outcomes: Ends = {}
        self._tally: Counter[NodeStatus] = Counter()
        self._settled: deque[tuple[str, Outcome | None]] = deque()
        self._branches: list[ContextBranch] = []
        self._gates: dict[int, Gate] = {}
        self._unrecorded: dict[int, StepSlot] = {}
        self._rests_on: dict[str, list[str]] = {}
        """By name: the node's own id or, if it was skipped, the ids of those that decided so."""
        self._unstored: set[str] = set()  # nodes whose end rests on a pure step of this invocation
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
            self._consider(index)
        self._propagate()
        is_async = all(iscoroutinefunction(each.fn) for each in self._needed)
        run_branches(self._slot, self._scope, self._scheduler, workers, _run_node, is_async)
        if self._winding_up:
            for outcome in filter(None, self._outcomes.values()):
                self._winding_up.note_end(outcome)
            self._winding_up.raise_if_cut_short()
        return self._outcomes

    def _choice(self, index: int, definition: Definition) -> Identity:
        return self._identity(Kinds.CHOICE, f"{index}-choice", f"{definition.name} choice")

    def _identity(self, kind: Kind, position: int | str, name: str) -> Identity:
        # A skipped node has no record, even in a finished flow, so `closed` is checked later.
        return self._scope.identity.child(kind, position, name)._replace(closed=False)

    def _condition(self, index: int, definition: Definition) -> Group:
        """The node's condition or, if a `|` in it has been decided, the recorded decision."""
        condition = definition.condition
        if not _has_choice(condition):
            return condition
        choice = StepSlot.claim(self._slot.routine, self._choice(index, definition))
        if choice.record is None:
            self._unrecorded[index] = choice
            return condition
        chosen = json.loads(choice.record.result)
        by_name = {edge.node.name: edge for edge in edges(condition)}
        if not by_name.keys() >= set(chosen):
            raise choice.mismatch(f"a choice of {chosen}", f"a condition on {list(by_name)}")
        return Group(tuple(by_name[name] for name in chosen), is_any=False)

    def _ended(self, branch: Branch, outcome: Outcome, has_unstored: bool) -> None:
        name = self._needed[branch.index].name
        if has_unstored:
            self._unstored.add(name)
        self._settled.append((name, outcome))
        self._propagate()

    def _propagate(self) -> None:
        """A loop, not recursion, since a long chain may settle at once."""
        while self._settled:
            touched = []
            while self._settled:
                name, outcome = self._settled.popleft()
                self._outcomes[name] = outcome
                self._tally[status_of(outcome)] += 1
                for index, edge in self._dependents[name]:
                    if index in self._gates:
                        self._gates[index].settle(edge, status_of(outcome))
                        touched.append(index)
            for index in touched:
                self._consider(index)
        tally = self._tally
        total = len(self._needed) - tally[NodeStatus.SKIPPED]
        tell_progress(self._slot, total, tally[NodeStatus.SUCCEEDED], tally[NodeStatus.FAILED])

    def _consider(self, index: int) -> None:
        if (gate := self._gates.get(index)) is None or gate.verdict is None:
            return
        del self._gates[index]
        branch, definition = self._branches[index], self._needed[index]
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
            names, choice = gate.matched(), []
            after = self._after(self._ids(names))
            if slot := self._unrecorded.get(index):
                start = slot.starting("internal")
                choice = [start._replace(facts=start.facts | after)]
                choice.append(slot.ending(Outcome(compact_json(names))))
                after = self._after([slot.identity.id])
            matched = {name: self._outcomes[name] for name in names}
            branch.release(_Inputs(matched, sees_unstored or bool(choice)), after, choice)
            self._scheduler.add(branch)

    def _ids(self, names: Iterable[str]) -> list[str]:
        return list({id: None for name in names for id in self._rests_on[name]})

    @staticmethod
    def _after(ids: list[str]) -> Facts:
        provenance = Provenance()
        for id in ids:
            provenance.add(id)
        return provenance.starting()
