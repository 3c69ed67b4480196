"""The commands that run a handler's code: run, resume, retry, advance and replay."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn

import click

from durable_core import Blobs, SerializationError
from durable_core.limits import INVOCATION_SECONDS
from durable_local._cli.loading import absolute_target, load_handler
from durable_local._cli.logs import show_logs, stdout_to_stderr
from durable_local._cli.next_steps import say_what_next
from durable_local._cli.places import OpenedRun, Place, existing_store, open_run, refuse_with_aws
from durable_local._cli.shared import (
    BadUsage,
    read_duration,
    read_json,
    read_json_file,
    say,
    store_option,
)
from durable_local._cloud.runner import open_deployment
from durable_local._errors import StoreError
from durable_local._retry.plan import plan_retry
from durable_local._retry.request import Refusal, RetryRequest
from durable_local._runner.jobs import Job, why_nothing_ran
from durable_local._runner.replay import find_difference
from durable_local._runner.source import Source
from durable_local._runs.hints import advise_retry, command
from durable_local._runs.run import Run
from durable_local._runs.saved import read_history
from durable_local._service.defaults import DEFAULT_STORE
from durable_local._service.execution import Execution, RunStatus
from durable_local._service.run_log import RunLog
from durable_local._views.operations import operations_of
from durable_local._views.outline import Outline
from durable_local._views.text import as_json, brief

_EXIT_SUCCEEDED = 0
_EXIT_FAILED = 1
_EXIT_WAITING = 3
_EXIT_INTERRUPTED = 130  # A shell gives this code to a program that Ctrl-C has ended.

Move = Callable[[Run], object]
"""What a command does to make a run go on, such as `Run.resume`."""


def conclude(run: Run, place: Place) -> NoReturn:
    """Print a run's result, its error or what it waits for, and exit with the matching code."""
    if run.status == RunStatus.SUCCEEDED:
        click.echo(as_json(run.result).encode())
        sys.exit(_EXIT_SUCCEEDED)
    if run.status == RunStatus.RUNNING:
        if run.__durable__.state() == "paused":
            say(f"{run.name} is paused.")
        say_what_next(place, run, was_run_here=True)
        sys.exit(_EXIT_WAITING)

    error = run.error
    if error:
        say(error.stack_trace)
    status = run.status.lower().replace("_", " ")
    say(f"{run.name} {status}: {error}")
    say(f"For its operations:\n  {command(place, 'show', run.name)}")
    if isinstance(place, str):
        say(advise_retry(place, run.__durable__.read()))
    sys.exit(_EXIT_FAILED)


def run_on_aws(function: str, event: Any, name: str | None, detach: bool) -> NoReturn:
    """Start a run of a deployed function. Unless `detach` is set, follow it and print its end."""
    deployment = open_deployment(function)
    try:
        name, source = deployment.start(event, name)
    except SerializationError as error:
        raise BadUsage(f"The input cannot be used: {error}") from None
    run = Run(name, source)
    how_to_look = f"To look at it:\n  {command(deployment, 'show', run.name)}"
    if detach:
        click.echo(run.name)
        say(how_to_look)
        sys.exit(_EXIT_SUCCEEDED)
    say(f"Run {run.name}")
    last_lines: dict[str, str] = {}

    def report_changes(execution: Execution) -> None:
        """Print a line for each top-level operation that has ended or progressed."""
        outline = Outline(execution)
        for operation in outline.children[None]:
            phrases = []
            if operation.ended:
                phrases.append(outline.status(operation))
            tally = outline.tally(operation)
            if tally:
                phrases.append(tally)
            line = ", ".join(phrases)
            if line and last_lines.get(operation.id) != line:
                last_lines[operation.id] = line
                say(f"{brief(operation.path)}: {line}")

    try:
        source.follow(report_changes)
    except KeyboardInterrupt:
        say(f"\nIt goes on running on AWS. {how_to_look}")
        sys.exit(_EXIT_INTERRUPTED)
    source.take_snapshot(is_glance=True)
    conclude(run, deployment)


skip_option = click.option(
    "--skip-waits",
    is_flag=True,
    help="Move the run's clock past each wait and retry delay, so that they take no real time.",
)

keep_option = click.option(
    "--keep",
    is_flag=True,
    help="Use the stored results of steps that you have edited, instead of refusing to continue.",
)


@click.command()
@click.argument("target", metavar="FILE.py[:HANDLER]", required=False)
@click.option(
    "--input",
    "text",
    default="{}",
    metavar="JSON|@FILE",
    help="The handler's event, as JSON or as @ and the path of a JSON file. The default is {}.",
)
@click.option("--name", help="The run's name. If a run already has this name, it is continued.")
@click.option(
    "--function",
    "functions",
    multiple=True,
    metavar="NAME=FILE.py[:HANDLER]",
    help="Provide a function that the handler invokes, spawns or continues as. May be repeated.",
)
@click.option(
    "--invocation-timeout",
    type=click.FloatRange(0, min_open=True),
    default=INVOCATION_SECONDS,
    show_default=True,
    metavar="SECONDS",
    help="How long one invocation may take.",
)
@click.option("--fresh", is_flag=True, help="Remove the run that has this --name, and start again.")
@click.option(
    "--strict", is_flag=True, help="Enforce Lambda's limits on sizes, times and operations."
)
@skip_option
@store_option
@click.option(
    "--aws",
    metavar="FUNCTION:QUALIFIER",
    help="Run a deployed function, such as orders:live, instead of a file.",
)
@click.option(
    "--detach", is_flag=True, help="With --aws, print the run's name and do not wait for it."
)
def run(
    target: str | None,
    text: str,
    name: str | None,
    functions: tuple[str, ...],
    invocation_timeout: float,
    fresh: bool,
    strict: bool,
    skip_waits: bool,
    store: str,
    aws: str | None,
    detach: bool,
) -> None:
    """Run a handler, and print its result.

    HANDLER is the name of a function in FILE.py. The default is "handler".
    """
    if text.startswith("@"):
        event = read_json_file(text.removeprefix("@"))
    else:
        event = read_json("--input", text)
    if (aws is None) == (target is None):
        raise BadUsage("Give either a handler, as FILE.py[:HANDLER], or --aws FUNCTION:QUALIFIER.")
    if aws is not None:
        refuse_with_aws("functions", "invocation_timeout", "fresh", "strict", "skip_waits", "store")
        run_on_aws(aws, event, name, detach)
    assert target
    if detach:
        raise BadUsage("--detach goes with --aws. A local run lasts only as long as its command.")
    source = Source(target, _read_functions(functions), os.getcwd(), invocation_timeout, strict)
    _drive(
        source, event, name, store, Run.resume, skip_waits, if_known="remove" if fresh else "check"
    )


def _read_functions(arguments: tuple[str, ...]) -> dict[str, str]:
    """Return the absolute target of each --function, by the function's name."""
    if not all("=" in argument for argument in arguments):
        raise BadUsage("--function takes NAME=FILE.py[:HANDLER].")
    targets = {}
    for argument in arguments:
        name, _, target = argument.partition("=")
        targets[name] = absolute_target(target)
    return targets


@click.command()
@click.argument("name")
@keep_option
@skip_option
@store_option
def resume(name: str, keep: bool, skip_waits: bool, store: str) -> None:
    """Continue a run that is waiting or was interrupted.

    The run keeps the handler, the input and the working directory that it started with.
    """
    _continue(name, store, partial(Run.resume, keep=keep), skip_waits)


@click.command()
@click.argument("name")
@click.option(
    "--from",
    "path",
    metavar="PATH",
    help="Run this operation again, even if it succeeded, and every step that may have used its "
    "result. With --failed, run only the failures inside it again.",
)
@click.option(
    "--repeat",
    is_flag=True,
    help="Also repeat the steps that succeeded, but may have seen a failure that runs again.",
)
@click.option(
    "--failed", is_flag=True, help="Also retry the failures that the handler caught or tolerated."
)
@keep_option
@skip_option
@store_option
def retry(
    name: str,
    path: str | None,
    repeat: bool,
    failed: bool,
    keep: bool,
    skip_waits: bool,
    store: str,
) -> None:
    """Continue a failed run with your current code.

    The operations that made it fail run again. With no options, no step that succeeded is repeated,
    unless it is pure. If one would have to be, the command refuses and names the option to add.
    """
    opened = open_run(store, name)
    service = opened.service
    if opened.row.function is not None and service.root.status == RunStatus.RUNNING:
        raise BadUsage(
            "Only a run that has ended can be retried. To end this one:\n  "
            + command(store, "stop", name)
        )
    # The plan is made here only to refuse early, before any code is loaded.
    try:
        plan_retry(service.root, RetryRequest(path, repeat, failed), service.reader.get_text)
    except Refusal as refusal:
        suggestion = refusal.suggestion._replace(keep=keep)
        suggested_command = command(store, "retry", name, options=suggestion.options)
        say(f"Error: {refusal.reason} To go on all the same:\n  {suggested_command}")
        sys.exit(BadUsage.exit_code)
    if opened.row.source is not None:
        move = partial(Run.retry, path=path, repeat=repeat, failed=failed, keep=keep)
        _drive_stored(opened, store, move, skip_waits)
        return

    # We do not know the run's handler. So the request is stored for whoever runs it next.
    request = {
        "EventType": "RetryRequested",
        "Path": path,
        "Repeat": repeat,
        "Failed": failed,
        "Keep": keep,
    }
    service.transact(lambda: service.record(None, request))
    if opened.row.function is not None:
        say(f"A server of {opened.row.function} will retry {name}.")
        return
    say(f"A script or a notebook started {name}. Run that again, by this name, to retry.")


@click.command()
@click.argument("name")
@click.argument("duration")
@store_option
def advance(name: str, duration: str, store: str) -> None:
    """Move a run's clock forward, and continue the run.

    Write DURATION like 90s, 1h30m or 3d. The waits and timeouts within that time end in order.
    """
    seconds = read_duration(duration)
    _continue(name, store, lambda run: run.advance(seconds).resume(), skip_waits=False)


@click.command()
@click.argument("history", metavar="HISTORY.json")
@click.argument("target", metavar="FILE.py[:HANDLER]")
@click.option(
    "--store",
    metavar="PATH",
    help="The store that holds the run's large values, if the run is local.",
)
def replay(history: str, target: str, store: str | None) -> None:
    """Check your current code against a saved history.

    No step runs. The command exits with 0 if the code makes the operations that the history holds,
    and with 1 if it does not. To save a history, use durable history NAME --json.
    """
    execution = read_history(read_json_file(history))
    blobs = _find_blobs(store or DEFAULT_STORE, execution.name)
    with stdout_to_stderr():
        difference = find_difference(execution, load_handler(target), blobs)
    if difference:
        say(f"The code does not match the history.\n{difference}")
        sys.exit(_EXIT_FAILED)
    say(f"The code matches the history's {len(operations_of(execution))} operations.")


def _find_blobs(store: str, execution_name: str) -> Blobs | None:
    """Return the blobs with an execution's large values, or None if it is not in the store."""
    opened = existing_store(store)
    if opened is None:
        return None
    link = opened.find_link(execution_name)
    if link is not None:
        return RunLog(opened, link.run).blobs_of_link(link.number)
    row = opened.find(execution_name)
    if row is not None:
        return RunLog(opened, row).blobs_of_link(0)
    return None


def _continue(name: str, store: str, move: Move, skip_waits: bool) -> None:
    """Make a stored run go on, if it has not ended and `durable run` has started it."""
    opened = open_run(store, name)
    if opened.service.root.status != RunStatus.RUNNING:
        say(why_nothing_ran(opened.service.root))
        conclude(opened.run, store)
    if opened.row.source is None and opened.row.function is not None:
        raise BadUsage(
            f"A client started {name!r}. It goes on by itself, in real time, while durable serve "
            f"serves {opened.row.function}."
        )
    if opened.row.source is None:
        raise BadUsage(
            f"{name!r} was not started here. Run its script or notebook again, by this name, or "
            "give durable run --name its handler and its input."
        )
    _drive_stored(opened, store, move, skip_waits)


def _drive_stored(opened: OpenedRun, store: str, move: Move, skip_waits: bool) -> None:
    """Drive a stored run, with the handler and the input that it was started with."""
    try:
        source = Source.read(opened.row.source or "")
    except (ValueError, TypeError) as error:
        raise opened.log.damaged(error) from error
    event = json.loads(opened.service.root.input_text)
    _drive(source, event, opened.row.name, store, move, skip_waits)


def _drive(
    source: Source,
    event: Any,
    name: str | None,
    store: str,
    move: Move,
    skip_waits: bool,
    if_known: Literal["remove", "check", "go on"] = "go on",
) -> None:
    """Load a handler, start or open its run, make `move` with it, and exit as `conclude` does.

    `if_known` says what to do if the store has a run of that name: remove it first, check that its
    code has not changed, or simply go on with it.
    """
    path = Path(store).resolve()
    # The input may hold paths that are relative to where the run was started.
    with suppress(OSError):
        os.chdir(source.directory)
    with stdout_to_stderr():
        handler = load_handler(source.handler)
        functions = {
            function_name: load_handler(target, may_be_plain=True)
            for function_name, target in source.functions.items()
        }
        job = Job(handler, path, functions, source.invocation_timeout, source.is_strict, skip_waits)
        show_logs()
        try:
            run = job.begin(event, name, fresh=if_known == "remove")
        except SerializationError as error:
            raise BadUsage(f"The input cannot be used: {error}") from None
        if if_known == "check":
            verb = "resume" if run.status == RunStatus.RUNNING else "retry"
            job.check_unchanged(run.name, "add --fresh", f"run: {command(store, verb, run.name)}")
        absolute_source = replace(source, handler=absolute_target(source.handler))
        absolute_source.remember(path, run.name)
        try:
            job.carry_on(run, move)
        except KeyboardInterrupt:
            say(f"\nInterrupted. To go on:\n  {command(store, 'resume', run.name)}")
            sys.exit(_EXIT_INTERRUPTED)
        except StoreError as error:
            say(f"Error: {error}\nThen, to go on:\n  {command(store, 'resume', run.name)}")
            sys.exit(BadUsage.exit_code)
        job.say_what_became_of_spawned(store)
    conclude(run, store)
