"""Finds the open callbacks of a run on AWS, and answers them.

AWS has no call that lists callbacks, so they are read from the run's history.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from durable_aws._runs.history import History
from durable_aws._runs.lambda_api import CallbackClosed, LambdaApi, NotFound
from durable_core import RunEndedError
from durable_core.extend.clients import AnswerableCallback, id_that_names, pick_callbacks
from durable_core.extend.hosts import Facts, Kinds, infer_facts
from durable_core.extend.inboxes import is_closed
from durable_core.service import ErrorObject

CallbackT = TypeVar("CallbackT", bound=AnswerableCallback)

_MAX_CALLBACKS_NAMED = 8


class AwsCallback(AnswerableCallback):
    """An open callback of an execution on AWS.

    The service may take an answer for a run that has ended, and nobody would receive it. So each
    answer first calls `check_running`, which raises if the run has ended.
    """

    def __init__(
        self, api: LambdaApi, callback_id: str, facts: Facts, check_running: Callable[[], None]
    ) -> None:
        self.id = callback_id
        self.path = facts["Path"]
        self.name = facts.get("Name")
        self._api = api
        self._check_running = check_running

    def heartbeat(self) -> None:
        self._check_running()
        answer_callback(self._api, self, "heartbeat")

    def _send_success(self, text: str | None) -> None:
        self._check_running()
        answer_callback(self._api, self, "success", result=text)

    def _send_failure(self, error: ErrorObject) -> None:
        self._check_running()
        answer_callback(self._api, self, "failure", error=error)


def answer_callback(
    api: LambdaApi,
    callback: AnswerableCallback,
    kind: str,
    result: str | None = None,
    error: ErrorObject | None = None,
) -> None:
    """Send a "success", a "failure" or a "heartbeat". Raise `RunEndedError` if it is too late."""
    request: dict[str, Any] = {"CallbackId": callback.id}
    if result is not None:
        request["Result"] = result.encode()
    if error is not None:
        request["Error"] = error
    try:
        api.call(f"send_durable_execution_callback_{kind}", **request)
    except (CallbackClosed, NotFound) as refusal:
        raise RunEndedError(f"The callback {callback.path!r} is closed. {refusal}") from refusal


def find_callback(
    api: LambdaApi, root: History, name: str, check_running: Callable[[], None]
) -> AwsCallback:
    """Return the one open callback with this name, path or id, in a run or in its callees."""
    awaited = []
    abandoned = []
    histories = [root]
    for history in histories:  # The list grows as we go.
        if not history.is_running:
            continue
        facts = infer_facts(history.operations, {})
        for operation in history.open_operations("CALLBACK"):
            if operation.get("SubType") in (Kinds.MESSAGE.subtype, Kinds.CANCEL_REQUEST.subtype):
                continue
            callback_id = history.starts[operation["Id"]]["CallbackId"]
            named_id = id_that_names(operation, history.operations)
            callback = AwsCallback(api, callback_id, facts[named_id], check_running)
            if is_closed(operation.get("ParentId"), history.operations):
                abandoned.append(callback)
            else:
                awaited.append(callback)
        for invoke in history.open_operations("CHAINED_INVOKE"):
            callee = history.fetch_callee(api, invoke)
            if callee is not None:
                histories.append(callee)
    return choose_callback(awaited, abandoned, name)


def choose_callback(
    awaited: Sequence[CallbackT], abandoned: Sequence[CallbackT], name: str
) -> CallbackT:
    """Return the one callback with this name, path or id, or raise `LookupError`.

    An abandoned one, whose context has ended, is chosen only if no other matches. Beyond that,
    AWS cannot say which of two is awaited.
    """
    try:
        matches = pick_callbacks(awaited, name)
    except LookupError:
        matches = pick_callbacks([*awaited, *abandoned], name)
    if len(matches) > 1:
        shown = matches[:_MAX_CALLBACKS_NAMED]
        listed = ", ".join(f"{callback.path!r} (id {callback.id})" for callback in shown)
        raise LookupError(
            f"{len(matches)} callbacks named {name!r} are open. Pass a path or an id: {listed}."
        )
    return matches[0]
