"""Finds the later executions of a run that has called `continue_as_new`.

Such a run is a chain of executions, and each of them is a link. The first has the number 0.

An execution's result gives only its successor's name, and anyone may give a run such a name. So an
execution counts as a link of the chain only if its input says so.

The links are numbered, so the last is found with a stride that doubles until it overshoots, and
then halves. From link 1 of 21:

    look for   2  4  8  16  32    24  20  22  21
    found      y  y  y  y   n     n   y   n   y

This search may stop short, where a link was deleted or is in another function. That costs only
time, since the caller asks again for as long as the execution that it holds has a successor.
"""

from contextlib import suppress
from itertools import islice

from durable_aws._runs.execution import DELETING, RUNNING_STATUSES, AwsExecution, until_visible
from durable_aws._runs.lambda_api import MAX_PAGE_SIZE, Denied, Function, LambdaApi
from durable_aws._runs.listing import find_execution, list_executions
from durable_aws._runs.tail import HistoryTail
from durable_core import RunnerError, RunNotFoundError
from durable_core.extend.clients import (
    CLOSING_ID,
    RunStatus,
    name_in_chain,
    split_successor_name,
    successor_function,
)


def find_later(execution: AwsExecution, status: RunStatus) -> AwsExecution | None:
    """Return a later link of an execution's chain, or None if this one is the last."""
    if status == RunStatus.RUNNING:
        return None
    if status != RunStatus.SUCCEEDED:
        return _find_unannounced_successor(execution)
    successor_name = execution.successor_name()
    if successor_name is None:
        return None

    # The successor is usually in the same function, and looking there needs no history.
    later = _find_link(execution, execution.number + 1, execution.function_name)
    if later is None:
        # The run may have moved to another function, which the history names.
        later = find_successor(execution, waits=False)
    if later is None:
        # AWS may have deleted the successor, while a later link still exists.
        later = find_after_deleted(execution)
    if later is None:
        # The successor may be so new that AWS does not list it yet.
        later = find_successor(execution, waits=True)
    if later is None:
        raise RunnerError(
            f"The run {execution.run_name!r} has gone on as {successor_name!r}, which AWS does not "
            "list. That execution may have been deleted."
        )
    return _skip_ahead(later)


def _find_unannounced_successor(execution: AwsExecution) -> AwsExecution | None:
    """Return the successor of an execution that was cut short just after it had started one."""
    if execution.is_known_to_be_last:
        return None
    successor = None
    # Whoever only starts runs and waits for them need not be allowed to list them.
    with suppress(Denied):
        successor = _find_link(execution, execution.number + 1, execution.function_name)
    execution.is_known_to_be_last = successor is None
    return successor


def find_successor(execution: AwsExecution, waits: bool) -> AwsExecution | None:
    """Return the next link, in whichever function the history says that it was started.

    `waits` gives AWS some time to list it.
    """
    function_name = _function_of_successor(execution)

    def look() -> AwsExecution | None:
        return _find_link(execution, execution.number + 1, function_name)

    if waits:
        return until_visible(look)
    return look()


def _function_of_successor(execution: AwsExecution) -> str:
    """Return the function that an execution's `Closing` step names, or else its own function."""
    tail = HistoryTail(execution.api, execution.arn)
    with suppress(Denied):
        execution.when_visible(tail.refresh)
        for event in tail.newest_first():
            if event.get("Id") == CLOSING_ID and event["EventType"] == "StepSucceeded":
                closing = event["StepSucceededDetails"]["Result"]["Payload"]
                return Function.parse(successor_function(closing)).name
    return execution.function_name


def _skip_ahead(link: AwsExecution) -> AwsExecution:
    """Return the last link that the search in this module's docstring finds."""
    stride = 1
    is_doubling = True
    while stride and link.final_status is not None:
        later = _find_link(link, link.number + stride, link.function_name)
        if later is None:
            is_doubling = False
        else:
            link = later
        if is_doubling:
            stride *= 2
        else:
            stride //= 2
    return link


def _find_link(earlier: AwsExecution, number: int, function_name: str) -> AwsExecution | None:
    """Return the link with this number, in the chain to which `earlier` belongs."""
    name = name_in_chain(earlier.run_name, number)
    candidate = find_execution(earlier.api, function_name, name)
    if candidate is None:
        return None
    try:
        succession = candidate.succession()
    except RunNotFoundError:
        return None
    if succession is None:
        return None
    # Once AWS has deleted a chain's first execution, another chain may be given its name.
    if number == earlier.number + 1:
        is_same_chain = succession.predecessor_arn == earlier.arn
    else:
        is_same_chain = candidate.started_at() >= earlier.started_at()
    if not is_same_chain:
        return None
    return candidate


def find_after_deleted(execution: AwsExecution) -> AwsExecution | None:
    """Return a later link, if AWS has deleted this execution or the next."""
    return search(execution.api, execution.function_name, execution.run_name, execution.number)


def search(
    api: LambdaApi, function_name: str, first_name: str, after: int = 0
) -> AwsExecution | None:
    """Return a link of a chain whose number is above `after`, without knowing that number.

    AWS cannot filter by a prefix, so this reads through all the running executions. It then reads
    the newest of any status, for a chain that has ended lately or has just moved on a link.
    """
    running = list_executions(api, function_name, Statuses=RUNNING_STATUSES)
    newest = islice(list_executions(api, function_name), MAX_PAGE_SIZE)
    for summaries in (running, newest):
        for summary in summaries:
            name_and_number = split_successor_name(summary["DurableExecutionName"])
            if name_and_number is None or summary["Status"] == DELETING:
                continue
            name, number = name_and_number
            if name != first_name or number <= after:
                continue
            candidate = AwsExecution.from_summary(api, function_name, summary)
            with suppress(RunNotFoundError):
                if candidate.succession() is not None:
                    return candidate
    return None
