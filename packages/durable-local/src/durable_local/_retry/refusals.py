"""A retry must not build on what has been undone, or silently repeat an at-most-once step."""

import shlex

from durable_core.extend.hosts import UndoBlock
from durable_local._errors import RunnerError
from durable_local._retry.plan import Plan


class Refusal(RunnerError):
    def __init__(self, reason: str, start: str) -> None:
        super().__init__(f"{reason} To go on all the same, retry with --from {shlex.quote(start)}")
        self.reason = reason


def check_plan(plan: Plan, is_from_path: bool) -> None:
    history = plan.history
    visited = list(history.survey.positions)
    ends = {ids[-1] for _, ids in plan.unexplained if ids}
    for block in history.survey.blocks:
        undos = visited[block.closed : block.undone] if block.undone is not None else []
        if undos and (plan.removed | ends).intersection(undos):
            first = visited[block.opened]
            if not (is_from_path and first in plan.removed):
                reason = f"Undo steps have run, from {history.path(undos[0])} on."
                raise Refusal(reason, history.name_for_from(first))
    if is_from_path:
        return
    for context, ids in plan.unexplained:
        _check_unwinding(plan, context, ids, visited)
    for id in visited:
        if id in plan.removed and id in history.survey.at_most_once:
            reason = f"{history.path(id)} is at-most-once, and may have had its effect."
            raise Refusal(reason, history.name_for_from(id))


def _check_unwinding(plan: Plan, context: str | None, ids: list[str], visited: list[str]) -> None:
    """The context's own code raised, and today's no longer does, so replay shows no undo step."""
    history = plan.history
    blocks = [
        block
        for block in history.survey.blocks
        if block.context_id == context and block.has_undos and _begins_in(block, ids, visited)
    ]
    unreached = [id for id in ids if id not in history.survey.positions]
    unclosed = [block for block in blocks if block.closed is None]
    if unclosed or (blocks and unreached):
        first = visited[(unclosed or blocks[::-1])[0].opened]
        reason = "The failure came inside a compensating block, so its undo steps have run."
        raise Refusal(reason, history.name_for_from(first))


def _begins_in(block: UndoBlock, ids: list[str], visited: list[str]) -> bool:
    return block.opened < len(visited) and visited[block.opened] in ids
