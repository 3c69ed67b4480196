"""The `durable` command. Results go to stdout, and all else to stderr.

The docstring of each command is its --help text. These modules have the commands:

running.py       run, resume, retry, advance and replay
serving.py       serve
listing.py       list
inspecting.py    show and history
steering.py      callback, send, cancel and stop
pruning.py       rm and prune
caching.py       cache list and cache rm
building.py      build

And these have what the commands share:

shared.py        options, errors, and the reading of arguments and printing of results
places.py        finds a run, in a store or on AWS
loading.py       finds and imports a handler
next_steps.py    suggests the commands with which a run can go on
logs.py          sends what a handler prints and logs to stderr
"""

from typing import Any

import click

from durable_local._cli import (
    building,
    caching,
    inspecting,
    listing,
    pruning,
    running,
    serving,
    steering,
)
from durable_local._cli.shared import BadUsage
from durable_local._errors import RunnerError


class _Commands(click.Group):
    """The group of all commands. It reports a `RunnerError` as one line, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except RunnerError as error:
            raise BadUsage(str(error)) from None

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the commands in the order in which they were given, and not sorted."""
        return list(self.commands)


@click.group(
    cls=_Commands,
    commands=[
        running.run,
        running.resume,
        running.retry,
        running.advance,
        serving.serve,
        listing.list_runs,
        inspecting.show,
        inspecting.history,
        steering.callback,
        steering.send,
        steering.cancel,
        steering.stop,
        pruning.rm,
        pruning.prune,
        caching.cache,
        running.replay,
        building.build,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="durable-local")
def main() -> None:
    """Run durable functions on this machine or on AWS, look at their runs, and build their zips.

    A run is a handler's work on one input. Most commands take the run's NAME. For a command's
    options, add --help after it.

    The commands run, resume, retry and advance exit with 0 if the run succeeded, 1 if it failed,
    and 3 if it is waiting. Any command exits with 2 if it cannot do its work.
    """
