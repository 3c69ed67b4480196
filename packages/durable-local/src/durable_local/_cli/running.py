"""The commands that run a handler's code: run, resume, retry, advance and replay."""

import json
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn

import click

from durable_core import SerializationError
from durable_core.limits import INVOCATION_SECONDS
from durable_local._cli.loading import absolute_target, load_handler
from durable_local._cli.shared import (
    BadUsage,
    Opened,
    Place,
    existing_store,
    open_run,
    read_duration,
    read_json,
    read_json_file,
    refuse_with_aws,
    say,
    say_what_next,
    store_option,
)
from durable_local._cloud.runner import open_deployment
from durable_local._errors import StoreError
from durable_local._retry.plan import plan_retry
from durable_local._retry.request import Refusal, RetryRequest
from durable_local._runner.cautions import is_caution
from durable_local._runner.jobs import Job, why_nothing_ran
from durable_local._runner.replay import find_difference
from durable_local._runner.source import Source
from durable_local._runs.hints import advise_retry, command
from durable_local._runs.run import Run
from durable_local._runs.saved import read_history
from durable_local._service.database import DEFAULT_STORE
from durable_local._service.execution import Execution, RunStatus
from durable_local._service.store import RunLog
from durable_local._views.operations import operations_of
from durable_local._views.outline import Outline
from durable_local._views.text import as_json, brief, printable


def conclude(run: Run, place: Place) -> NoReturn:
    if run.status == RunStatus.SUCCEEDED:
        click.echo(as_json(run.result).encode())
        sys.exit(0)
    if run.status == RunStatus.RUNNING:
        if run.__durable__.state() == "paused":
            say(f"{run.name} is paused.")
        say_what_next(place, run, was_run_here=True)
        sys.exit(3)
    if error := run.error:
        say(error.stack_trace)
    say(f"{run.name} {run.status.lower().replace('_', ' ')}: {error}")
    say(f"For its operations:\n  {command(place, 'show', run.name)}")
    if isinstance(place, str):
        say(advise_retry(place, run.__durable__.read()))
    sys.exit(1)


def run_on_aws(function: str, event: Any, name: str | None, detach: bool) -> NoReturn:
    deployment = open_deployment(function)
    try:
        name, source = deployment.start(event, name)
    except SerializationError as error:
        raise BadUsage(f"The input cannot be used: {error}") from None
    run = Run(name, source)
    look = f"To look at it:\n  {command(deployment, 'show', run.name)}"
    if detach:
        click.echo(run.name)
        say(look)
        sys.exit(0)
    say(f"Run {run.name}")
    told: dict[str, str] = {}

    def tell(execution: Execution) -> None:
        outline = Outline(execution)
        for operation in outline.children[None]:
            facts = [outline.status(operation)] if operation.ended else []
            line = ", ".join(filter(None, (*facts, outline.tally(operation))))
            if line and told.get(operation.id) != line:
                told[operation.id] = line
                say(f"{brief(operation.path)}: {line}")

    try:
        source.follow(tell)
    except KeyboardInterrupt:
        say(f"\nIt goes on running on AWS. {look}")
        sys.exit(130)
    source.take_snapshot(is_glance=True)
    conclude(run, deployment)


Move = Callable[[Run], object]

skip_option = click.option(
    "--skip-waits", is_flag=True, help="Skip waits and retry delays, instead of sitting them out."
)

keep_option = click.option(
    "--keep", is_flag=True, help="The stored steps are still the right ones, though edited."
)


@click.command()
@click.argument("target", metavar="FILE.py[:HANDLER]", required=False)
@click.option("--input", "text", default="{}", metavar="JSON|@FILE", help="The event.")
@click.option("--name", help="The run's name. A known one continues that run.")
@click.option(
    "--function",
    "functions",
    multiple=True,
    metavar="NAME=FILE.py[:HANDLER]",
    help="A function that the handler invokes or spawns.",
)
@click.option(
    "--invocation-timeout",
    type=click.FloatRange(0, min_open=True),
    default=INVOCATION_SECONDS,
    show_default=True,
    metavar="SECONDS",
    help="The longest that one invocation may take.",
)
@click.option("--fresh", is_flag=True, help="Remove the run of that name first.")
@click.option("--strict", is_flag=True, help="Enforce Lambda's limits on size and time.")
@skip_option
@store_option
@click.option("--aws", metavar="FUNCTION:QUALIFIER", help="Start a deployed function instead.")
@click.option("--detach", is_flag=True, help="With --aws: print the run's name, and do not wait.")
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
    """Run a handler, and print its result."""
    event = read_json_file(text[1:]) if text.startswith("@") else read_json("--input", text)
    if (aws is None) == (target is None):
        raise BadUsage("Give either a handler, as FILE.py[:HANDLER], or --aws FUNCTION:QUALIFIER.")
    if aws is not None:
        refuse_with_aws("functions", "invocation_timeout", "fresh", "strict", "skip_waits", "store")
        run_on_aws(aws, event, name, detach)
    assert target
    if detach:
        raise BadUsage("--detach goes with --aws. A local run lasts only as long as its command.")
    if not all("=" in each for each in functions):
        raise BadUsage("--function takes NAME=FILE.py[:HANDLER].")
    targets = {key: absolute_target(to) for key, to in (each.split("=", 1) for each in functions)}
    source = Source(target, targets, os.getcwd(), invocation_timeout, strict)
    _drive(source, event, name, store, Run.resume, skip_waits, "remove" if fresh else "check")


@click.command()
@click.argument("name")
@keep_option
@skip_option
@store_option
def resume(name: str, keep: bool, skip_waits: bool, store: str) -> None:
    """Continue a run, with the handler and the input that it had."""
    _continue(name, store, partial(Run.resume, keep=keep), skip_waits)


@click.command()
@click.argument("name")
@click.option("--from", "path", metavar="PATH", help="Start from this operation instead.")
@click.option("--repeat", is_flag=True, help="Allow steps that succeeded to run again.")
@click.option("--failed", is_flag=True, help="Also the failures that the handler put up with.")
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
    """Run again what made a run fail, with today's code, and then go on."""
    opened = open_run(store, name)
    service = opened.service
    if opened.row.function is not None and service.root.status == RunStatus.RUNNING:
        raise BadUsage(
            "Only a run that has ended can be retried. To end this one:\n  "
            + command(store, "stop", name)
        )
    try:
        plan_retry(service.root, RetryRequest(path, repeat, failed), service.reader.get_text)
    except Refusal as refusal:
        suggestion = refusal.suggestion._replace(keep=keep)
        way_on = command(store, "retry", name, options=suggestion.options)
        say(f"Error: {refusal.reason} To go on all the same:\n  {way_on}")
        sys.exit(BadUsage.exit_code)
    if opened.row.source is not None:
        move = partial(Run.retry, path=path, repeat=repeat, failed=failed, keep=keep)
        _drive_stored(opened, store, move, skip_waits)
        return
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
    """Move a run's clock by a DURATION such as 90s, 1h30m or 3d, and continue it."""
    seconds = read_duration(duration)
    _continue(name, store, lambda run: run.advance(seconds).resume(), False)


@click.command()
@click.argument("history", metavar="HISTORY.json")
@click.argument("target", metavar="FILE.py[:HANDLER]")
@click.option("--store", metavar="PATH", help="Where a local run's large values are.")
def replay(history: str, target: str, store: str | None) -> None:
    """Check today's code against a saved history. No step runs."""
    execution = read_history(read_json_file(history))
    folder = None  # of the run's large values, if it is a local one
    opened = existing_store(store or DEFAULT_STORE)
    if opened and (link := opened.find_link(execution.name)):
        folder = RunLog(opened, link.run).blobs_of_link(link.number)
    elif opened and (row := opened.find(execution.name)):
        folder = RunLog(opened, row).blobs_of_link(0)
    with _stdout_to_stderr():
        difference = find_difference(execution, load_handler(target), folder)
    if difference:
        say(f"The code does not match the history.\n{difference}")
        sys.exit(1)
    say(f"The code matches the history's {len(operations_of(execution))} operations.")


def _continue(name: str, store: str, move: Move, skip_waits: bool) -> None:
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


def _drive_stored(opened: Opened, store: str, move: Move, skip_waits: bool) -> None:
    try:
        source = Source.read(opened.row.source or "")
    except (ValueError, TypeError) as error:
        raise opened.log.damaged(error) from error
    _drive(
        source, json.loads(opened.service.root.input_text), opened.row.name, store, move, skip_waits
    )


def _drive(
    source: Source,
    event: Any,
    name: str | None,
    store: str,
    move: Move,
    skip_waits: bool,
    if_known: Literal["remove", "check", "go on"] = "go on",
) -> None:
    path = Path(store).resolve()
    with suppress(OSError):
        os.chdir(source.directory)  # the input may hold relative paths
    with _stdout_to_stderr():
        handler = load_handler(source.handler)
        functions = {k: load_handler(v, may_be_plain=True) for k, v in source.functions.items()}
        job = Job(handler, path, functions, source.invocation_timeout, source.is_strict, skip_waits)
        show_logs()
        try:
            run = job.begin(event, name, fresh=if_known == "remove")
        except SerializationError as error:
            raise BadUsage(f"The input cannot be used: {error}") from None
        if if_known == "check":
            verb = "resume" if run.status == RunStatus.RUNNING else "retry"
            job.check_unchanged(run.name, "add --fresh", f"run: {command(store, verb, run.name)}")
        replace(source, handler=absolute_target(source.handler)).remember(path, run.name)
        try:
            job.carry_on(run, move)
        except KeyboardInterrupt:
            say(f"\nInterrupted. To go on:\n  {command(store, 'resume', run.name)}")
            sys.exit(130)
        except StoreError as error:
            say(f"Error: {error}\nThen, to go on:\n  {command(store, 'resume', run.name)}")
            sys.exit(BadUsage.exit_code)
        job.say_what_became_of_spawned(store)
    conclude(run, store)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """By descriptor, so that what workers and C code print stays out of the result too."""
    sys.stdout.flush()
    saved, stream = os.dup(1), sys.stdout
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    try:
        yield
    finally:
        stream.flush()
        sys.stdout = stream
        os.dup2(saved, 1)
        os.close(saved)


class _LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            where = getattr(record, "operation", "") or record.name
            line = f"{record.levelname} {where}: {self.format(record)}"
            # sys.stderr is looked up each time, since the live display takes it over.
            sys.stderr.write(printable(line, keep="\n\t") + "\n")
        except Exception:
            self.handleError(record)


def show_logs() -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[_LogLines()])
    show = warnings.showwarning

    def show_ours_plainly(message: object, category: Any, file: str, *rest: Any) -> None:
        if is_caution(file):
            say(f"Warning: {message}")
        else:
            show(str(message), category, file, *rest)

    warnings.showwarning = show_ours_plainly  # type: ignore[assignment]
