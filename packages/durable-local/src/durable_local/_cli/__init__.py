"""The `durable` command. Results go to stdout, and all else to stderr."""

from typing import Any

import click

from durable_local._cli import building, caching, inspecting, pruning, running, serving, steering
from durable_local._cli.shared import BadUsage
from durable_local._errors import RunnerError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except RunnerError as error:
            raise BadUsage(str(error)) from None

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_Commands,
    commands=[
        running.run,
        running.resume,
        running.retry,
        running.advance,
        serving.serve,
        inspecting.list_runs,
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

    run, resume, retry and advance exit with 0 if the run succeeded, 1 if it failed and 3 if it is
    waiting. Bad usage exits with 2.
    """
