"""The commands that we suggest to people. Each must work as it is printed."""

import shlex
from collections.abc import Collection, Iterator
from typing import Protocol

from durable_local._errors import RunnerError
from durable_local._retry.request import Refusal, RetryRequest
from durable_local._service.defaults import DEFAULT_STORE
from durable_local._service.execution import Execution, RunStatus
from durable_local._service.service import LocalService
from durable_local._views.deadlines import describe_deadline

_MAX_SPAWNED_SHOWN = 10


class RemotePlace(Protocol):
    """A place other than a store where runs are kept, such as a function on AWS."""

    @property
    def command_options(self) -> tuple[str, ...]: ...


def command(
    place: str | RemotePlace, verb: str, *arguments: str, options: tuple[str, ...] = ()
) -> str:
    """Return a command that can be pasted into a shell. A `place` in text is a store's path."""
    if not isinstance(place, str):
        options += place.command_options
    elif place != DEFAULT_STORE:
        options += ("--store", place)
    if any(argument.startswith("-") for argument in arguments):
        words = (*options, "--", *arguments)  # Otherwise it would be taken for an option.
    else:
        words = (*arguments, *options)
    return shlex.join(["durable", *verb.split(), *words])


def advise_retry(store: str, execution: Execution) -> str:
    """Return advice, with a command, on how a local run that has failed can go on."""
    # This import is late, since a run that succeeds needs none of it.
    from durable_local._retry.plan import path_of_mismatch, plan_retry

    def retry(request: RetryRequest) -> str:
        return "\n  " + command(store, "retry", execution.run_name, options=request.options)

    get_text = execution.reader.get_text
    try:
        if (execution.error or {}).get("ErrorType") == "NonDeterminismError":
            advice = "A retry fails in the same way until the code and the items are as they were."
            path = path_of_mismatch(execution, get_text)
            if path:
                again = "To keep today's, and run again from where they differ:"
                return f"{advice} {again}{retry(RetryRequest(path))}"
            return f"{advice} To keep today's, start a run with another name."
        plan_retry(execution, RetryRequest(), get_text)
    except Refusal as refusal:
        return f"{refusal.reason} To go on all the same:{retry(refusal.suggestion)}"
    except RunnerError as error:
        return str(error)
    return f"To run again only what failed:{retry(RetryRequest())}"


def describe_spawned(store: str, services: Collection[LocalService]) -> Iterator[str]:
    """Yield what has become of the runs that a job has spawned, and how those go on."""
    others = [service for service in services if service.root.status != RunStatus.SUCCEEDED]
    successes = len(services) - len(others)
    if successes:
        yield f"{successes:,} spawned run{' has' if successes == 1 else 's have'} succeeded."
    for service in others[:_MAX_SPAWNED_SHOWN]:
        name = service.run_name
        status = service.root.status
        if status == RunStatus.RUNNING:
            outcome = "has not ended"
        else:
            outcome = status.lower().replace("_", " ")
        show = command(store, "show", name)
        yield f"The spawned run {name} {outcome}. To see how it can go on:\n  {show}"
    if len(others) > _MAX_SPAWNED_SHOWN:
        more = len(others) - _MAX_SPAWNED_SHOWN
        yield f"Nor have {more:,} more succeeded. To list them:\n  {command(store, 'list')}"


def describe_wait(service: LocalService) -> str | None:
    """Return a sentence about the long wait at which a job has stopped, if there is one."""
    timer = service.next_awaited_timer()
    if timer is None:
        return None
    _, id, execution = timer
    return f"{execution.path(id)} {describe_deadline(execution, id)}."
