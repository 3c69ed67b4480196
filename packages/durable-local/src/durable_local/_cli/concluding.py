"""How the commands that wait for a run end, and how one on AWS is waited for."""

import sys
from typing import Any, NoReturn

import click

from durable_core import SerializationError
from durable_local._cli.shared import BadUsage, say, say_what_next
from durable_local._runs.deployment import Deployment
from durable_local._runs.hints import Place, advise_retry, command
from durable_local._runs.run import Run
from durable_local._service.execution import Execution, RunStatus
from durable_local._views.outline import Outline
from durable_local._views.text import as_json, brief


def conclude(run: Run, place: Place) -> NoReturn:
    if run.status == RunStatus.SUCCEEDED:
        click.echo(as_json(run.result).encode())
        sys.exit(0)
    if run.status == RunStatus.RUNNING:
        if run.__durable__.state() == "paused":
            say(f"{run.name} is paused.")
        say_what_next(place, run)
        sys.exit(3)
    if error := run.error:
        say(error.stack_trace)
    say(f"{run.name} {run.status.lower().replace('_', ' ')}: {error}")
    say(f"For its operations:\n  {command(place, 'show', run.name)}")
    if not isinstance(place, Deployment):
        say(advise_retry(place, run.__durable__.read()))
    sys.exit(1)


def run_on_aws(deployment: Deployment, event: Any, name: str | None, detach: bool) -> NoReturn:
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
    source.hold()
    conclude(run, deployment)
