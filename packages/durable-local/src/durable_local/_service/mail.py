"""The messages of a run. The local service invokes nothing by itself, so it has to queue them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from durable_core.extend.clients import id_envelope
from durable_core.extend.hosts import Kinds
from durable_local._service.execution import Entry, Execution, RunStatus


class Mail:
    def __init__(self, earlier_ids: Iterable[str] = ()) -> None:
        """`earlier_ids` are the envelopes of the messages that a chain has recently taken."""
        self._envelopes = set(earlier_ids)
        """Those of all the messages that have had an id."""
        self.queued: defaultdict[str, dict[int, str]] = defaultdict(dict)
        """By the inbox's name on the wire, and the message's number."""
        self._sent: list[Entry] = []
        self._open: dict[tuple[Execution, str], None] = {}
        self._delivered: dict[tuple[Execution, str], int] = {}

    @property
    def has_messages(self) -> bool:
        """Whether the run has ever been sent a message."""
        return bool(self._sent)

    def add(self, entry: Entry) -> None:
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
        """Take in an entry that the execution has."""
        if entry["EventType"] == "ExecutionRetried":
            self._take_back(executions)
        elif entry.get("SubType") != Kinds.MESSAGE.subtype:
            pass
        elif entry["EventType"] == "CallbackStarted":
            self._open[execution, entry["Id"]] = None
        else:
            self._open.pop(place := (execution, entry["Id"]), None)
            self._delivered[place] = number = entry["Local"]["Message"]
            del self.queued[entry["Name"]][number]

    def open_callbacks(self) -> Iterator[tuple[Execution, str]]:
        """Callers first, and then the oldest."""
        for execution, id in sorted(self._open, key=lambda place: place[0].index):
            if execution.status == RunStatus.RUNNING and id in execution.operations:
                yield execution, id

    def _take_back(self, executions: Sequence[Execution]) -> None:
        """A retry has taken out some inboxes, whose messages are for those that replace them."""
        for place in [each for each in self._delivered if not _is_kept(*each, executions)]:
            entry = self._sent[number := self._delivered.pop(place)]
            self.queued[entry["Inbox"]][number] = entry["Text"]
        for name, messages in self.queued.items():
            self.queued[name] = dict(sorted(messages.items()))
        self._open = {each: None for each in self._open if _is_kept(*each, executions)}


def _is_kept(execution: Execution, id: str, executions: Sequence[Execution]) -> bool:
    if id not in execution.operations:
        return False
    while execution.caller:
        caller = executions[execution.caller[0]]
        if caller.callees.get(execution.caller[1]) is not execution:
            return False
        execution = caller
    return True
