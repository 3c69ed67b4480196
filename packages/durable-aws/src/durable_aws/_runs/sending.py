"""Sends a message to a run on AWS, by answering the callback on which an inbox waits.

AWS cannot cancel a callback, so it takes an answer even when the inbox's context has just ended.
A message therefore counts as accepted only once the run opens the inbox's next callback. We call
that the *receipt*.

    we answer ... the run opens the next callback      accepted
    we answer ... the context or its execution ends    in no inbox, so we send it again
    another sender answers first                       we look for the next callback

An answer can also seem to fail because its reply was lost. If we then moved on, the message might
arrive twice. So we keep to one callback until the history shows one of these three outcomes.

A message with an id is dropped if the history shows a receipt for one with the same id. We look
for that after we have chosen a callback, so we see the receipts of all the callbacks before it.
If two senders choose the same callback, AWS takes one answer, and the other sender looks again.
"""

import random
import time
from dataclasses import dataclass

from durable_aws._runs import history
from durable_aws._runs.lambda_api import Denied, LambdaApi, NotFound
from durable_aws._runs.tail import Event, HistoryTail
from durable_core import RunnerError
from durable_core.extend.clients import id_envelope
from durable_core.extend.hosts import Kinds, typed_name
from durable_core.extend.inboxes import left_id, next_message_id

# How long we try to deliver a message.
_SEND_SECONDS = 120.0

# The pauses between two looks at the history grow like this, in seconds.
_FIRST_PAUSE = 0.1
_PAUSE_GROWTH = 1.5
_MAX_PAUSE = 5.0


@dataclass
class _InboxCallback:
    """An inbox's latest callback."""

    tail: HistoryTail
    start: Event
    has_taken_our_answer: bool = False

    @property
    def end(self) -> Event | None:
        """The event that ended the callback, or None if it is still open."""
        return self.tail.ends.get(self.start["Id"])

    @property
    def has_receipt(self) -> bool:
        """Whether the run has opened the next callback, and so accepted this one's answer."""
        return next_message_id(self.start["Id"]) in self.tail.starts

    @property
    def is_closed(self) -> bool:
        """Whether the inbox's context or its execution has ended."""
        context_id = self.start.get("ParentId") or ""
        if left_id(context_id, self.start["Name"]) in self.tail.starts:
            return True
        return self.tail.has_ended or self.tail.is_abandoned(self.start)


def _answer_in(event: Event) -> str:
    """Return the text with which an event answers a callback, or "" if it is another event."""
    details = event.get("CallbackSucceededDetails") or {}
    result = details.get("Result") or {}
    return result.get("Payload") or ""


class Sender:
    """Delivers one message to an inbox of a run.

    AWS may not list a new run at once, so "not found" is ignored until the monotonic time
    `visible_by`.
    """

    def __init__(
        self, api: LambdaApi, arn: str, inbox: str, sealed: str, visible_by: float
    ) -> None:
        self._api = api
        self._inbox = inbox
        self._sealed = sealed
        self._id_envelope = id_envelope(sealed)
        self._visible_by = visible_by
        self._root = HistoryTail(api, arn)
        self._callees: dict[str, HistoryTail] = {}
        self._target: _InboxCallback | None = None
        self._obstacle = ""
        """Why the last try did not deliver the message. It is empty before the first."""
        self._pause = _FIRST_PAUSE

    def send(self) -> bool:
        """Return True once the message is accepted, and False if the run has ended without it."""
        try:
            return self._send_until_deadline()
        except RunnerError as error:
            if not self._may_yet_arrive():
                raise
            advice = "It may yet arrive, so look for it with durable show before you resend it."
            raise type(error)(f"{error} {advice}") from error

    def _send_until_deadline(self) -> bool:
        deadline = time.monotonic() + _SEND_SECONDS
        while True:
            # The root is read first, so that we see any receipt that came before it ended.
            self._refresh_root()
            is_accepted = self._poll_target()
            if is_accepted:
                return True
            if self._target is None and not self._root.has_ended:
                self._target = self._find_target()
            if self._is_duplicate():
                return True
            if self._root.has_ended:
                return False
            if time.monotonic() > deadline and self._obstacle:
                raise RunnerError(
                    f"The message was not taken within {_SEND_SECONDS:g} seconds: {self._obstacle}."
                )
            self._try_to_answer()
            time.sleep(random.uniform(self._pause / 2, self._pause))
            self._pause = min(_PAUSE_GROWTH * self._pause, _MAX_PAUSE)

    def _refresh_root(self) -> None:
        try:
            self._root.refresh()
        except NotFound:
            if time.monotonic() > self._visible_by:
                raise

    def _poll_target(self) -> bool:
        """Look at our callback again, and return whether it has accepted the message.

        If it no longer can, we let go of it, so that another is chosen.
        """
        target = self._target
        if target is None:
            return False
        if target.tail is not self._root:
            target.tail.refresh()
        if target.has_receipt and self._holds_our_message(target):
            return True
        if target.has_receipt or target.is_closed:
            self._target = None
            # The run is moving, so the next callback will not be long in coming.
            self._pause = _FIRST_PAUSE
        return False

    def _holds_our_message(self, target: _InboxCallback) -> bool:
        if target.has_taken_our_answer:
            return True
        return _answer_in(target.end or {}) == self._sealed

    def _is_duplicate(self) -> bool:
        """Return whether the run, or a callee, has accepted a message with our message's id."""
        if self._id_envelope is None:
            return False
        tails = [self._root]
        for tail in tails:  # The list grows as we go.
            for event in tail.newest_first():
                if event["EventType"] == "ChainedInvokeStarted":
                    callee = self._read_callee(event)
                    if callee is not None:
                        tails.append(callee)
                has_our_id = _answer_in(event).startswith(self._id_envelope)
                if has_our_id and next_message_id(event["Id"]) in tail.starts:
                    return True
        return False

    def _try_to_answer(self) -> None:
        """Answer our callback if it is still open, and note what holds the message up."""
        target = self._target
        if target is None:
            self._obstacle = f"no inbox {typed_name(self._inbox)!r} is open"
            return

        self._obstacle = "the run is busy or paused"
        if target.end is not None or target.has_taken_our_answer:
            return
        callback_id = target.start["CallbackStartedDetails"]["CallbackId"]
        try:
            self._api.call(
                "send_durable_execution_callback_success",
                CallbackId=callback_id,
                Result=self._sealed.encode(),
            )
        except Denied:
            self._target = None  # An answer that was refused cannot arrive.
            raise
        except RunnerError as error:
            self._obstacle = str(error)
        else:
            target.has_taken_our_answer = True
            self._pause = _FIRST_PAUSE

    def _find_target(self) -> _InboxCallback | None:
        """Return the latest callback of an open inbox, in the run or else in one of its callees."""
        tails = [self._root]
        for tail in tails:  # The list grows as we go.
            open_invokes = []
            for event in tail.newest_first():
                if event["EventType"] == "ChainedInvokeStarted" and event["Id"] not in tail.ends:
                    open_invokes.append(event)
                elif self._opens_our_inbox(event):
                    target = _InboxCallback(tail, event)
                    if not (target.has_receipt or target.is_closed):
                        return target
            for invoke in reversed(open_invokes):
                if tail.is_abandoned(invoke):
                    continue
                callee = self._read_callee(invoke)
                if callee is not None and not callee.has_ended:
                    tails.append(callee)
        return None

    def _opens_our_inbox(self, event: Event) -> bool:
        if event["EventType"] != "CallbackStarted":
            return False
        return event.get("SubType") == Kinds.MESSAGE.subtype and event.get("Name") == self._inbox

    def _read_callee(self, invoke: Event) -> HistoryTail | None:
        """Return the history of an invoked execution, or None if no message can go to it."""
        details = invoke.get("ChainedInvokeStartedDetails") or {}
        arn = details.get("DurableExecutionArn")
        if not arn or history.is_part_of_map_steps(invoke.get("SubType"), details):
            return None
        callee = self._callees.setdefault(arn, HistoryTail(self._api, arn))
        if callee.has_ended:
            return callee
        try:
            callee.refresh()
        except (Denied, NotFound):
            return None
        return callee

    def _may_yet_arrive(self) -> bool:
        """Return whether a callback holds our answer, or might without our knowing."""
        target = self._target
        return target is not None and (target.end is None or self._holds_our_message(target))
