"""The commands that look at one run: show and history."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from durable_core import DurableError, SerializationError
from durable_core.extend.hosts import Kinds
from durable_local._cli.next_steps import blocked_reason, say_what_next, say_what_was_not_read
from durable_local._cli.places import existing_store, find_earlier_execution, look_at, place_of
from durable_local._cli.shared import (
    BadUsage,
    aws_option,
    json_option,
    print_json,
    print_rich,
    read_json_file,
    say,
    store_option,
)
from durable_local._runs.run import Run
from durable_local._runs.saved import SavedSource
from durable_local._service.execution import Execution
from durable_local._views.deadlines import deadline_of
from durable_local._views.messages import never_received
from durable_local._views.operations import Operation, history_of, with_parts
from durable_local._views.text import brief, printable

# `show --json` leaves these fields of an `Operation` out.
_UNLISTED_FIELDS = ("execution_arn", "payload", "facts", "_execution")


@click.command()
@click.argument("name")
@click.argument("path", required=False)
@click.option("--all", "unfold", is_flag=True, help="Show every item of a large map.")
@click.option(
    "--timeline", metavar="FILE.html", help="Also write a web page that shows what ran when."
)
@json_option
@store_option
@aws_option
def show(
    name: str,
    path: str | None,
    unfold: bool,
    timeline: str | None,
    wants_json: bool,
    store: str,
    aws: str | None,
) -> None:
    """Show a run's operations, or the result of one.

    With a PATH, such as 'count[17]/parse', print that operation's result or traceback. If the PATH
    is a part of a map on Lambdas, such as 'count[0-29]', show the operations of that part.

    NAME may also be a history file, written by durable history --json or by the AWS command line.
    """
    place = place_of(store, aws)
    # A saved history and an earlier execution of a chain can only be looked at, and never go on.
    read_only_run = None
    if aws is None:
        read_only_run = _saved_run(store, name) or find_earlier_execution(place, name)
    run = read_only_run or look_at(place, name, is_glance=True)
    source = run.__durable__
    root = source.read_with_messages() if path is None else source.read(path)
    state = source.state()
    if timeline:
        _write_timeline(timeline, name, root, state)

    if path is not None:
        _show_path(run, root, path, unfold, wants_json)
    elif wants_json:
        _print_run_as_json(name, run, root, state)
    else:
        _print_tree(name, root, state, unfold)
        _show_handlers_traceback(run.error)
        if read_only_run is None:
            say_what_next(place, run)


@click.command()
@click.argument("name")
@json_option
@store_option
@aws_option
def history(name: str, wants_json: bool, store: str, aws: str | None) -> None:
    """Print a run's events.

    With --json, they are in the format that Lambda uses, which durable replay can read.
    """
    place = place_of(store, aws)
    run = find_earlier_execution(place, name) or look_at(place, name)
    execution = run.__durable__.read()
    if execution.succession is not None and execution.name != name:
        say(f"These are the events of its last execution, {execution.name}.")
    events = history_of(execution, has_facts=True)
    if wants_json:
        print_json(events)
        return
    for event in events:
        click.echo(_event_line(execution, event))


def _event_line(execution: Execution, event: dict[str, Any]) -> str:
    """Return an event's number, time, type, path and gist, as one line."""
    id = event.get("Id", execution.id)
    if id != execution.id and id in execution.operations:
        path = execution.path(id)
    else:
        # The event is about the execution itself, or about an operation that it no longer has.
        path = execution.facts.get(id, {}).get("Path", "")
    gist = _gist(event[f"{event['EventType']}Details"])
    description = "  ".join(brief(text, 80) for text in (path, gist) if text)

    local_time = event["EventTimestamp"].astimezone()
    when = f"{local_time:%Y-%m-%d %H:%M:%S}.{local_time.microsecond // 1000:03}"
    line = f"{event['EventId']:>4}  {when}  {printable(event['EventType']):<23} {description}"
    return line.rstrip()


def _saved_run(store: str, name: str) -> Run | None:
    """Return the run in the JSON file that `name` names, unless a stored run has that very name."""
    if not name.lower().endswith(".json"):
        return None
    opened = existing_store(store)
    if opened and opened.find(name):
        return None
    return Run(name, SavedSource(read_json_file(name)))


def _write_timeline(file: str, name: str, execution: Execution, state: str) -> None:
    from durable_local._views.timeline import timeline_page  # No other command needs it.

    try:
        Path(file).write_text(timeline_page(name, execution, state), encoding="utf-8")
    except OSError as error:
        raise BadUsage(f"Cannot write {file}: {error.strerror}.") from None
    say(f"Wrote {file}")


def _print_tree(name: str, execution: Execution, state: str, unfold: bool) -> None:
    # This is imported here, since rich is slow to import, and most commands draw nothing.
    from durable_local._views.tree import draw_tree

    print_rich(draw_tree(name, execution, state, unfold))


def _print_run_as_json(name: str, run: Run, root: Execution, state: str) -> None:
    callbacks = [
        {"id": callback.id, "name": callback.name, "path": callback.path}
        for callback in run.callbacks
    ]
    say_what_was_not_read(run)
    print_json(
        {
            "name": name,
            "status": run.status,
            "state": state,
            "blocked": blocked_reason(run),
            "custom_state": root.custom_state,
            "execution": root.name,
            "continued_as": root.successor_name,
            "asked_to_cancel": root.is_asked_to_cancel,
            "result": run.result,
            "error": _error_facts(run.error),
            "invocations": run.invocations,
            "callbacks": callbacks,
            "unreceived": [message._asdict() for message in never_received(root)],
            "operations": [_operation_facts(operation) for operation in run.operations],
        }
    )


def _show_path(run: Run, root: Execution, path: str, unfold: bool, wants_json: bool) -> None:
    """Print the result or the traceback of the operation at a path, or the tree of a part."""
    try:
        operation = run.operation(path)
    except LookupError as error:
        raise BadUsage(str(error)) from None
    if wants_json:
        print_json(_operation_facts(_with_full_payload(root, operation)))
        return
    part = _part_of(root, operation)
    if part is not None:
        _print_tree(operation.path, part, part.status, unfold)
    else:
        _show_operation(_with_full_payload(root, operation))


def _part_of(root: Execution, operation: Operation) -> Execution | None:
    """Return the execution that runs a part of a map, or None for any other operation."""
    if operation.subtype != Kinds.PART.subtype:
        return None
    for owner in with_parts(root):
        if owner.arn == operation.execution_arn:
            return owner.callees.get(operation.id)
    return None


def _with_full_payload(root: Execution, operation: Operation) -> Operation:
    """Return an operation with the text of its result, where only a reference to that is stored."""
    if operation.type not in ("STEP", "CONTEXT") or not operation.payload:
        return operation
    if operation.subtype == Kinds.RECEIVE.subtype:
        return operation
    try:
        return replace(operation, payload=root.reader.get_text(operation.payload))
    except SerializationError:  # The text lies in a blob store that only the handler knows.
        return operation


def _gist(details: dict[str, Any]) -> str:
    """Return the error, the result or the input in an event's details, whichever comes first."""
    error = details.get("Error", {}).get("Payload")
    if error:
        return f"{error.get('ErrorType')}: {error.get('ErrorMessage')}"
    for key in ("Result", "Input"):
        if key in details:
            return str(details[key].get("Payload", ""))
    return ""


def _show_handlers_traceback(error: DurableError | None) -> None:
    """Print the traceback of a run's error, if the handler raised it outside any operation.

    Any other error has a path, and `durable show NAME PATH` prints its traceback.
    """
    if error is None or error.path or not error.stack_trace:
        return
    # These two have no path either, but carry the traceback of an item or a node.
    if not error.failure.raised_as.endswith((":BatchError", ":FlowError")):
        click.echo(printable(error.stack_trace, keep="\n"))


def _show_operation(operation: Operation) -> None:
    say(f"{operation.path}: {operation.status.lower()}")
    error = operation.error
    if error:
        click.echo(printable(error.stack_trace or str(error), keep="\n"))
    elif operation.payload is not None:
        print_json(_stored_value(operation))


def _stored_value(operation: Operation) -> Any:
    """Return an operation's result as plain JSON, or as text if it is not JSON.

    The tags that stand for other types stay as they are, since the handler's classes are not loaded
    here.
    """
    if operation.payload is None or operation.type == "CALLBACK":
        return operation.payload
    try:
        return json.loads(operation.payload)
    except ValueError:
        return operation.payload


def _operation_facts(operation: Operation) -> dict[str, Any]:
    """Return an operation as `show --json` prints it."""
    facts = {name: value for name, value in vars(operation).items() if name not in _UNLISTED_FIELDS}
    facts["error"] = _error_facts(operation.error)
    facts["result"] = _stored_value(operation)
    facts["deadline"] = deadline_of(operation._execution, operation.id)  # noqa: SLF001
    return facts


def _error_facts(error: DurableError | None) -> dict[str, str] | None:
    if not error:
        return None
    return {
        "error_type": error.error_type,
        "message": error.message,
        "path": error.path,
        "stack_trace": error.stack_trace,
    }
