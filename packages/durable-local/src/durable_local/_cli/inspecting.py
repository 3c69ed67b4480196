"""The commands that only look: list, show and history."""

import json
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from durable_core import DurableError, SerializationError
from durable_core.extend.hosts import Kinds, moment
from durable_local._cli.shared import (
    BadUsage,
    aws_option,
    blocked_reason,
    existing_store,
    find_earlier_execution,
    json_option,
    look_at,
    place_of,
    print_json,
    print_rich,
    read_duration,
    read_json_file,
    say,
    say_what_next,
    say_what_was_not_read,
    store_option,
)
from durable_local._runs.run import Run
from durable_local._runs.saved import SavedSource
from durable_local._service.execution import Execution, RunStatus
from durable_local._service.log import state_of
from durable_local._service.store import RunLog, Store, StoredRun, size_of, states_with, status_in
from durable_local._views.deadlines import deadline_of
from durable_local._views.messages import never_received
from durable_local._views.operations import Operation, history_of, with_parts
from durable_local._views.text import brief, printable, size_text

if TYPE_CHECKING:
    from durable_local._cloud.deployment import Deployment

_BLOCKED = "BLOCKED"


@click.command("list")
@click.option(
    "--status",
    type=click.Choice([*(status.value for status in RunStatus), _BLOCKED], case_sensitive=False),
    help="Only runs with this status. A run that waits or is blocked counts as running.",
)
@click.option("--since", metavar="DURATION", help="Only runs that started within this time, as 2d.")
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="Only the newest N runs.")
@json_option
@store_option
@aws_option
def list_runs(
    status: str | None,
    since: str | None,
    limit: int | None,
    wants_json: bool,
    store: str,
    aws: str | None,
) -> None:
    """List the runs."""
    earliest = 0.0
    if since is not None:
        earliest = max(0.0, time.time() - read_duration(since))
    if not isinstance(place := place_of(store, aws), str):
        runs = _list_cloud(place, status, earliest, limit)
    else:
        opened = existing_store(store)
        runs = _list_store(opened, status, earliest, limit) if opened else []
    if wants_json:
        return print_json(runs)
    if isinstance(place, str) and opened and (cached := size_of(opened.beside("cache"))):
        say(f"Cached results take {size_text(cached)}.")
    if not runs:
        which = "such runs" if status or since else "runs"
        return say(f"There are no {which} in {aws or store}.")
    _print_runs(runs)
    for run in runs:
        if run.get("blocked"):
            say(f"{run['name']} is blocked: {run['blocked']}")
    return None


@click.command()
@click.argument("name")
@click.argument("path", required=False)
@click.option("--all", "unfold", is_flag=True, help="Show every item of a large map.")
@click.option("--timeline", metavar="FILE.html", help="Also write a picture of what ran when.")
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
    """Draw a run's operations, or print the result or traceback of the one at PATH.

    The PATH of a part of a map on Lambdas, such as 'count[0-29]', draws that part. NAME may also
    be a file that durable history --json or the AWS command line has written.
    """
    from durable_local._views.timeline import timeline_page
    from durable_local._views.tree import draw_tree

    place = place_of(store, aws)
    saved = _saved_run(store, name) if aws is None else None
    saved = saved or find_earlier_execution(place, name)
    run = saved or look_at(place, name, is_glance=True)
    source = run.__durable__
    root = source.read_with_messages() if path is None else source.read(path)
    state = source.state()
    if timeline:
        try:
            Path(timeline).write_text(timeline_page(name, root, state), encoding="utf-8")
        except OSError as error:
            raise BadUsage(f"Cannot write {timeline}: {error.strerror}.") from None
        say(f"Wrote {timeline}")
    if path is not None:
        try:
            operation = run.operation(path)
        except LookupError as error:
            raise BadUsage(str(error)) from None
        if not wants_json and (part := _part_of(root, operation)):
            return print_rich(draw_tree(operation.path, part, part.status, unfold))
        if (
            operation.type in ("STEP", "CONTEXT")
            and operation.payload
            and operation.subtype != Kinds.RECEIVE.subtype
        ):
            with suppress(SerializationError):  # it lies in the handler's own store
                operation = replace(operation, payload=root.reader.get_text(operation.payload))
        return print_json(_facts(operation)) if wants_json else _show_operation(operation)
    if wants_json:
        callbacks = [{"id": c.id, "name": c.name, "path": c.path} for c in run.callbacks]
        say_what_was_not_read(run)
        return print_json(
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
                "unreceived": [each._asdict() for each in never_received(root)],
                "operations": [_facts(each) for each in run.operations],
            }
        )
    print_rich(draw_tree(name, root, state, unfold))
    _show_handlers_traceback(run.error)
    return None if saved else say_what_next(place, run)


@click.command()
@click.argument("name")
@json_option
@store_option
@aws_option
def history(name: str, wants_json: bool, store: str, aws: str | None) -> None:
    """Print a run's events. With --json they are in the service's shape, for durable replay."""
    place = place_of(store, aws)
    run = find_earlier_execution(place, name) or look_at(place, name)
    execution = run.__durable__.read()
    if execution.succession is not None and execution.name != name:
        say(f"These are the events of its last execution, {execution.name}.")
    events = history_of(execution, has_facts=True)
    if wants_json:
        return print_json(events)
    for event in events:
        id = event.get("Id", execution.id)
        is_live = id != execution.id and id in execution.operations
        path = execution.path(id) if is_live else execution.facts.get(id, {}).get("Path", "")
        when = f"{event['EventTimestamp'].astimezone():%Y-%m-%d %H:%M:%S.%f}"[:-3]
        line = f"{event['EventId']:>4}  {when}  {printable(event['EventType']):<23} "
        parts = (path, _gist(event[f"{event['EventType']}Details"]))
        click.echo((line + "  ".join(brief(part, 80) for part in parts if part)).rstrip())
    return None


def _part_of(root: Execution, operation: Operation) -> Execution | None:
    owner = next(each for each in with_parts(root) if each.arn == operation.execution_arn)
    return owner.callees.get(operation.id) if operation.subtype == Kinds.PART.subtype else None


def _saved_run(store: str, name: str) -> Run | None:
    if not name.lower().endswith(".json"):
        return None
    opened = existing_store(store)
    return None if opened and opened.find(name) else Run(name, SavedSource(read_json_file(name)))


def _print_runs(runs: list[dict[str, Any]]) -> None:
    # Here and below, since rich is slow to import, and most commands draw nothing.
    from durable_local._views.columns import draw_columns
    from durable_local._views.tree import state_style

    rows = [[(heading, "bold") for heading in ("NAME", "STATE", "STARTED", "SIZE", "HANDLER")]]
    for run in runs:
        rows.append(
            [
                (printable(run["name"]), ""),
                (printable(run["state"]), state_style(run["state"])),
                (f"{run['started'].astimezone():%Y-%m-%d %H:%M:%S}", ""),
                (size_text(run["bytes"]) if "bytes" in run else "", ""),
                (printable(Path(run["handler"] or "").name), ""),
            ]
        )
    print_rich(draw_columns(rows))


def _list_store(
    store: Store, status: str | None, earliest: float, limit: int | None
) -> list[dict[str, Any]]:
    """Return the facts of the newest runs that match, with the newest last."""
    only_blocked = status == _BLOCKED
    states = None if only_blocked else states_with(status)
    rows = store.newest_runs(None, states, int(1000 * earliest), limit, only_blocked)
    return [_run_facts(store, row) for row in sorted(rows, key=lambda row: row.id)]


def _list_cloud(
    deployment: "Deployment", status: str | None, earliest: float, limit: int | None
) -> list[dict[str, Any]]:
    """Return the facts of the newest executions that match, with the newest last."""
    runs = [
        run
        for run in map(_cloud_facts, deployment.runs())
        if status in (None, run["status"]) and run["started"].timestamp() >= earliest
    ]
    return runs if limit is None else runs[-limit:]


def _cloud_facts(described: dict[str, Any]) -> dict[str, Any]:
    return {
        "name": described["DurableExecutionName"],
        "status": described["Status"],
        "state": described["Status"].lower(),
        "started": described["StartTimestamp"],
        "handler": described.get("FunctionArn", "").split(":function:", 1)[-1],
    }


def _run_facts(store: Store, row: StoredRun) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "name": row.name,
        "status": status_in(row.state),
        "blocked": row.blocked,
        "bytes": RunLog(store, row).size(),
    }
    try:
        return facts | {
            "state": state_of(row.state, RunLog(store, row)),
            "started": moment(row.started),
            "handler": str(json.loads(row.source)["handler"]) if row.source else row.function,
        }
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        return facts | {"status": None, "state": "damaged", "started": moment(0), "handler": None}


def _gist(details: dict[str, Any]) -> str:
    if error := details.get("Error", {}).get("Payload"):
        return f"{error.get('ErrorType')}: {error.get('ErrorMessage')}"
    return str(details.get("Result", details.get("Input", {})).get("Payload", ""))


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
    if error := operation.error:
        click.echo(printable(error.stack_trace or str(error), keep="\n"))
    elif operation.payload is not None:
        print_json(_stored_value(operation))


def _stored_value(operation: Operation) -> Any:
    """Tags stay as they are stored, since the handler's classes are not loaded here."""
    if operation.payload is None or operation.type == "CALLBACK":
        return operation.payload
    try:
        return json.loads(operation.payload)
    except ValueError:
        return operation.payload


def _facts(operation: Operation) -> dict[str, Any]:
    facts = vars(operation) | {"result": _stored_value(operation)}
    del facts["execution_arn"], facts["payload"], facts["facts"], facts["_execution"]
    deadline = deadline_of(operation._execution, operation.id)  # noqa: SLF001
    return facts | {"error": _error_facts(operation.error), "deadline": deadline}


def _error_facts(error: DurableError | None) -> dict[str, str] | None:
    fields = ("error_type", "message", "path", "stack_trace")
    return {field: getattr(error, field) for field in fields} if error else None
