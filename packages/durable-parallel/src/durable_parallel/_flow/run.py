"""Runs a flow on the scheduler, and stores its result."""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any

from durable_core import Context
from durable_core.extend import (
    Kind,
    Outcome,
    Scope,
    Slot,
    Update,
    bind,
    child_error,
    closing_updates,
    compact_json,
    recall_context,
    scope_of,
)
from durable_parallel._branches import Branch, run_branch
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
    NodeContext,
    NodeStatus,
    node_result,
    status_of,
)
from durable_parallel._results import summing_up
from durable_parallel._running import check_settings, run_branches, tell_progress
from durable_parallel._scheduler import Scheduler
from durable_parallel._settings import DEFAULT_WORKERS, Processes, Threads

FLOW = Kind("CONTEXT", "Flow", "flow")
NODE = Kind("CONTEXT", "FlowNode", "node")
CHOICE = Kind("STEP", "FlowChoice", "choice")

Outcomes = dict[str, Outcome | None]
"""By node name. A skipped node has None."""


def flow(
    ctx: Context,
    graph: Flow,
    *,
    outputs: Iterable[Node[Any] | Output],
    name: str | None = None,
    workers: Threads | Processes = DEFAULT_WORKERS,
    max_concurrency: int | None = None,
) -> FlowResult:
    """Run the nodes that `outputs` need, each as soon as its condition holds."""
    scope = scope_of(ctx)
    check_settings(workers, max_concurrency)
    selected = [Output(each, "value") if isinstance(each, Node) else each for each in outputs]
    if not selected or not all(isinstance(each, Output) for each in selected):
        raise FlowDefinitionError("outputs must list nodes, as_error() or as_result() selections.")
    needed = graph._freeze(selected)
    slot = scope.reserve(FLOW, name)
    if stored := recall_context(slot):
        outcomes = _restore(slot, stored, needed)
    else:
        outcomes = _FlowRun(slot, graph, needed, max_concurrency).run(workers)
        cells = {name: each and (each.error or each.text) for name, each in outcomes.items()}
        text = compact_json({"nodes": {each.name: cells[each.name] for each in needed}})
        if updates := closing_updates(slot, Outcome(text)):
            slot.strand.journal.commit(*updates)
    return _conclude(slot, graph, selected, outcomes)


def _restore(slot: Slot, stored: Outcome, needed: Sequence[Definition]) -> Outcomes:
    if stored.error is not None:
        raise child_error(stored.error, slot.place.path)
    cells = json.loads(stored.text)["nodes"]
    if differing := cells.keys() ^ {each.name for each in needed}:
        raise slot.mismatch("one set of nodes", f"another, which differs in {min(differing)!r}")
    return {
        name: Outcome(cell) if isinstance(cell, str) else cell and Outcome(error=cell)
        for name, cell in cells.items()
    }


def _conclude(slot: Slot, graph: Flow, selected: list[Output], outcomes: Outcomes) -> FlowResult:
    definitions = graph._definitions
    nodes = {
        each.name: node_result(slot, outcomes.get(each.name), each.serde)
        for each in definitions.values()
    }
    done = FlowResult(nodes, [])
    for output in selected:
        node = output.node
        result = node_result(slot, outcomes[node.name], definitions[node].serde)
        projections = {"value": result.value, "error": result.error, "result": result}
        done.outputs.append(projections[output.projection])

    # A route that ran handles every failure that it names, so no race decides this.
    handled = {output.node.name for output in selected if output.projection != "value"}
    for each in definitions.values():
        if outcomes.get(each.name):
            handled |= {edge.node.name for edge in edges(each.condition) if edge.wanted == "failed"}
    try:
        if errors := [
            each.error for name, each in nodes.items() if each.error and name not in handled
        ]:
            message = f"No route of {slot.place.path} handles this failure: {errors[0]}"
            raise FlowError(summing_up(FlowError, message, errors))
        for output in selected:
            if output.projection == "value":
                done.value(output.node)
    except FlowError as error:
        error.result = done
        raise
    return done


class _FlowRun:
    def __init__(
        self, slot: Slot, graph: Flow, needed: list[Definition], max_concurrency: int | None
    ) -> None:
        self._slot = slot
        self._scope = scope = Scope.inside(slot)
        self._needed = needed
        self._scheduler = Scheduler(slot.strand, max_concurrency, self._ended)
        self._outcomes: Outcomes = {}
        self._tally: Counter[NodeStatus] = Counter()
        self._settled: deque[tuple[str, Outcome | None]] = deque()
        self._branches: list[Branch] = []
        self._gates: dict[int, Gate] = {}
        self._unrecorded: dict[int, Slot] = {}
        self._dependents: defaultdict[str, list[tuple[int, Edge]]] = defaultdict(list)
        for index, definition in enumerate(needed):
            needs = (edge.node for edge in edges(definition.condition))
            serdes = {node.name: graph._definitions[node].serde for node in needs}
            item = definition.fn, definition.serde, serdes, graph._id
            place = scope.place(NODE, index, definition.name, f"{scope.path}/{definition.name}")
            # A skipped node has no record, even in a finished flow, so `closed` is checked later.
            branch = Branch(slot.strand, place._replace(closed=False), index, item, not slot.record)
            self._branches.append(branch)
            condition = self._condition(index, definition)
            self._gates[index] = Gate(condition)
            for edge in edges(condition):
                self._dependents[edge.node.name].append((index, edge))

    def run(self, workers: Threads | Processes) -> Outcomes:
        for index in list(self._gates):
            self._consider(index)
        self._propagate()
        unfinished = [branch for branch in self._branches if not branch.recall()]
        run_branches(self._slot, self._scope, self._scheduler, workers, _run_node, unfinished)
        return self._outcomes

    def _condition(self, index: int, definition: Definition) -> Group:
        """The node's condition or, if a `|` in it has been decided, the recorded decision."""
        condition = definition.condition
        if not any(isinstance(part, Group) and part.is_any for part, _ in walk(condition)):
            return condition
        name = f"{definition.name} choice"
        place = self._scope.place(CHOICE, f"{index}-choice", name, f"{self._scope.path}/{name}")
        choice = Slot.claim(self._slot.strand, place._replace(closed=False))
        if choice.record is None:
            self._unrecorded[index] = choice
            return condition
        chosen = json.loads(choice.record.result)
        by_name = {edge.node.name: edge for edge in edges(condition)}
        if not by_name.keys() >= set(chosen):
            raise choice.mismatch(f"a choice of {chosen}", f"a condition on {list(by_name)}")
        return Group(tuple(by_name[name] for name in chosen), is_any=False)

    def _ended(self, branch: Branch, outcome: Outcome) -> None:
        self._settled.append((self._needed[branch.index].name, outcome))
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
        branch = self._branches[index]
        if not gate.verdict:
            if branch.has_begun:
                raise branch.slot.mismatch("a node that ran", "a condition that skips it")
            self._settled.append((self._needed[index].name, None))
        elif outcome := branch.recall():
            self._settled.append((self._needed[index].name, outcome))
        elif self._scope.closed and not branch.has_begun:
            raise branch.slot.mismatch("a node that was skipped")
        else:
            matched = gate.matched()
            if choice := self._unrecorded.get(index):
                decision = choice.update("SUCCEED", Payload=compact_json(matched))
                self._slot.strand.journal.post(choice.update("START"), decision)
            branch.notes = {name: self._outcomes[name] for name in matched}, choice is not None
            self._scheduler.add(branch)


def _run_node(slot: Slot, item: Any, notes: Any) -> tuple[Sequence[Update], Outcome]:
    fn, serde, serdes, flow_id = item
    matched, awaits_choice = notes
    if awaits_choice:
        slot.strand.journal.commit()  # the node's code must not act on a choice that may be lost

    def body(scope: Scope) -> Any:
        return bind(fn, extra=NodeContext(scope, slot, flow_id, matched, serdes))()

    return run_branch(slot, body, serde)
