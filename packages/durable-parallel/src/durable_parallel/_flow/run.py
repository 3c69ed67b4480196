"""Runs a flow on the scheduler, and stores its result."""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from inspect import iscoroutinefunction
from typing import Any, Required, TypedDict, Unpack, overload

from durable_core import Context
from durable_core.extend.operations import (
    BaseContext,
    ContextSlot,
    Identity,
    Kind,
    Outcome,
    Part,
    Scope,
    StepSlot,
    scope_of,
)
from durable_parallel._asyncio.context import AsyncContext, Started, perform
from durable_parallel._branches.base import Branch
from durable_parallel._flow.branch import NodeBranch, NodeBrief, NodeItem, run_node
from durable_parallel._flow.gates import Gate
from durable_parallel._flow.graph import Definition, Flow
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
    NodeStatus,
    node_result,
    status_of,
)
from durable_parallel._outcomes import compact_json, pack_flow, unpack_flow
from durable_parallel._schedule.running import run_branches, tell_progress
from durable_parallel._schedule.scheduler import Scheduler
from durable_parallel._values.deferred import load_now
from durable_parallel._values.results import summing_up
from durable_parallel._values.settings import DEFAULT_WORKERS, Processes, Threads, check_settings

FLOW = Kind("CONTEXT", "Flow", "flow")
NODE = Kind("CONTEXT", "FlowNode", "node")
CHOICE = Kind("STEP", "FlowChoice", "choice")

Outcomes = dict[str, Outcome | None]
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
    needed = graph._freeze(selected)

    def act(scope: Scope) -> FlowResult:
        slot = ContextSlot.reserve(scope, FLOW, name)
        if (stored := slot.recall()) and not scope.strand.invocation.survey:
            outcomes = _restore(slot, stored, needed)
        else:
            outcomes = _FlowRun(slot, graph, needed, max_concurrency).run(workers)
            slot.close(Outcome(pack_flow({each.name: outcomes[each.name] for each in needed})))
        result = _conclude(slot, graph, selected, outcomes)
        if isinstance(ctx, AsyncContext):  # later, it would block the loop
            scope.strand.block(partial(load_now, result.nodes.values()))
        return result

    return perform(ctx, act, FLOW.label, name)


def _restore(slot: ContextSlot, stored: Outcome, needed: Sequence[Definition]) -> Outcomes:
    if stored.error is not None:
        raise slot.error(stored.error, slot.identity.path)
    outcomes = unpack_flow(stored.text)
    if differing := outcomes.keys() ^ {each.name for each in needed}:
        raise slot.mismatch("one set of nodes", f"another, which differs in {min(differing)!r}")
    return outcomes


def _conclude(
    slot: ContextSlot, graph: Flow, selected: list[Output], outcomes: Outcomes
) -> FlowResult:
    definitions = graph._definitions
    nodes = {
        each.name: node_result(slot, outcomes.get(each.name), each.serde)
        for each in definitions.values()
    }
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
    if survey := slot.strand.invocation.survey:
        parts = survey.parts.get(slot.identity.id, [])
        paths = {f"{slot.identity.path}/{name}" for name in handled}
        parts[:] = [part._replace(is_handled=part.path in paths) for part in parts]
    try:
        if errors := [
            each.error for name, each in nodes.items() if each.error and name not in handled
        ]:
            message = f"No route of {slot.identity.path} handles this failure: {errors[0]}"
            raise FlowError(summing_up(FlowError, message, errors))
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


class _FlowRun:
    def __init__(
        self, slot: ContextSlot, graph: Flow, needed: list[Definition], max_concurrency: int | None
    ) -> None:
        self._slot = slot
        self._scope = scope = slot.enter()
        self._needed = needed
        self._scheduler = Scheduler(slot.strand.invocation, max_concurrency, self._ended)
        self._outcomes: Outcomes = {}
        self._tally: Counter[NodeStatus] = Counter()
        self._settled: deque[tuple[str, Outcome | None]] = deque()
        self._branches: list[NodeBranch] = []
        self._gates: dict[int, Gate] = {}
        self._unrecorded: dict[int, StepSlot] = {}
        self._unstored: set[str] = set()  # nodes whose end rests on a pure step of this invocation
        self._dependents: defaultdict[str, list[tuple[int, Edge]]] = defaultdict(list)
        for index, definition in enumerate(needed):
            needs = (edge.node for edge in edges(definition.condition))
            serdes = {node.name: graph._definitions[node].serde for node in needs}
            item = NodeItem(definition.fn, definition.serde, serdes, graph._id)
            identity = self._identity(NODE, index, definition.name)
            branch = NodeBranch(scope, identity, index, item, is_new=not slot.record)
            self._branches.append(branch)
            condition = self._condition(index, definition)
            self._gates[index] = Gate(condition)
            for edge in edges(condition):
                self._dependents[edge.node.name].append((index, edge))

    def run(self, workers: Threads | Processes) -> Outcomes:
        for index in list(self._gates):
            self._consider(index)
        self._propagate()
        try:
            is_async = all(iscoroutinefunction(each.fn) for each in self._needed)
            run_branches(self._slot, self._scope, self._scheduler, workers, run_node, is_async)
        finally:
            if survey := self._slot.strand.invocation.survey:
                survey.parts[self._slot.identity.id] = list(self._parts())
        return self._outcomes

    def _parts(self) -> Iterator[Part]:
        identities = {each.identity.name: each.identity for each in self._branches}
        for index, definition in enumerate(self._needed):
            own, outcome = identities[definition.name], self._outcomes.get(definition.name)
            follows = [identities[edge.node.name].id for edge in edges(definition.condition)]
            choice = self._choice(index, definition).id
            error = outcome.error if outcome else None
            yield Part(own.id, own.path, error, own.id, follows, [choice])

    def _choice(self, index: int, definition: Definition) -> Identity:
        return self._identity(CHOICE, f"{index}-choice", f"{definition.name} choice")

    def _identity(self, kind: Kind, position: int | str, name: str) -> Identity:
        own = self._scope.identity
        # A skipped node has no record, even in a finished flow, so `closed` is checked later.
        return own.child(kind, position, name, f"{own.path}/{name}")._replace(closed=False)

    def _condition(self, index: int, definition: Definition) -> Group:
        """The node's condition or, if a `|` in it has been decided, the recorded decision."""
        condition = definition.condition
        if not any(isinstance(part, Group) and part.is_any for part, _ in walk(condition)):
            return condition
        choice = StepSlot.claim(self._slot.strand, self._choice(index, definition))
        if choice.record is None:
            self._unrecorded[index] = choice
            return condition
        chosen = json.loads(choice.record.result)
        by_name = {edge.node.name: edge for edge in edges(condition)}
        if not by_name.keys() >= set(chosen):
            raise choice.mismatch(f"a choice of {chosen}", f"a condition on {list(by_name)}")
        return Group(tuple(by_name[name] for name in chosen), is_any=False)

    def _ended(self, branch: Branch[Any], outcome: Outcome, has_unstored: bool) -> None:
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
        if not gate.verdict:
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
            if slot := self._unrecorded.get(index):
                choice = [*slot.opening(), slot.ending(Outcome(compact_json(names)))]
            matched = {name: self._outcomes[name] for name in names}
            branch.release(NodeBrief(matched, must_wait=sees_unstored or bool(choice)), choice)
            self._scheduler.add(branch)
