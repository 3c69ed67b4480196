"""What the commands have in common: the store, errors, and the commands that they suggest."""

import json
import re
import sys
from collections import Counter
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import click
from click.core import ParameterSource

from durable_core import RunNotFoundError
from durable_local._cloud.runner import open_deployment
from durable_local._runs.hints import command, describe_wait
from durable_local._runs.local import LocalSource
from durable_local._runs.run import OpenCallback, Run, is_given_up
from durable_local._service.database import DEFAULT_STORE
from durable_local._service.service import LocalService
from durable_local._service.store import RunLog, Store, StoredRun
from durable_local._views.messages import awaited_inboxes
from durable_local._views.text import as_json, printable

if TYPE_CHECKING:
    from durable_local._cloud.deployment import Deployment

_MOST_HINTS = 10
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_PART = r"\s*(\d+(?:\.\d+)?)\s*([smhdw]|$)"
_SIZE = r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i)?)?b?"

store_option = click.option(
    "--store", default=DEFAULT_STORE, show_default=True, metavar="PATH", help="The SQLite store."
)
aws_option = click.option(
    "--aws", metavar="FUNCTION[:QUALIFIER]", help="A function on AWS, in place of the store."
)
json_option = click.option("--json", "wants_json", is_flag=True, help="Print JSON.")


class BadUsage(click.ClickException):
    exit_code = 2

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class Opened(NamedTuple):
    row: StoredRun
    log: RunLog
    service: LocalService
    run: Run


def existing_store(path: str) -> Store | None:
    """Looking never creates a store."""
    return Store(path) if Path(path).exists() else None


def find_run(store: str, name: str) -> tuple[StoredRun, RunLog]:
    """Find a run by its name, or by that of its last execution."""
    opened = existing_store(store)
    if opened is not None:
        row = opened.find(name)
        if row is not None:
            return row, RunLog(opened, row)
        link = opened.find_link(name)
        if link is not None and link.ends is None:
            return link.run, RunLog(opened, link.run)
        if link is not None:
            raise BadUsage(
                f"{name!r} is an earlier execution of the run {link.run.name!r}, and can only be "
                "looked at. Give the run's name."
            )
    raise BadUsage(f"There is no run named {name!r} in {store}. Try: {command(store, 'list')}")


def find_earlier_execution(place: "Place", name: str) -> Run | None:
    """Return the execution of a local chain that has this name, if it has handed over."""
    opened = existing_store(place) if isinstance(place, str) else None
    if opened is None or opened.find(name) is not None:
        return None
    link = opened.find_link(name)
    if link is None or link.ends is None:
        return None
    return Run(name, LocalSource(LocalService(RunLog(opened, link.run).read_link(link))))


def open_run(store: str, name: str) -> Opened:
    """Open a stored run without its handler."""
    row, log = find_run(store, name)
    service = LocalService(log)
    return Opened(row, log, service, Run(row.name, LocalSource(service)))


Place: TypeAlias = "str | Deployment"
"""Where runs are: the path of a store, or a function on AWS."""


def place_of(store: str, aws: str | None) -> Place:
    if aws is None:
        return store
    refuse_with_aws("store")
    return open_deployment(aws)


def refuse_with_aws(*names: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        if (
            option.name in names
            and context.get_parameter_source(option.name) is not ParameterSource.DEFAULT
        ):
            raise BadUsage(f"{option.opts[0]} is for local runs, and cannot go with --aws.")


def look_at(place: Place, name: str, is_glance: bool = False) -> Run:
    """A run, local or on AWS, for a command that runs none of its code."""
    if isinstance(place, str):
        return open_run(place, name).run
    try:
        source = place.find(name)
    except RunNotFoundError as error:
        raise BadUsage(f"{error} Try: {command(place, 'list')}") from None
    source.take_snapshot(is_glance)
    return Run(name, source)


def read_duration(duration: str) -> float:
    if not re.fullmatch(f"(?:{_PART})+", text := duration.strip().lower()):
        raise BadUsage(f"{duration!r} is not a duration. Write it like 90s, 15m, 1h30m or 3d.")
    return sum(float(count) * _SECONDS[unit or "s"] for count, unit in re.findall(_PART, text))


def read_size(size: str) -> int:
    """Return a size in bytes. GB and G are powers of 1000, and GiB is a power of 1024."""
    match = re.fullmatch(_SIZE, size.strip().lower())
    if match is None:
        raise BadUsage(f"{size!r} is not a size. Write it like 500MB, 10GB or 1.5GiB.")
    count, prefix, binary = match.groups()
    base = 1024 if binary else 1000
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(Decimal(count) * base**power)


def read_json(what: str, data: bytes | str) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not a JSON number")

    try:
        return json.loads(data, parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise BadUsage(f"{what} is not valid JSON: {error}") from None


def read_json_file(path: str) -> Any:
    try:
        return read_json(path, Path(path).read_bytes())
    except OSError as error:
        raise BadUsage(f"Cannot read {path}: {error.strerror}.") from None


def print_json(value: Any) -> None:
    click.echo(as_json(value).encode())


def print_rich(renderable: Any) -> None:
    from rich.console import Console

    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Only a terminal has a width to wrap at.
    console = Console(width=None if sys.stdout.isatty() else 1000)
    with console.capture() as capture:
        console.print(renderable, crop=False)
    click.echo("\n".join(line.rstrip() for line in capture.get().splitlines()), color=True)


def say(text: str) -> None:
    click.echo(printable(text, keep="\n"), err=True)


def say_what_was_not_read(run: Run) -> None:
    source = run.__durable__
    if source.unread_callees:
        count = f"{source.unread_callees:,} open parts or invokes"
        say(f"{count} were not searched for callbacks. Show one by its path.")


def blocked_reason(run: Run) -> str | None:
    """Return why a server has left a local run as it is, or None."""
    source = run.__durable__
    if isinstance(source, LocalSource):
        return source.service.log.blocked_reason()
    return None


def say_what_survives(place: Place, name: str, source: LocalSource) -> None:
    """Name the invoked functions that go on although the run has ended, if there are any."""
    functions = sorted({execution.function for execution in source.service.survivors()})
    if functions:
        stop = command(place, "stop", name)
        say(f"What it invoked is still running: {', '.join(functions)}. To stop that:\n  {stop}")


def say_what_next(place: Place, run: Run, was_run_here: bool = False) -> None:
    """Suggest the commands with which the run can go on.

    `was_run_here` says that this very command has run the handler, and so knows where it is.
    """
    reason = blocked_reason(run)
    if reason is not None:
        say(f"It is blocked: {reason}\nA server whose code matches its history takes it up again.")
        return
    source = run.__durable__
    if isinstance(source, LocalSource):
        if source.service.retry_refusal is not None:
            say(f"A server refused to retry it: {source.service.retry_refusal}")
        say_what_survives(place, run.name, source)
    state = source.state()
    callbacks = [callback for callback in run.callbacks if not is_given_up(callback)]
    say_what_was_not_read(run)  # Only the search for callbacks finds that out.
    if isinstance(source, LocalSource):
        overdue = source.service.overdue_callbacks()  # An answer to these would be refused.
        callbacks = [callback for callback in callbacks if callback.id not in overdue]

    if state == "waiting":
        for inbox in awaited_inboxes(source.read())[:_MOST_HINTS]:
            send = command(place, "send", run.name, inbox, "TEXT")
            say(f"It is waiting for a message. To send one:\n  {send}")
    is_ready = state in ("interrupted", "ready")
    if callbacks and not is_ready:
        _say_how_to_answer(place, run.name, callbacks)

    if not (isinstance(source, LocalSource) and isinstance(place, str)):
        return  # AWS goes on by itself.
    if not is_ready and state != "waiting":
        return
    wait = None
    if not is_ready:
        wait = describe_wait(source.service)
    if wait:
        say(wait)
    row, _ = find_run(place, run.name)
    if not was_run_here and row.function is not None:
        say(f"A client started {run.name}. It goes on while durable serve serves {row.function}.")
        return
    if not was_run_here and row.source is None:
        say(f"A script or a notebook started {run.name}. Run that again, by this name, to go on.")
        return
    _say_how_to_resume(
        place,
        run.name,
        awaits_timer=bool(wait) and not _is_wait_over(source.service),
        awaits_callback=bool(callbacks) and not is_ready,
    )


def _say_how_to_resume(store: str, name: str, awaits_timer: bool, awaits_callback: bool) -> None:
    resume = command(store, "resume", name)
    if awaits_timer:
        skip = command(store, "resume", name, options=("--skip-waits",))
        say(f"To go on then:\n  {resume}\nOr now:\n  {skip}")
    elif awaits_callback:
        say(f"Then:\n  {resume}")
    else:
        say(f"To go on:\n  {resume}")


def _is_wait_over(service: LocalService) -> bool:
    timer = service.next_awaited_timer()
    return timer is None or timer[0] <= service.now()


def _say_how_to_answer(place: Place, name: str, callbacks: list[OpenCallback]) -> None:
    names = Counter(callback.name for callback in callbacks)
    paths = Counter(callback.path for callback in callbacks)
    say("It is waiting for a callback. To answer:")
    for callback in callbacks[:_MOST_HINTS]:
        key = callback.id
        if callback.name and callback.name.isprintable() and names[callback.name] == 1:
            key = callback.name
        elif callback.path.isprintable() and paths[callback.path] == 1:
            key = callback.path
        say("  " + command(place, "callback succeed", name, key, options=("--result", "TEXT")))
    if len(callbacks) > _MOST_HINTS:
        say(f"  and {len(callbacks) - _MOST_HINTS} more")
