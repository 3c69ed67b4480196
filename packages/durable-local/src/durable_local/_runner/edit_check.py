"""Checks a whole run for edited steps, before it is retried or resumed.

edits.py compares the steps of one execution. Here we do that for each execution that will be
invoked again, and then either refuse the run or, for `--keep`, accept today's steps. In all of
these functions, `plan` is that of the retry, or None for a resume.
"""

from collections.abc import Iterator

from durable_core.extend.hosts import Storage
from durable_local._retry.changes import Plan
from durable_local._retry.plan import path_to_run_again
from durable_local._runner.edit_refusal import EditRefusal
from durable_local._runner.edits import StepComparison
from durable_local._runner.invoker import Invoker
from durable_local._runner.settings import Changes
from durable_local._service.execution import Execution, RunStatus
from durable_local._service.service import LocalService


def refuse_edited_steps(
    service: LocalService,
    invoker: Invoker,
    plan: Plan | None,
    changes: Changes,
    reader: Storage,
    can_resume: bool = True,
) -> None:
    """Raise `EditRefusal` if a stored result might go to another step than its own.

    Some stored steps cannot be reached until something new has run. Their ids are put in
    `invoker.uncompared_steps`, so that the real replay checks them. `can_resume` says whether the
    refusal may advise a resume, which a served run does not have.
    """
    root = service.root
    is_retry = plan is not None
    is_strict = is_retry or changes.code
    edited_ids: dict[Execution, set[str]] = {}
    paths = []
    variables: list[str] = []
    unread_variables: list[str] = []
    for execution, comparison in _compare_steps(service, invoker, plan):
        ids = comparison.find_edited(is_strict, is_unchanged=not changes.anything)
        variables += comparison.differing_variables
        unread_variables += comparison.unread_variables
        if is_strict:
            invoker.uncompared_steps[execution.arn] = comparison.unreached()
        if is_retry:
            ids |= comparison.shifted_without_digests(changes.code)
        edited_ids[execution] = ids

        suffix = ""
        if execution is not root:
            suffix = f" (in {execution.function})"
        paths += [execution.path(id) + suffix for id in execution.operations if id in ids]
    if paths:
        start = path_to_run_again(root, edited_ids, reader.get_text)
        raise EditRefusal(paths, start, is_retry, variables, unread_variables, can_resume)


def steps_to_keep(
    service: LocalService, invoker: Invoker, plan: Plan | None
) -> dict[int, dict[str, str]]:
    """Return the `Step` facts to store for `--keep`, so that the same edit is not refused again.

    They are listed by the index of their execution, and then by the id of their operation.
    """
    kept = {}
    for execution, comparison in _compare_steps(service, invoker, plan):
        facts = comparison.todays_facts()
        if facts:
            kept[execution.index] = facts
    return kept


def _compare_steps(
    service: LocalService, invoker: Invoker, plan: Plan | None
) -> Iterator[tuple[Execution, StepComparison]]:
    """Yield a comparison for each execution whose handler may be invoked again."""
    pending = [service.root]
    while pending:
        execution = pending.pop()
        after_plan = execution
        if plan is not None and execution in plan.changes:
            after_plan = execution.as_retried(plan.changes[execution])
        pending.extend(after_plan.callees.values())  # They may outlive their caller.
        if after_plan.status != RunStatus.RUNNING:
            continue
        if len(after_plan.operations) > 1:  # The first record is that of the execution itself.
            handler = invoker.handler_of(execution)
            yield execution, StepComparison(after_plan, execution, handler, service.log.blobs)
