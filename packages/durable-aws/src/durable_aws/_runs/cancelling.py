"""Asks an execution on AWS to wind up, by answering the callback that it opens for that.

AWS passes nothing on, so we also answer that callback in each open callee that does the
execution's own work: the parts of a map, and a `recurse`. The execution may start another just as
we answer, since it hears of the request only from the reply to its next checkpoint. So we watch it
until an invocation has ended since our answer, or else for a limited time.

An execution that calls `continue_as_new` first stores a step named `Closing`. It then decides what
its successor inherits, which includes a request to cancel. So the order of two events matters:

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

# How long we wait for an execution to open its callback, or to start its successor.
_CANCEL_SECONDS = 120.0
# How long an invocation is watched for new callees. `_seconds_to_watch` chooses between these.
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
    """Whether it needs no further look, since it has ended or has been asked and watched."""


class Canceller:
    """Makes one request to cancel a run, which may take it to several executions."""

    def __init__(self) -> None:
        self.has_asked = False
        """Whether an execution has taken our answer."""
        self._callees: dict[str, _Target] = {}

    def cancel(self, execution: AwsExecution) -> None:
        """Return once an execution and its callees have been asked.

        Raises `RunEndedError` if it ends first, as it does when the request is for its successor.
        """
        root = _Target(execution.arn)
        self._callees = {}
        deadline = time.monotonic() + _CANCEL_SECONDS
        pause = _FIRST_PAUSE
        while True:
            if not root.is_done:
                self._advance_root(execution, root)
            self._advance_callees(execution.api)
            if root.is_done and all(callee.is_done for callee in self._callees.values()):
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
        """Look at the run's own execution once, and ask it if that is possible by now."""
        history = execution.read_history()
        is_for_successor = _has_closed_before_answer(history)
        if not history.is_running:
            if root.asked_at is None or is_for_successor:
                raise execution.ended_error()
            root.is_done = True
            return
        has_closed = CLOSING_ID in history.end_event_ids
        if not has_closed and _will_open_no_callback(history):
            raise not_cancellable(execution.run_name)
        is_done = self._ask(execution.api, root, history)
        # If the successor must be asked too, we go on looking until this execution has ended.
        root.is_done = is_done and not is_for_successor

    def _advance_callees(self, api: LambdaApi) -> None:
        """Look once at each callee that is not done, and ask it if that is possible by now."""
        for callee in list(self._callees.values()):
            if callee.is_done:
                continue
            try:
                history = History(fetch_events(api, callee.arn))
            except NotFound:  # It has only just been started.
                continue
            if not history.is_running or _will_open_no_callback(history):
                callee.is_done = True
            else:
                callee.is_done = self._ask(api, callee, history)

    def _ask(self, api: LambdaApi, target: _Target, history: History) -> bool:
        """Answer a running execution's callback if it is open, and then note its callees.

        Returns whether the execution needs no further look.
        """
        if CANCEL_REQUEST_ID not in history.operations:
            return False
        answer_event_id = history.end_event_ids.get(CANCEL_REQUEST_ID)
        if target.asked_at is None:
            if answer_event_id is None and not self._answer(api, history):
                return False
            target.asked_at = time.monotonic()
        if target.has_only_steps:
            return True
        if answer_event_id is None:
            # Only a history that shows the answer is sure to have all the callees from before it.
            return False

        knows_all_callees = self._note_callees(history)
        has_heard = history.last_invocation_end_event_id > answer_event_id
        seconds_watched = time.monotonic() - target.asked_at
        is_watch_over = seconds_watched >= _seconds_to_watch(history, answer_event_id)
        return knows_all_callees and (has_heard or is_watch_over)

    def _answer(self, api: LambdaApi, history: History) -> bool:
        """Answer the callback, and return whether AWS took it. If not, the history shows why."""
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
            self._callees.setdefault(arn, _Target(arn, has_only_steps))
        return knows_all


def _has_closed_before_answer(history: History) -> bool:
    """Return whether an execution had stored its `Closing` step before any request to cancel it."""
    closing_event_id = history.end_event_ids.get(CLOSING_ID)
    if closing_event_id is None:
        return False
    answer_event_id = history.end_event_ids.get(CANCEL_REQUEST_ID)
    return answer_event_id is None or answer_event_id > closing_event_id


def _seconds_to_watch(history: History, answer_event_id: int) -> float:
    """Return how long after our answer an invocation is watched for new callees.

    A step ends with a checkpoint, whose reply tells the invocation of the request. So if a step has
    ended since our answer, the invocation knows. If one is still running, the invocation will know
    before it goes on from there. A short watch is enough in both cases. Otherwise it may be busy
    with code outside any step, and start a callee much later without having heard.
    """
    for operation in history.operations.values():
        if operation["Type"] != "STEP":
            continue
        end_event_id = history.end_event_ids.get(operation["Id"])
        if end_event_id is None or end_event_id > answer_event_id:
            return _SHORT_WATCH_SECONDS
    return _LONG_WATCH_SECONDS


def _will_open_no_callback(history: History) -> bool:
    """Return whether an execution has begun its own work without letting itself be cancelled."""
    if CANCEL_REQUEST_ID in history.operations:
        return False
    subtypes = (operation.get("SubType") for operation in history.operations.values())
    return any(subtype not in _INHERITED_SUBTYPES for subtype in subtypes)
