"""The commands that run a handler's code: run, resume, advance and replay."""

import json
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

import click
from rich.console import Console

from durable_core import SerializationError
from durable_local._cautions import is_caution
from durable_local._cli.loading import absolute_target, load_handler
from durable_local._cli.shared import (
    BadUsage,
    command,
    open_run,
    read_json,
    read_json_file,
    say,
    say_what_next,
    store_option,
)
from durable_local._replay import find_difference, read_history
from durable_local._run import Run
from durable_local._runner import LocalRunner
from durable_local._service.execution import RunStatus
from durable_local._stopping import move_until_stopped
from durable_local._store import RunLog, Store
from durable_local._views.progress import ProgressDisplay
from durable_local._views.text import as_json, printable

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_NOTHING_RAN = "It had already ended, so nothing ran. For a new run, give another --name."
_PART = r"\s*(\d+(?:\.\d+)?)\s*([smhdw]|$)"


@dataclass
class Source:
    """What `resume` must remember of `run`. It is stored as JSON."""

    handler: str
    functions: dict[str, str]
    directory: str
    invocation_timeout: float


@click.command()
@click.argument("target", metavar="FILE.py[:HANDLER]")
@click.option("--input", "text", default="{}", metavar="JSON|@FILE", help="The event.")
@click.option("--name", help="The run's name. A known one continues that run.")
@click.option(
    "--function",
    "functions",
    multiple=True,
    metavar="NAME=FILE.py[:HANDLER]",
    help="A function that the handler invokes.",
)
@click.option(
    "--invocation-timeout",
    type=click.FloatRange(0, min_open=True),
    default=900,
    show_default=True,
    metavar="SECONDS",
    help="The longest that one invocation may take.",
)
@store_option
def run(
    target: str,
    text: str,
    name: str | None,
    functions: tuple[str, ...],
    invocation_timeout: float,
    store: str,
) -> None:
    """Run a handler, skipping its waits, and print its result."""
    event = read_json_file(text[1:]) if text.startswith("@") else read_json("--input", text)
    if not all("=" in each for each in functions):
        raise BadUsage("--function takes NAME=FILE.py[:HANDLER].")
    targets = {key: absolute_target(to) for key, to in (each.split("=", 1) for each in functions)}
    source = Source(target, targets, os.getcwd(), invocation_timeout)
    _drive(source, event, name, store, Run.resume)


@click.command()
@click.argument("name")
@store_option
def resume(name: str, store: str) -> None:
    """Continue a run, with the handler and the input that it had."""
    _continue(name, store, Run.resume)


@click.command()
@click.argument("name")
@click.argument("duration")
@store_option
def advance(name: str, duration: str, store: str) -> None:
    """Move a run's clock by a DURATION such as 90s, 1h30m or 3d, and continue it."""
    if not re.fullmatch(f"(?:{_PART})+", text := duration.strip().lower()):
        raise BadUsage(f"{duration!r} is not a duration. Write it like 90s, 15m, 1h30m or 3d.")
    seconds = sum(float(count) * _SECONDS[unit or "s"] for count, unit in re.findall(_PART, text))
    _continue(name, store, lambda run: run.advance(seconds).resume())


@click.command()
@click.argument("history", metavar="HISTORY.json")
@click.argument("target", metavar="FILE.py[:HANDLER]")
@click.option("--store", hidden=True, expose_value=False)
def replay(history: str, target: str) -> None:
    """Check today's code against a saved history. No step runs."""
    execution = read_history(read_json_file(history))
    with _stdout_to_stderr():
        difference = find_difference(execution, load_handler(target))
    if difference:
        say(f"The code does not match the history.\n{difference}")
        sys.exit(1)
    say(f"The code matches the history's {len(execution.operations) - 1} operations.")


def _continue(name: str, store: str, move: Callable[[Run], object]) -> None:
    opened = open_run(store, name)
    root = opened.world.root
    if root.status != RunStatus.RUNNING:
        say(_NOTHING_RAN)
        _conclude(opened.run, store)
    if opened.row.source is None:
        raise BadUsage(f"{name!r} was not started here. Continue it with durable run --name.")
    event = json.loads(root.input_text)
    try:
        source = Source(**json.loads(opened.row.source))
    except (ValueError, TypeError) as error:
        raise opened.log.damaged(error) from error
    _drive(source, event, name, store, move)


def _drive(
    source: Source, event: Any, name: str | None, store: str, move: Callable[[Run], object]
) -> None:
    path = Path(store).resolve()
    with suppress(OSError):
        os.chdir(source.directory)  # the input may hold relative paths
    console = Console(stderr=True)
    display = ProgressDisplay(console)
    with _stdout_to_stderr():
        runner = LocalRunner(
            load_handler(source.handler),
            functions={k: load_handler(v, may_be_plain=True) for k, v in source.functions.items()},
            store=path,
            invocation_timeout=source.invocation_timeout,
            announce_steps=True,
            observers=[display],
        )
        _show_logs()
        try:
            run = runner.open(event, name)
        except SerializationError as error:
            raise BadUsage(f"The input cannot be used: {error}") from None
        _remember(source, path, run.name)
        say(f"Run {run.name}")
        if run.status != RunStatus.RUNNING:
            say(_NOTHING_RAN)
        try:
            with display.showing():
                move_until_stopped(run, move)
        except KeyboardInterrupt:
            say(f"\nInterrupted. To go on:\n  {command(store, 'resume', run.name)}")
            sys.exit(130)
    _conclude(run, store)


def _remember(source: Source, path: Path, name: str) -> None:
    store = Store(path)
    row = store.find(name)
    assert row
    with (log := RunLog(store, row)).claimed():  # a runner that is refused changes nothing
        log.set_source(json.dumps(asdict(source) | {"handler": absolute_target(source.handler)}))


def _conclude(run: Run, store: str) -> NoReturn:
    if run.status == RunStatus.SUCCEEDED:
        click.echo(as_json(run.result).encode())
        sys.exit(0)
    if run.status == RunStatus.RUNNING:
        say_what_next(store, run, "waiting")
        sys.exit(3)
    if error := run.error:
        say(error.stack_trace)
    say(f"{run.name} {run.status.lower().replace('_', ' ')}: {error}")
    say(f"For its operations:\n  {command(store, 'show', run.name)}")
    sys.exit(1)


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


def _show_logs() -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[_LogLines()])
    show = warnings.showwarning

    def show_ours_plainly(message: object, category: Any, file: str, *rest: Any) -> None:
        if is_caution(file):
            say(f"Warning: {message}")
        else:
            show(str(message), category, file, *rest)

    warnings.showwarning = show_ours_plainly  # type: ignore[assignment]
