"""Stops an execution and the parts of its maps. AWS's own stop reaches nothing that it invoked."""

from durable_aws._runs.execution import AwsExecution, until_visible
from durable_aws._runs.history import History
from durable_aws._runs.lambda_api import LambdaApi, NotFound, Rejected
from durable_core.extend.clients import STOPPED, RunStatus
from durable_core.extend.hosts import Kinds


def stop_with_parts(execution: AwsExecution) -> tuple[bool, History]:
    """Stop an execution and its parts.

    Returns whether any of them was still running, and the execution's final history.
    """
    was_running = execution.status() == RunStatus.RUNNING
    if was_running:
        try:
            _send_stop(execution.api, execution.arn)
        except Rejected:
            if execution.status() == RunStatus.RUNNING:
                raise
            was_running = False

    history = until_visible(lambda: _read_final_history(execution))
    if history is None:
        history = execution.read_history()
    has_stopped_parts = _stop_parts(execution.api, history)
    return was_running or has_stopped_parts, history


def _read_final_history(execution: AwsExecution) -> History | None:
    """Return an execution's history, or None if that does not show its end yet."""
    history = execution.read_history()
    if history.is_running:
        return None
    return history


def _stop_parts(api: LambdaApi, history: History) -> bool:
    """Stop the open parts of an execution, and theirs. Return whether any was still running."""
    parts = [
        invoke
        for invoke in history.open_operations("CHAINED_INVOKE")
        if invoke.get("SubType") == Kinds.PART.subtype
    ]
    has_stopped_any = False
    for part in parts:
        arn = history.callee_arn(part)
        if not arn:
            continue
        try:
            _send_stop(api, arn)
        except (NotFound, Rejected):  # The part has already ended.
            continue
        has_stopped_any = True

    for part in parts:
        part_history = history.fetch_callee(api, part)
        if part_history is not None and _stop_parts(api, part_history):
            has_stopped_any = True
    return has_stopped_any


def _send_stop(api: LambdaApi, arn: str) -> None:
    api.call("stop_durable_execution", DurableExecutionArn=arn, Error=STOPPED)
