"""The command that drives a store's runs in real time: serve."""

import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import click

from durable_local._cli.loading import absolute_target, load_handler, locate_module, split_target
from durable_local._cli.logs import show_logs
from durable_local._cli.shared import BadUsage, store_option
from durable_local._errors import RunnerError
from durable_local._runner.settings import Handler
from durable_local._views.text import brief

# -P keeps the working directory off the import path, as it is for the command itself.
WORKER_COMMAND = (sys.executable, "-P", "-c", f"from {__name__} import be_worker; be_worker()")
_MAX_LINE_LENGTH = 2000


@click.command()
@click.argument("targets", metavar="[NAME=]FILE.py[:HANDLER]...", nargs=-1, required=True)
@store_option
@click.option(
    "--concurrency",
    type=click.IntRange(1),
    default=8,
    show_default=True,
    metavar="N",
    help="How many runs may execute at once. Each uses a worker process.",
)
@click.option(
    "--strict", is_flag=True, help="Enforce Lambda's limits on sizes, times and operations."
)
def serve(targets: tuple[str, ...], store: str, concurrency: int, strict: bool) -> None:
    """Execute the runs that your application starts.

    Each argument is a function to serve. Its NAME is the one that you give to durable_local.Client,
    and defaults to the file's name without .py. The server runs until SIGTERM or Ctrl-C.
    """
    # These are imported here so that the other commands start no slower.
    from durable_local._server.supervisor import Supervisor
    from durable_local._server.worker import ServerOptions

    store_path = str(Path(store).resolve())
    options = ServerOptions(store_path, _name_targets(targets), concurrency, strict)
    supervisor = Supervisor(options, WORKER_COMMAND, _log)
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: supervisor.request_stop())
    supervisor.serve()


def be_worker() -> None:
    """Run as one of the server's worker processes."""
    from durable_local._server.worker import work

    work(_load, _folder_of, show_logs)


def _folder_of(target: str) -> Path:
    """Return the folder from which a target's module is imported."""
    file, _ = split_target(target)
    try:
        root, _ = locate_module(file)
    except OSError:  # Loading it will say what is wrong.
        return file.resolve().parent
    return root


def _load(target: str) -> Handler:
    try:
        return load_handler(target, may_be_plain=True)
    except BadUsage as error:
        raise RunnerError(error.message) from None


def _name_targets(arguments: tuple[str, ...]) -> dict[str, str]:
    """Return the absolute target of each function to serve, by the function's name."""
    targets: dict[str, str] = {}
    for argument in arguments:
        name, equals, target = argument.partition("=")
        if not equals or "/" in name:
            target = argument
            file, _ = split_target(target)
            name = file.stem
        if not name or ":" in name or not name.isprintable():
            raise BadUsage(f"{name!r} cannot name a function. Write NAME=FILE.py[:HANDLER].")
        if name in targets:
            raise BadUsage(
                f"Two functions are named {name!r}. Name each, as in NAME=FILE.py[:HANDLER]."
            )
        targets[name] = absolute_target(target)
    return targets


def _log(line: str) -> None:
    with suppress(OSError):  # A log that nobody reads any more must not stop the runs.
        click.echo(f"{time.strftime('%F %T')} {brief(line, _MAX_LINE_LENGTH)}", err=True)
