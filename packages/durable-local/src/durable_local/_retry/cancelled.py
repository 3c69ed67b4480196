"""What a retry may do to a run that was asked to cancel.

A retry never lifts the cancellation. The request stays in the history, and so does each record of
where `Cancelled` was raised, so replay raises it there again. All that is left to do for a run that
ended with `Cancelled` is to run the undo steps that failed:

    charge               kept
    reserve              kept
    cancelled            kept
    release   FAILED     removed, and so runs again
    refund               kept, since undo steps run whatever becomes of the others
"""

from durable_core.extend.hosts import Kinds
from durable_core.service import ErrorObject
from durable_local._errors import RunnerError
from durable_local._retry.history import HistoryTree
from durable_local._retry.nodes import HistoryNode
from durable_local._retry.paths import find_nodes
from durable_local._retry.request import RetryRequest
from durable_local._retry.search import RetrySearch
from durable_local._service.cancelling import cancel_notices_in
from durable_local._service.execution import Execution

_NEVER_LIFTED = "This run was cancelled, and a retry never takes that back."
_START_AGAIN = "To do its work after all, start a run with another name."


def has_ended_as_cancelled(execution: Execution) -> bool:
    return execution.is_asked_to_cancel and _is_cancelled(execution.error)


def search_failed_undo_steps(history: HistoryTree, request: RetryRequest) -> RetrySearch:
    """Choose the undo steps that have failed in a cancelled run, or raise `RunnerError`."""
    # The handler may have caught the failure of an earlier undo step, and built on that.
    winding_up = _all_after_cancellation(history)
    failed = [
        node for node in history.root.walk() if node in winding_up and _is_failed_undo_step(node)
    ]
    if not failed:
        raise RunnerError(
            f"{_NEVER_LIFTED} No undo step has failed since, so there is nothing to retry. "
            + _START_AGAIN
        )
    if request.path is not None:
        named = find_nodes(history, request.path)
        if not set(named).issubset(failed):
            raise RunnerError(
                f"{_NEVER_LIFTED} It can only run the undo steps that failed, which a retry "
                "without --from does."
            )
        failed = named

    search = RetrySearch(history, within=None)
    search.impact.spare_followers_of(_with_cancelled_ancestors(failed))
    search.choose_failures(failed)
    return search


def check_cancellation_stays(search: RetrySearch, request: RetryRequest) -> None:
    """Raise `RunnerError` if the retry would go back to before a run was cancelled."""
    history = search.history
    has_been_raised = any(map(_is_place_of_cancellation, history.root.walk()))
    if not has_been_raised and request.path is None:
        return  # Only failures are taken out, and `Cancelled` will be raised in their place.
    # An earlier step that is taken out would neither run again nor be undone.
    if not search.impact.removed <= _all_after_cancellation(history):
        raise RunnerError(f"{_NEVER_LIFTED} This one would start from before that. {_START_AGAIN}")


def _is_cancelled(error: ErrorObject | None) -> bool:
    return error is not None and error.get("ErrorType") == "Cancelled"


def _is_place_of_cancellation(node: HistoryNode) -> bool:
    """Return whether a node records that code was handed `Cancelled`."""
    if node.subtype == Kinds.CANCELLATION.subtype:
        return True
    return node.has_record and bool(cancel_notices_in(node.record.operation))


def _all_after_cancellation(history: HistoryTree) -> set[HistoryNode]:
    """Return the operations that began after their code was handed `Cancelled`."""
    pending = []
    for node in history.root.walk():
        has_passed_it_on = node.has_record and _is_cancelled(node.record.error)
        if has_passed_it_on or node.subtype == Kinds.CANCELLATION.subtype:
            pending += [follower.node for follower in node.followers]
        elif _is_place_of_cancellation(node) and node.parent is not None:
            # Nothing follows a marker of async code, but it is stored before any task acts on it.
            ids = list(node.execution.operations)
            later_ids = set(ids[ids.index(node.id) + 1 :])
            pending += [other for other in node.parent.walk() if other.id in later_ids]
    found = set()
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending += [follower.node for follower in node.followers]
            pending += node.children
    return found


def _is_failed_undo_step(node: HistoryNode) -> bool:
    block = node.facts.get("Undoes")
    if not block or not node.has_failed or node.parent is None:
        return False
    # The operations inside an undo step have the same fact as the step itself.
    return node.parent.facts.get("Undoes") != block


def _with_cancelled_ancestors(undo_steps: list[HistoryNode]) -> set[HistoryNode]:
    """Return the undo steps, and the contexts around them that will end as they did before."""
    nodes = set(undo_steps)
    for step in undo_steps:
        for ancestor in step.ancestors():
            stores_no_error = not ancestor.has_record or ancestor.type == "EXECUTION"
            if stores_no_error or _is_cancelled(ancestor.record.error):
                nodes.add(ancestor)
    return nodes
