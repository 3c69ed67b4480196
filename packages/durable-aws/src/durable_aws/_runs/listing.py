"""Lists the executions of a function, and finds one by its name."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from durable_aws._runs.execution import DELETING, AwsExecution, Summary
from durable_aws._runs.lambda_api import LambdaApi
from durable_core import RunNotFoundError
from durable_core.extend.clients import is_valid_run_name, split_successor_name


def list_executions(api: LambdaApi, function_name: str, **filters: Any) -> Iterator[Summary]:
    """Yield a function's executions, newest first."""
    return api.list_all(
        "list_durable_executions_by_function",
        "DurableExecutions",
        FunctionName=function_name,
        **filters,
    )


def find_execution(api: LambdaApi, function_name: str, name: str) -> AwsExecution | None:
    """Return the newest execution with this name, on any version."""
    if not is_valid_run_name(name):
        return None
    for summary in list_executions(api, function_name, DurableExecutionName=name):
        if summary["DurableExecutionName"] == name and summary["Status"] != DELETING:
            return AwsExecution.from_summary(api, function_name, summary)
    return None


class ListedLink(NamedTuple):
    """The newest execution that a listing has of one run."""

    execution: AwsExecution
    summary: Summary


def one_for_each_run(
    api: LambdaApi, function_name: str, summaries: Iterable[Summary]
) -> Iterator[ListedLink]:
    """Leave each chain's earlier executions out of a listing that has the newest first.

    For example, of `billing--2`, `report`, `billing--1` and `billing`, the first two are kept.
    This costs one call for each chain, and none for any other run.
    """
    # This holds the number of the newest execution of each chain so far, by the chain's first name.
    last_numbers: dict[str, int] = {}
    for summary in summaries:
        if summary["Status"] == DELETING:
            continue
        name = summary["DurableExecutionName"]
        first_name, number = split_successor_name(name) or (name, 0)
        # The whole name is looked up too, since a chain's first name may look like a successor's.
        is_first_of_listed_chain = name in last_numbers
        is_earlier_in_listed_chain = number < last_numbers.get(first_name, 0)
        if is_first_of_listed_chain or is_earlier_in_listed_chain:
            continue
        execution = AwsExecution.from_summary(api, function_name, summary)
        try:
            succession = execution.succession()
        except RunNotFoundError:  # AWS has deleted it since the listing.
            continue
        if succession is not None:
            if first_name in last_numbers:  # An older chain had the same name.
                continue
            last_numbers[first_name] = number
        yield ListedLink(execution, summary)
