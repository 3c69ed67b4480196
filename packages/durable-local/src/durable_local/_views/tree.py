"""An execution as a tree, for `durable show` and for failed tests."""

import io
import json

from rich.console import Console
from rich.text import Text
from rich.tree import Tree

from durable_core import DurableError
from durable_core.extend.hosts import Kinds
from durable_local._service.execution import Execution
from durable_local._views.messages import never_received
from durable_local._views.operations import Operation, abandoned_undos, failed_undo_steps
from durable_local._views.outline import Outline
from durable_local._views.text import brief, duration_text, printable

_MOST_OF_A_FOLD = 5
_MOST_MESSAGES = 20
_GOOD, _BAD, _OPEN = ("✓", "green"), ("✗", "red"), ("…", "yellow")
_MIXED = "!", "yellow"
_MARKS = {"SUCCEEDED": _GOOD, "STARTED": _OPEN, "PENDING": _OPEN, "READY": _OPEN}
_KINDS = {"CHAINED_INVOKE": "invoke", "CONTEXT": ""}
_STARTS_RUN = {Kinds.SPAWN.subtype: "spawn", Kinds.SUCCESSOR.subtype: ""}


def state_style(state: str) -> str:
    return {"succeeded": "green", "failed": "red", "timed_out": "red"}.get(state.lower(), "yellow")


def draw_tree(name: str, execution: Execution, state: str, unfold: bool = False) -> Tree:
    own = execution.operations[execution.id]
    title = Text.assemble((printable(name), "bold"), "  ", (state.lower(), state_style(state)))
    facts = [f"{execution.invocations} invocation{'s' * (execution.invocations != 1)}"]
    if "EndTimestamp" in own:
        facts.append(duration_text((own["EndTimestamp"] - own["StartTimestamp"]) / 1000))
    title.append("  " + ", ".join(facts), "dim")
    succession = execution.succession
    if succession is not None and succession.name != name:
        title.append(
            f"\nexecution: {printable(succession.name)}, after {succession.number:,} earlier"
        )
    if execution.successor_name is not None:
        title.append(f"\ncontinued as: {printable(execution.successor_name)}")
    if execution.is_asked_to_cancel:
        title.append("\nasked to cancel", "yellow")
    if (custom_state := execution.custom_state) is not None:
        title.append("\nstate: " + brief(json.dumps(custom_state, ensure_ascii=False), 400))
    if execution.error:
        title.append("\n" + brief(str(DurableError.as_raised(execution.error)), 400), "red")
    for error in execution.earlier_errors:
        title.append("\nretried after: " + brief(str(DurableError.as_raised(error)), 200), "dim")
    for path, error in failed_undo_steps(execution):
        reason = brief(str(DurableError.as_raised(error, path)), 200)
        title.append(f"\nnot undone: {reason}", "red")
    for reason in abandoned_undos(execution):
        title.append(f"\nnot undone: {brief(reason, 200)}", "red")
    tree, outline = Tree(title, guide_style="dim"), Outline(execution)

    def add(branch: Tree, operations: list[Operation]) -> None:
        for operation in operations:
            twig = branch.add(_line(outline, operation))
            children = outline.children[operation.id]
            add_some(twig, outline.failed_items(operation))
            if unfold or not outline.is_folded(operation):
                add(twig, children)
                continue
            notable = [each for each in children if each.status != "SUCCEEDED"]
            notable += [item for each in children for item in outline.failed_items(each)]
            add_some(twig, sorted(notable, key=lambda each: each.status != "FAILED"))
            if slowest := outline.slowest(operation):
                times = (f"{brief(outline.label(e))} {duration_text(took)}" for took, e in slowest)
                twig.add(Text(f"slowest: {', '.join(times)}", "dim"))

    def add_some(branch: Tree, operations: list[Operation]) -> None:
        shown = operations if unfold else operations[:_MOST_OF_A_FOLD]
        add(branch, shown)
        if len(operations) > len(shown):
            branch.add(Text(f"and {len(operations) - len(shown)} more", "dim"))

    add(tree, outline.children[None])
    messages = never_received(execution)
    shown = messages if unfold else messages[:_MOST_MESSAGES]
    label = "not received yet" if execution.status == "RUNNING" else "never received"
    for inbox, text in shown:
        tree.add(Text.assemble(_MIXED, f" {brief(inbox)}  ", (label, "yellow"), f"  {brief(text)}"))
    if len(messages) > len(shown):
        tree.add(Text(f"and {len(messages) - len(shown)} more messages", "dim"))
    return tree


def tree_text(name: str, execution: Execution) -> str:
    file = io.StringIO()
    Console(file=file, width=200, color_system=None).print(
        draw_tree(name, execution, execution.status)
    )
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def _line(outline: Outline, operation: Operation) -> Text:
    if operation.subtype == Kinds.CANCELLATION.subtype:
        return Text.assemble(_MIXED, " ", ("Cancelled was raised here", "yellow"))
    mark, style = _MARKS.get(operation.status, _BAD)
    if (status := outline.status(operation)) != operation.status.lower():
        mark, style = _MIXED
    line = Text.assemble((mark, style), " ", brief(outline.label(operation)), "  ")
    line.append(printable(status), style)
    if tally := outline.tally(operation):
        line.append(f"  {tally}", "bold")
    facts = [_KINDS.get(operation.type, operation.type.lower())]
    if operation.subtype == Kinds.PART.subtype:
        facts = ["part"]
    elif operation.subtype in _STARTS_RUN:
        facts = [_STARTS_RUN[operation.subtype]]
    if operation.attempts > 1 or (operation.attempts and not operation.ended):
        facts.append(f"{operation.attempts} attempt{'s' * (operation.attempts > 1)}")
    if operation.started and operation.ended:
        facts.append(duration_text((operation.ended - operation.started).total_seconds()))
    facts += outline.deadlines(operation)
    line.append("  " + ", ".join(filter(None, facts)), "dim")
    if operation.subtype == Kinds.RECEIVE.subtype and operation.payload:
        line.append(f"  {brief(operation.payload)}")
    if operation.subtype in _STARTS_RUN and operation.payload:
        line.append(f"  started {brief(str(operation.result))}")
    shown_below = any(each.error for each in outline.children[operation.id])
    if (error := operation.error) and not shown_below:
        line.append("  " + brief(f"{error.error_type}: {error.message}"), "red")
    return line
