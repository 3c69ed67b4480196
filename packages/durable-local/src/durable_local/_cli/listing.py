"""The command that lists the runs in a store, or of a function on AWS."""

import json
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from durable_core.extend.hosts import moment
from durable_local._cli.places import existing_store, place_of
from durable_local._cli.shared import (
    aws_option,
    json_option,
    print_json,
    print_rich,
    read_duration,
    say,
    store_option,
)
from durable_local._service.execution import RunStatus
from durable_local._service.log import state_of
from durable_local._service.run_log import RunLog, size_of
from durable_local._service.store import Store, states_with, status_in
from durable_local._service.tables import StoredRun
from durable_local._views.text import printable, size_text

if TYPE_CHECKING:
    from durable_local._cloud.deployment import Deployment

_BLOCKED = "BLOCKED"


@click.command("list")
@click.option(
    "--status",
    type=click.Choice([*(status.value for status in RunStatus), _BLOCKED], case_sensitive=False),
    help="List only the runs with this status. A waiting or blocked run counts as running.",
)
@click.option(
    "--since",
    metavar="DURATION",
    help="List only the runs that started within this time, such as 2d.",
)
@click.option(
    "--limit", type=click.IntRange(min=1), metavar="N", help="List only the newest N runs."
)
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
    """List the runs, with the newest last."""
    earliest = 0.0
    if since is not None:
        earliest = max(0.0, time.time() - read_duration(since))
    place = place_of(store, aws)
    opened = None
    if isinstance(place, str):
        opened = existing_store(store)
        runs = _list_store(opened, status, earliest, limit) if opened else []
    else:
        runs = _list_cloud(place, status, earliest, limit)
    if wants_json:
        print_json(runs)
        return

    if opened is not None:
        cached_bytes = size_of(opened.beside("cache"))
        if cached_bytes:
            say(f"Cached results take {size_text(cached_bytes)}.")
    if not runs:
        which = "such runs" if status or since else "runs"
        say(f"There are no {which} in {aws or store}.")
        return
    _print_runs(runs)
    for run in runs:
        if run.get("blocked"):
            say(f"{run['name']} is blocked: {run['blocked']}")


def _print_runs(runs: list[dict[str, Any]]) -> None:
    # These are imported here, since rich is slow to import, and most commands draw nothing.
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
    runs = []
    for summary in deployment.runs():
        run = _cloud_facts(summary)
        has_status = status is None or run["status"] == status
        if has_status and run["started"].timestamp() >= earliest:
            runs.append(run)
    if limit is None:
        return runs
    return runs[-limit:]


def _cloud_facts(summary: dict[str, Any]) -> dict[str, Any]:
    """Return a run's entry in the list, given AWS's summary of it."""
    return {
        "name": summary["DurableExecutionName"],
        "status": summary["Status"],
        "state": summary["Status"].lower(),
        "started": summary["StartTimestamp"],
        "handler": summary.get("FunctionArn", "").split(":function:", 1)[-1],
    }


def _run_facts(store: Store, row: StoredRun) -> dict[str, Any]:
    """Return a stored run's entry in the list. A damaged run is listed too, as such."""
    facts: dict[str, Any] = {
        "name": row.name,
        "status": status_in(row.state),
        "blocked": row.blocked,
        "bytes": RunLog(store, row).size(),
    }
    try:
        state = state_of(row.state, RunLog(store, row))
        started = moment(row.started)
        handler = row.function
        if row.source:
            handler = str(json.loads(row.source)["handler"])
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        return facts | {"status": None, "state": "damaged", "started": moment(0), "handler": None}
    return facts | {"state": state, "started": started, "handler": handler}
