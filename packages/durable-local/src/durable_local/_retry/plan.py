"""The planner's entry points, which run its stages in order."""

from durable_core.extend.clients import CLOSING_ID
from durable_local._errors import RunnerError
from durable_local._retry.advice import suggest_request
from durable_local._retry.cancelled import (
    check_cancellation_stays,
    has_ended_as_cancelled,
    search_failed_undo_steps,
)
from durable_local._retry.changes import Plan, write_plan
from durable_local._retry.checks import (
    check_repeats,
    check_something_to_retry,
    restart_undone_blocks,
)
from durable_local._retry.history import GetText, HistoryTree
from durable_local._retry.nodes import HistoryNode
from durable_local._retry.paths import find_nodes
from durable_local._retry.request import RetryRequest
from durable_local._retry.search import RetrySearch
from durable_local._service.execution import Execution, RunStatus


def plan_retry(execution: Execution, request: RetryRequest, get_text: GetText) -> Plan:
    """Return the changes that carry out a request, without making them.

    Raises `Refusal` if other options would allow the retry, and `RunnerError` if none would.
    """
    if execution.status == RunStatus.RUNNING:
        raise RunnerError("Only a run that has ended can be retried. Resume this one.")
    if execution.successor_name is not None:
        raise RunnerError(
            f"This execution has continued as {execution.successor_name}. Retry that."
        )
    history = HistoryTree(execution, get_text)
    if has_ended_as_cancelled(execution):
        search = search_failed_undo_steps(history, request)
        if request.path is None:
            check_repeats(search, request)
        return write_plan(history, search.impact)

    if request.path is None:
        search = _search_whole_run(history, request.failed)
    else:
        search = _search_at(history, request.path, request.failed)
    _take_back_closing(search)
    check_something_to_retry(search, request)
    if execution.is_asked_to_cancel:
        check_cancellation_stays(search, request)

    # `--from PATH` accepts that everything from there on runs again. With `--failed`, the path only
    # limits the search for failures, so the user must also pass `--repeat` to accept that.
    accepts_repeats = request.path is not None and (request.repeat or not request.failed)
    try:
        restart_undone_blocks(search, accepts_repeats)
    except RunnerError:
        if execution.is_asked_to_cancel:
            # The refusal advises `--from`, so first make sure that this would not be refused too.
            restart_undone_blocks(search, True)
            check_cancellation_stays(search, request)
        raise
    if execution.is_asked_to_cancel:  # Those blocks may have begun before the cancellation.
        check_cancellation_stays(search, request)
    if not accepts_repeats:
        check_repeats(search, request)
    return write_plan(history, search.impact)


def path_of_mismatch(execution: Execution, get_text: GetText) -> str | None:
    """Return the path to retry from, if a run's code or items no longer match its history."""
    history = HistoryTree(execution, get_text)
    for origin in history.root.facts.get("Fault", ()):
        node = history.get(execution, origin[0])
        if node is not None:
            return suggest_request(_search_from(history, node)).path
    return None


def path_to_run_again(root: Execution, ids: dict[Execution, set[str]], get_text: GetText) -> str:
    """Return the `--from` path that runs all these operations again.

    If no single path does, return that of the first one.
    """
    history = HistoryTree(root, get_text)
    nodes = [node for node in history.root.walk() if node.id in ids.get(node.execution, ())]
    first = nodes[0]
    for start in (first, *first.ancestors()):
        if start.path:
            search = _search_from(history, start)
            if search.impact.removed.issuperset(nodes):
                return suggest_request(search).path or first.path
    return suggest_request(_search_from(history, first)).path or first.path


def _take_back_closing(search: RetrySearch) -> None:
    """Open an execution that had closed for its successor, or else no handler would run.

    A handover that was only stopped goes on as it was.
    """
    root = search.history.root
    closing = search.history.get(root.execution, CLOSING_ID)
    if closing is not None and (search.chosen or root.status == "FAILED"):
        search.restart(closing)


def _search_from(history: HistoryTree, start: HistoryNode) -> RetrySearch:
    """Choose one node to run again from its start, and nothing else."""
    search = RetrySearch(history, within=())
    search.restart(start)
    return search


def _search_whole_run(history: HistoryTree, every_failure: bool) -> RetrySearch:
    """Choose what a request without `--from` runs again."""
    search = RetrySearch(history, within=None)
    if history.root.status != "SUCCEEDED":
        search.choose_what_ended_the_run()
    if every_failure:
        search.choose_every_failure(history.own_nodes())
    return search


def _search_at(history: HistoryTree, path: str, only_failures: bool) -> RetrySearch:
    """Choose what a request with `--from` runs again."""
    starts = find_nodes(history, path)
    if only_failures:
        inside: list[HistoryNode] = []
        for start in starts:
            inside.extend(start.walk())
        search = RetrySearch(history, within=set(inside))
        search.choose_every_failure(inside)
    else:
        search = RetrySearch(history, within=())
        for start in starts:
            search.restart(start)
    return search
