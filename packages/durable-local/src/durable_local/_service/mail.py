"""The messages of a run. The local service invokes nothing by itself, so it has to queue them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from durable_core.extend.clients import id_envelope
from durable_core.extend.hosts import Kinds
from durable_local._service.execution import Entry, Execution, RunStatus

_Callback = tuple[Execution, str]
"""An execution, and the id of the operation in it."""


class Mail:
    """The messages that a run has been sent, and which callback of an inbox took each.

    A message's *number* is its position among all that were sent. Its *envelope* holds the id
    that the sender gave it, by which a second copy is recognized.

    Args:
        earlier_ids: The envelopes of the messages that earlier executions of a chain have taken.
    """

    def __init__(self, earlier_ids: Iterable[str] = ()) -> None:
        self._envelopes = set(earlier_ids)
        self.queued: defaultdict[str, dict[int, str]] = defaultdict(dict)
        """The texts of the undelivered messages, by the inbox's stored name and by number."""
        self._sent: list[Entry] = []
        self._open: dict[_Callback, None] = {}
        """The callbacks that wait for a message, as an ordered set."""
        self._delivered: dict[_Callback, int] = {}
        """The number of the message with which each callback was answered."""

    @property
    def has_messages(self) -> bool:
        """Whether the run has ever been sent a message."""
        return bool(self._sent)

    def add(self, entry: Entry) -> None:
        """Queue the message of a `MessageSent` entry."""
        self.queued[entry["Inbox"]][len(self._sent)] = entry["Text"]
        self._sent.append(entry)
        envelope = id_envelope(entry["Text"])
        if envelope is not None:
            self._envelopes.add(envelope)

    def has_been_sent(self, envelope: str) -> bool:
        """Return whether the run has been sent a message in this envelope."""
        return envelope in self._envelopes

    def still_to_deliver(self) -> list[Entry]:
        """Return the entries of the messages that no inbox has accepted, oldest first."""
        return [
            entry
            for number, entry in enumerate(self._sent)
            if number in self.queued[entry["Inbox"]]
        ]

    def sent_at(self, number: int) -> int | None:
        """Return when a message was sent, or None if format 2 stored it. Races go by this time."""
        return self._sent[number].get("SentAt")

    def apply(self, entry: Entry, execution: Execution, executions: Sequence[Execution]) -> None:
        """Note what an entry of `execution` means for the messages, which is usually nothing."""
        if entry["EventType"] == "ExecutionRetried":
            self._requeue_after_retry(executions)
            return
        if entry.get("SubType") != Kinds.MESSAGE.subtype:
            return
        callback = (execution, entry["Id"])
        if entry["EventType"] == "CallbackStarted":
            self._open[callback] = None
        else:
            self._open.pop(callback, None)
            number = entry["Local"]["Message"]
            self._delivered[callback] = number
            del self.queued[entry["Name"]][number]

    def open_callbacks(self) -> Iterator[_Callback]:
        """Yield the callbacks that wait for a message: callers' first, and then the oldest."""
        for execution, id in sorted(self._open, key=lambda callback: callback[0].index):
            if execution.status == RunStatus.RUNNING and id in execution.operations:
                yield execution, id

    def _requeue_after_retry(self, executions: Sequence[Execution]) -> None:
        """Queue the messages of the inboxes that a retry has removed, for their replacements."""
        for callback in list(self._delivered):
            if not _still_exists(callback, executions):
                number = self._delivered.pop(callback)
                entry = self._sent[number]
                self.queued[entry["Inbox"]][number] = entry["Text"]
        for name, messages in self.queued.items():
            self.queued[name] = dict(sorted(messages.items()))
        self._open = {
            callback: None for callback in self._open if _still_exists(callback, executions)
        }


def _still_exists(callback: _Callback, executions: Sequence[Execution]) -> bool:
    """Return whether a retry has kept a callback, and all the invokes that lead to it."""
    execution, id = callback
    if id not in execution.operations:
        return False
    while execution.caller:
        caller_index, invoke_id = execution.caller
        caller = executions[caller_index]
        if caller.callees.get(invoke_id) is not execution:
            return False
        execution = caller
    return True
