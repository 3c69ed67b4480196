"""Finds the run that a command names, in a local store or on AWS."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import click
from click.core import ParameterSource

from durable_core import RunNotFoundError
from durable_local._cli.shared import BadUsage
from durable_local._cloud.runner import open_deployment
from durable_local._runs.hints import command
from durable_local._runs.local import LocalSource
from durable_local._runs.run import Run
from durable_local._service.run_log import RunLog
from durable_local._service.service import LocalService
from durable_local._service.store import Store
from durable_local._service.tables import StoredRun

if TYPE_CHECKING:
    from durable_local._cloud.deployment import Deployment

Place: TypeAlias = "str | Deployment"
"""Where runs are: the path of a store, or a function on AWS."""


class OpenedRun(NamedTuple):
    """A stored run, with each of the layers through which a command may reach it."""

    row: StoredRun
    log: RunLog
    service: LocalService
    run: Run


def existing_store(path: str) -> Store | None:
    """Open a store, or return None if there is none. Looking never creates a store."""
    if not Path(path).exists():
        return None
    return Store(path)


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


def find_earlier_execution(place: Place, name: str) -> Run | None:
    """Return the execution of a local chain that has this name, unless it is the chain's last."""
    if not isinstance(place, str):
        return None
    opened = existing_store(place)
    if opened is None or opened.find(name) is not None:
        return None
    link = opened.find_link(name)
    if link is None or link.ends is None:
        return None
    log = RunLog(opened, link.run).read_link(link)
    return Run(name, LocalSource(LocalService(log)))


def open_run(store: str, name: str) -> OpenedRun:
    """Open a stored run without its handler."""
    row, log = find_run(store, name)
    service = LocalService(log)
    return OpenedRun(row, log, service, Run(row.name, LocalSource(service)))


def place_of(store: str, aws: str | None) -> Place:
    """Return the place that the options --store and --aws name."""
    if aws is None:
        return store
    refuse_with_aws("store")
    return open_deployment(aws)


def refuse_with_aws(*names: str) -> None:
    """Raise `BadUsage` if the current command was given any of these options."""
    context = click.get_current_context()
    for option in context.command.params:
        if option.name not in names:
            continue
        if context.get_parameter_source(option.name) is not ParameterSource.DEFAULT:
            raise BadUsage(f"{option.opts[0]} is for local runs, and cannot go with --aws.")


def look_at(place: Place, name: str, is_glance: bool = False) -> Run:
    """Return a run, local or on AWS, for a command that runs none of its code.

    On AWS, `is_glance` limits how many invoked executions are searched for callbacks.
    """
    if isinstance(place, str):
        return open_run(place, name).run
    try:
        source = place.find(name)
    except RunNotFoundError as error:
        raise BadUsage(f"{error} Try: {command(place, 'list')}") from None
    source.take_snapshot(is_glance)
    return Run(name, source)
