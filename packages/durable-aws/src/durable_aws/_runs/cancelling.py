"""Asks an execution on AWS to wind up, by answering the callback that it opens for that.

AWS passes nothing on, so we also answer that callback in each open callee that does the
execution's own work: the parts of a map, and a `recurse`. The execution may start another just as
we answer, since it hears of the request only from the reply to its next checkpoint. So we watch it
until an invocation has ended since our answer, or else for a limited time.

An execution that hands over decides what to pass on after it has stored its `Closing` step:

    our answer ... Closing      it has heard of the request, so there is nothing more to do
    Closing ... our answer      it may not have, so the successor is asked too
"""

import time
from dataclasses import dataclass

from durable_aws._runs.execution import AwsExecution
from durable_aws._runs.history import History, fetch_events, is_part_of_map_steps
from durable_aws._runs.lambda_api import CallbackClosed, LambdaApi, NotFound, Rejected
from durable_core import RunnerError
from durable_core.extend.clients import (
    CANCEL_REQUEST_ID,
    CLOSING_ID,
    forwarding_id,
    not_cancellable,
)
from durable_core.extend.hosts import Kinds

# How long we wait for an execution to open its callback, or to finish handing over.
_CANCEL_SECONDS = 120.0
# How long an invocation is watched for new callees. The short time applies if it has made a
# checkpoint since our answer, or will make one at the end of a step before it starts anything.
_SHORT_WATCH_SECONDS = 2.0
_LONG_WATCH_SECONDS = 30.0

# The pauses between two looks at the histories grow like this, in seconds.
_FIRST_PAUSE = 0.1
_PAUSE_GROWTH = 1.5
_MAX_PAUSE = 2.0

# An execution stores what it has inherited before it opens the callback, or in the same call.
_INHERITED_SUBTYPES = (
    Kinds.MESSAGE_COPY.subtype,
    Kinds.MESSAGES_LEFT.subtype,
    Kinds.STATE_COPY.subtype,
)


@dataclass
class _Target:
    """An execution that is to be asked."""

    arn: str
    has_only_steps: bool = False
    """Whether it is a part of a `map_steps`, and so has no callees."""
    asked_at: float | None = None
    """The monotonic time at which we knew that its callback was answered."""
    is_done: bool = False


class Canceller:
    """Makes one request to cancel a run, which may take it to several executions."""

    def __init__(self) -> None:
        self.has_asked = False
        """Whether an execution has taken our answer."""
        self._targets: dict[str, _Target] = {}

    def cancel(self, execution: AwsExecution) -> None:
        """Return once an execution and its callees have been asked.

        Raises `RunEndedError` if it ends first, as it does when the request is for its successor.
        """
        root = _Target(execution.arn)
        self._targets = {}
        deadline = time.monotonic() + _CANCEL_SECONDS
        pause = _FIRST_PAUSE
        while True:
            if not root.is_done:
                self._advance_root(execution, root)
            self._advance_callees(execution.api)
            if root.is_done and all(callee.is_done for callee in self._targets.values()):
                return
            if time.monotonic() > deadline:
                raise RunnerError(
                    f"The request to cancel {execution.run_name!r} has not reached all of it in "
                    f"{_CANCEL_SECONDS:g} seconds. An execution has stored nothing yet, is paused, "
                    "or cannot start its successor. Cancel it again later, or stop it."
                )
            time.sleep(pause)
            pause = min(_PAUSE_GROWTH * pause, _MAX_PAUSE)

    def _advance_root(self, execution: AwsExecution, root: _Target) -> None:
        history = execution.read_history()
        answered_at = history.ended_in.get(CANCEL_REQUEST_ID)
        closed_at = history.ended_in.get(CLOSING_ID)
        is_for_successor = closed_at is not None and not (answered_at and answered_at < closed_at)
        if not history.is_running:
            if root.asked_at is None or is_for_successor:
                raise execution.ended_error()
            root.is_done = True
            return
        if closed_at is None and _will_open_no_callback(history):
            raise not_cancellable(execution.run_name)
        self._advance(execution.api, root, history)
        if is_for_successor:
            root.is_done = False

    def _advance_callees(self, api: LambdaApi) -> None:
        for callee in list(self._targets.values()):
            if callee.is_done:
                continue
            try:
                history = History(fetch_events(api, callee.arn))
            except NotFound:  # It has only just been started.
                continue
            if not history.is_running or _will_open_no_callback(history):
                callee.is_done = True
            else:
                self._advance(api, callee, history)

    def _advance(self, api: LambdaApi, target: _Target, history: History) -> None:
        """Answer a running execution's callback if it is open, and then note its callees."""
        if CANCEL_REQUEST_ID not in history.operations:
            return
        answered_at = history.ended_in.get(CANCEL_REQUEST_ID)
        if target.asked_at is None:
            if answered_at is None and not self._answer(api, history):
                return
            target.asked_at = time.monotonic()
        if target.has_only_steps:
            target.is_done = True
            return
        if answered_at is None:  # Only a history that shows the answer has all that came before.
            return

        knows_all_callees = self._note_callees(history)
        has_heard = history.last_invocation_ended_in > answered_at
        is_watch_over = time.monotonic() - target.asked_at >= _seconds_to_watch(
            history, answered_at
        )
        target.is_done = knows_all_callees and (has_heard or is_watch_over)

    def _answer(self, api: LambdaApi, history: History) -> bool:
        """Return whether AWS has taken our answer. If not, the history will show why."""
        callback_id = history.starts[CANCEL_REQUEST_ID]["CallbackId"]
        try:
            api.call("send_durable_execution_callback_success", CallbackId=callback_id)
        except (CallbackClosed, NotFound, Rejected):
            return False
        self.has_asked = True
        return True

    def _note_callees(self, history: History) -> bool:
        """Add the callees to which the request goes on. Return whether AWS has named them all."""
        knows_all = True
        for invoke in history.open_operations("CHAINED_INVOKE"):
            if forwarding_id(invoke["Id"]) not in history.operations:
                continue
            arn = history.callee_arn(invoke)
            if not arn:
                knows_all = False
                continue
            details = history.starts[invoke["Id"]]
            has_only_steps = is_part_of_map_steps(invoke.get("SubType"), details)
            self._targets.setdefault(arn, _Target(arn, has_only_steps))
        return knows_all


def _seconds_to_watch(history: History, answered_at: int) -> float:
    for operation in history.operations.values():
        if operation["Type"] != "STEP":
            continue
        ended_at = history.ended_in.get(operation["Id"])
        if ended_at is None or ended_at > answered_at:
            return _SHORT_WATCH_SECONDS
    return _LONG_WATCH_SECONDS


def _will_open_no_callback(history: History) -> bool:
    """Return whether an execution has begun its own work without letting itself be cancelled."""
    if CANCEL_REQUEST_ID in history.operations:
        return False
    subtypes = (operation.get("SubType") for operation in history.operations.values())
    return any(subtype not in _INHERITED_SUBTYPES for subtype in subtypes)
