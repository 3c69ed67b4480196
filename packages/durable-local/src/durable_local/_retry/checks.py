"""The reasons to refuse a retry, once the search has shown what it would touch."""

from durable_core.extend.hosts import Kinds
from durable_local._errors import RunnerError
from durable_local._retry.advice import suggest_request
from durable_local._retry.nodes import HistoryNode, innermost
from durable_local._retry.paths import list_names
from durable_local._retry.request import Refusal, RetryRequest
from durable_local._retry.search import RetrySearch


def check_something_to_retry(search: RetrySearch, request: RetryRequest) -> None:
    """Raise `RunnerError` if the retry would do nothing.

    A run that failed can be retried even with nothing chosen, as its own code may have raised.
    """
    if search.chosen:
        return
    has_succeeded = search.history.root.status == "SUCCEEDED"
    if has_succeeded and not request.failed:
        raise RunnerError(
            "This run has succeeded, so there is nothing to retry. To run again what failed in it, "
            "pass --failed, or --from PATH to start from an operation."
        )
    if request.path is not None:
        raise RunnerError(f"Nothing has failed at {request.path}, so there is nothing to retry.")
    if has_succeeded:
        raise RunnerError("Nothing has failed in this run, so there is nothing to retry.")


def restart_undone_blocks(search: RetrySearch, accepts_repeats: bool) -> None:
    """Restart the whole of each undone block that the retry touches, or raise `Refusal`.

    Suppose that a block ran `hold` and `pay`, and that `release` undid `hold` when `pay` failed.
    Running only `pay` again would charge for something that is no longer held. So `--from pay` is
    refused, and `--from hold` runs all three again.

    `accepts_repeats` says whether the request allows steps that succeeded to run again by naming a
    path. Without that, any undone block that the retry touches is refused.

    Restarting one block removes its followers, which may lie in another undone block. So this
    repeats until it finds no more.
    """
    removed = search.impact.removed
    restarted = set()
    while True:
        touched = search.blocks.undone_blocks_with(removed)
        pending = [block for block in touched if block not in restarted]
        if not pending:
            return
        for block in pending:
            includes_start = block.first_node in removed or search.covers(block.first_node)
            if not (accepts_repeats and includes_start):
                first_undo = list_names([block.first_undo_step])
                reason = f"Undo steps have run, from {first_undo} on."
                raise Refusal(reason, suggest_request(search))
            restarted.add(block)
            for node in block.nodes:
                search.restart(node)


def check_repeats(search: RetrySearch, request: RetryRequest) -> None:
    """Raise `Refusal` if the retry could repeat an effect that the request does not allow."""
    removed = [node for node in search.history.root.walk() if node in search.impact.removed]
    _check_at_most_once(search, removed)
    if request.repeat:
        return
    with_repeat = request._replace(repeat=True)
    if search.history.has_guessed_facts:
        raise Refusal(_explain_guessed_facts(removed), with_repeat)
    with_effects = [node for node in removed if _had_effect(node)]
    if with_effects:
        raise Refusal(_explain_repeats(search, with_effects), with_repeat)


def _check_at_most_once(search: RetrySearch, removed: list[HistoryNode]) -> None:
    """Refuse to remove an at-most-once step. Even one that failed may have had its effect."""
    steps = [node for node in removed if node.role == "at_most_once"]
    if not steps:
        return
    if len(steps) == 1:
        reason = f"{list_names(steps)} is at-most-once, and may have had its effect."
    else:
        reason = f"{list_names(steps)} are at-most-once, and may have had their effects."
    raise Refusal(reason, suggest_request(search))


def _had_effect(node: HistoryNode) -> bool:
    """Return whether running a node again would repeat something that the outside has seen."""
    if node.subtype in (Kinds.INVOKE.subtype, Kinds.SPAWN.subtype):
        # One that has not ended may have had effects already.
        return not node.has_failed
    if node.role in ("pure", "internal", "chunk"):
        # A chunk has no effect of its own, and its items are judged one by one.
        return False
    return node.status == "SUCCEEDED" and node.type in ("STEP", "CALLBACK")


def _explain_repeats(search: RetrySearch, repeated: list[HistoryNode]) -> str:
    failures = list_names(node for node in innermost(search.chosen) if node.has_failed)
    if failures:
        seen = f"the failure of {failures}"
    else:
        seen = "the error that ended the run"
    names = list_names(repeated)
    return f"A retry would repeat what has succeeded, as it may have seen {seen}: {names}."


def _explain_guessed_facts(removed: list[HistoryNode]) -> str:
    names = list_names(node for node in removed if node.type != "CONTEXT" and node.role != "chunk")
    return (
        "This run was stored in format 1, in which undo steps and at-most-once steps cannot "
        f"be recognised. A retry would run again: {names or 'nothing that is stored'}."
    )
