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
from durable_local._views.operations import Operation
from durable_local._views.outline import Outline
from durable_local._views.text import brief, duration_text, plural, printable
from durable_local._views.undos import abandoned_undos, failed_undo_steps

_MAX_ITEMS_WHEN_FOLDED = 5
_MAX_MESSAGES = 20

# Each line begins with one of these marks, which is a symbol and its color.
_GOOD = ("✓", "green")
_BAD = ("✗", "red")
_OPEN = ("…", "yellow")
_MIXED = ("!", "yellow")
_MARKS = {"SUCCEEDED": _GOOD, "STARTED": _OPEN, "PENDING": _OPEN, "READY": _OPEN}

# An operation is called by its type in lower case, unless its subtype or its type is listed here.
_WORDS_BY_SUBTYPE = {
    Kinds.PART.subtype: "part",
    Kinds.SPAWN.subtype: "spawn",
    Kinds.SUCCESSOR.subtype: "",
}
_WORDS_BY_TYPE = {"CHAINED_INVOKE": "invoke", "CONTEXT": ""}

_SUBTYPES_THAT_START_RUNS = (Kinds.SPAWN.subtype, Kinds.SUCCESSOR.subtype)
_STATE_STYLES = {"succeeded": "green", "failed": "red", "timed_out": "red"}


def state_style(state: str) -> str:
    """Return the color in which a run's state is shown."""
    return _STATE_STYLES.get(state.lower(), "yellow")


def draw_tree(name: str, execution: Execution, state: str, unfold: bool = False) -> Tree:
    """Return a run's tree. Large batches and long lists are summarized, unless `unfold` is set."""
    tree = Tree(_title(name, execution, state), guide_style="dim")
    outline = Outline(execution)
    _add_operations(tree, outline.children[None], outline, unfold)
    _add_unreceived_messages(tree, execution, unfold)
    return tree


def tree_text(name: str, execution: Execution) -> str:
    """Return a run's tree as plain text, without colors."""
    file = io.StringIO()
    console = Console(file=file, width=200, color_system=None)
    console.print(draw_tree(name, execution, execution.status))
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def _title(name: str, execution: Execution, state: str) -> Text:
    """Return the lines above the operations, which are about the run as a whole."""
    title = Text.assemble((printable(name), "bold"), "  ", (state.lower(), state_style(state)))
    details = [plural(execution.invocations, "invocation")]
    record = execution.operations[execution.id]
    if "EndTimestamp" in record:
        milliseconds = record["EndTimestamp"] - record["StartTimestamp"]
        details.append(duration_text(milliseconds / 1000))
    title.append("  " + ", ".join(details), "dim")

    succession = execution.succession
    if succession is not None and succession.name != name:
        title.append(
            f"\nexecution: {printable(succession.name)}, after {succession.number:,} earlier"
        )
    if execution.successor_name is not None:
        title.append(f"\ncontinued as: {printable(execution.successor_name)}")
    if execution.is_asked_to_cancel:
        title.append("\nasked to cancel", "yellow")
    custom_state = execution.custom_state
    if custom_state is not None:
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
    return title


def _add_operations(
    parent: Tree, operations: list[Operation], outline: Outline, unfold: bool
) -> None:
    """Add a node for each operation, with what lies below it."""
    for operation in operations:
        node = parent.add(_line(outline, operation))
        _add_first_few(node, outline.failed_items(operation), outline, unfold)
        if unfold or not outline.is_folded(operation):
            _add_operations(node, outline.children[operation.id], outline, unfold)
        else:
            _add_summary(node, operation, outline)


def _add_first_few(
    parent: Tree, operations: list[Operation], outline: Outline, unfold: bool
) -> None:
    shown = operations if unfold else operations[:_MAX_ITEMS_WHEN_FOLDED]
    _add_operations(parent, shown, outline, unfold)
    if len(operations) > len(shown):
        parent.add(Text(f"and {len(operations) - len(shown)} more", "dim"))


def _add_summary(node: Tree, batch: Operation, outline: Outline) -> None:
    """Add the items of a folded batch that have not succeeded, and name its slowest."""
    children = outline.children[batch.id]
    notable = [child for child in children if child.status != "SUCCEEDED"]
    for child in children:
        notable += outline.failed_items(child)
    failed_first = sorted(notable, key=lambda item: item.status != "FAILED")
    _add_first_few(node, failed_first, outline, unfold=False)

    slowest = [
        f"{brief(outline.label(item))} {duration_text(seconds)}"
        for seconds, item in outline.slowest(batch)
    ]
    if slowest:
        node.add(Text(f"slowest: {', '.join(slowest)}", "dim"))


def _add_unreceived_messages(tree: Tree, execution: Execution, unfold: bool) -> None:
    messages = never_received(execution)
    shown = messages if unfold else messages[:_MAX_MESSAGES]
    label = "not received yet" if execution.status == "RUNNING" else "never received"
    for inbox, text in shown:
        tree.add(Text.assemble(_MIXED, f" {brief(inbox)}  ", (label, "yellow"), f"  {brief(text)}"))
    if len(messages) > len(shown):
        tree.add(Text(f"and {len(messages) - len(shown)} more messages", "dim"))


def _line(outline: Outline, operation: Operation) -> Text:
    """Return an operation's line, such as `✓ charge  succeeded  step, 2 attempts, 1.2 s`."""
    if operation.subtype == Kinds.CANCELLATION.subtype:
        return Text.assemble(_MIXED, " ", ("Cancelled was raised here", "yellow"))

    status = outline.status(operation)
    if status == operation.status.lower():
        mark, style = _MARKS.get(operation.status, _BAD)
    else:
        mark, style = _MIXED
    line = Text.assemble((mark, style), " ", brief(outline.label(operation)), "  ")
    line.append(printable(status), style)
    tally = outline.tally(operation)
    if tally:
        line.append(f"  {tally}", "bold")
    line.append("  " + ", ".join(_details(outline, operation)), "dim")

    if operation.subtype == Kinds.RECEIVE.subtype and operation.payload:
        line.append(f"  {brief(operation.payload)}")
    if operation.subtype in _SUBTYPES_THAT_START_RUNS and operation.payload:
        line.append(f"  started {brief(str(operation.result))}")
    error = operation.error
    is_error_shown_below = any(child.error for child in outline.children[operation.id])
    if error and not is_error_shown_below:
        line.append("  " + brief(f"{error.error_type}: {error.message}"), "red")
    return line


def _details(outline: Outline, operation: Operation) -> list[str]:
    """Return the phrases for an operation's kind, attempts, duration and deadlines."""
    details = []
    if operation.subtype in _WORDS_BY_SUBTYPE:
        kind = _WORDS_BY_SUBTYPE[operation.subtype]
    else:
        kind = _WORDS_BY_TYPE.get(operation.type, operation.type.lower())
    if kind:
        details.append(kind)
    if operation.attempts > 1 or (operation.attempts and not operation.ended):
        details.append(plural(operation.attempts, "attempt"))
    if operation.started and operation.ended:
        details.append(duration_text((operation.ended - operation.started).total_seconds()))
    return details + outline.deadlines(operation)
