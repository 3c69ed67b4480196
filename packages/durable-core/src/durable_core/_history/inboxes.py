"""What an execution's records say about its inboxes: which messages wait, and where.

A message first lies in the callback that it answered (see messages.py). If its context ends
before it is received, three kinds of record take it further. They are steps at the top of the
execution, where AWS never prunes them, and they are a stored format:

    MessageCopy        The text of one message. Its name tells when the message arrived.
    MessagesLeft       The copies that a context left unread as it ended, or that came with the
                       execution's input. It also keeps the ids of the context's messages.
    MessagesInherited  The copies that a new inbox, or a `recurse`, has taken over, and the
                       `MessagesLeft` records that this has used up.

A message is copied only once. Later records refer to that copy by its `CopyKey`, and list whole
ranges of keys, so passing on a long queue costs little.

Here "a", "b" and "c" were sent, and each turn receives one message:

    turn 1 opens    its callbacks take a, b and c
    turn 1 ends     MessageCopy b, MessageCopy c, MessagesLeft [b, c]
    turn 2 opens    MessagesInherited [b, c]
    turn 2 ends     MessagesLeft [c]

An async `receive` may take a message that no code then sees. That counts as unread too. The
handler has no record that could pass it on, so a `MessagesUnseen` step lists it for the report.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from typing import NamedTuple, cast

from durable_core._history.ids import Kinds, operation_id
from durable_core._history.message_copies import CopyKey, copies_listed_in, inherited_id
from durable_core._history.messages import InboxMessage, id_envelope, is_closed, next_message_id
from durable_core._history.records import Record, winner_in
from durable_core.limits import ID_STEM
from durable_core.service import Operation, Status


class InboxKey(NamedTuple):
    """Identifies one inbox of an execution."""

    context_id: str
    """The id of the context that opened it, or "" for the handler's own."""
    name: str
    """Its name, as `wire_name` writes it."""


class AcceptedMessage(NamedTuple):
    """A message that an inbox has accepted."""

    copy_key: CopyKey
    """The key under which it has been copied, or will be if it is left unread."""
    operation: Operation
    """The callback or the copy that holds its text."""


def last_unseen(history: Mapping[str, Operation]) -> tuple[str, list[str]]:
    """Return the id for a next `MessagesUnseen` record, and the messages that the last one lists.

    There may be several, since a retry lets the handler end again.
    """
    unseen_ids = []
    number = 0
    while (record_id := operation_id("messages-unseen", number)) in history:
        unseen_ids = json.loads(Record(history[record_id]).result or "[]")
        number += 1
    return record_id, unseen_ids


class InboxIndex:
    """An index of the records of messages. Give `note` each record that is new or has changed."""

    def __init__(self, history: Mapping[str, Operation]) -> None:
        self.history = history
        self._callback_ids: dict[InboxKey, set[str]] = {}
        self._inboxes_below: defaultdict[str, list[InboxKey]] = defaultdict(list)
        """By the stem of a context's id, since a batch is also known without its digest."""
        self._receives: dict[str, Operation] = {}
        """The `Receive` records that have yet to be read into `_received_ids`. Few ever are."""
        self._received_ids: set[str | None] = set()
        self._handed_over_inboxes: set[InboxKey] = set()
        """The closed inboxes whose unread messages a `MessagesLeft` record lists."""
        self._left_ids: defaultdict[str, dict[str, None]] = defaultdict(dict)
        """By inbox name, the ids of the `MessagesLeft` records that nothing has inherited yet."""
        self._used_left_ids: set[str] = set()
        self._message_ids: dict[str, list[str]] = {}
        """The ids of messages, by the `MessagesLeft` record that lists them."""
        self._cancelled_stems: set[str] = set()
        self._inheriting_invokes: dict[str, str] = {}
        """The id of each `recurse` that took messages along, by its `MessagesInherited` record."""

    def note(self, operations: Iterable[Operation]) -> None:
        """Add records to the index. Those that have nothing to do with messages are ignored."""
        for operation in operations:
            subtype = operation.get("SubType")
            if subtype == Kinds.MESSAGE.subtype:
                self._note_callback(operation)
            elif subtype == Kinds.RECEIVE.subtype:
                self._receives[operation["Id"]] = operation
            elif operation["Status"] != Status.SUCCEEDED or not Record(operation).result:
                continue
            elif subtype == Kinds.MESSAGES_LEFT.subtype:
                self._note_left(operation)
            elif subtype == Kinds.MESSAGES_INHERITED.subtype:
                self._note_inherited(operation)

    def _note_callback(self, callback: Operation) -> None:
        # A plain tuple finds the entry as well, and every invocation notes all the callbacks.
        place = (callback.get("ParentId") or "", callback["Name"])
        callback_ids = self._callback_ids.get(cast(InboxKey, place))
        if callback_ids is None:
            key = InboxKey(*place)
            callback_ids = self._callback_ids[key] = set()
            for context_id in self._contexts_from(key.context_id):
                self._inboxes_below[context_id[:ID_STEM]].append(key)
        callback_ids.add(callback["Id"])

    def _contexts_from(self, context_id: str) -> Iterator[str]:
        """Yield the id of a context, and of each one around it. The last is the handler's, ""."""
        while context_id in self.history:
            yield context_id
            context_id = self.history[context_id].get("ParentId") or ""
        yield ""

    def _note_left(self, left: Operation) -> None:
        name = left["Name"]
        stored = json.loads(Record(left).result)
        self._message_ids[left["Id"]] = stored.get("Ids", [])
        for context_id in stored["Contexts"]:
            self._handed_over_inboxes.add(InboxKey(context_id, name))
        if left["Id"] not in self._used_left_ids:
            self._left_ids[name][left["Id"]] = None

    def _note_inherited(self, inherited: Operation) -> None:
        stored = json.loads(Record(inherited).result)
        for left_id in stored["From"]:
            self._used_left_ids.add(left_id)
            self._left_ids[inherited["Name"]].pop(left_id, None)
        if "Invoke" in stored:
            self._inheriting_invokes[inherited["Id"]] = stored["Invoke"]

    def open_inboxes_below(self, context_id: str) -> list[InboxKey]:
        """Return the inboxes that close if this context ends."""
        below = self._inboxes_below.get(context_id[:ID_STEM], ())
        return [key for key in below if self._is_open(key)]

    def _is_open(self, key: InboxKey) -> bool:
        if key not in self._callback_ids or self.is_handed_over(key):
            return False
        return not is_closed(key.context_id, self.history)

    def is_handed_over(self, key: InboxKey) -> bool:
        """Return whether a `MessagesLeft` record has closed an inbox."""
        return key in self._handed_over_inboxes

    def note_cancelled(self, ids: Iterable[str]) -> None:
        """Note operations that this invocation has cancelled. No record shows that."""
        self._cancelled_stems.update(id[:ID_STEM] for id in ids)

    def last_closed(self, name: str) -> InboxKey | None:
        """Return the latest inbox of this name that has closed."""
        for key in reversed(self._callback_ids):
            if key.name == name and not self._is_open(key):
                return key
        return None

    def is_cancelled(self, context_id: str) -> bool:
        """Return whether a context, or one around it, is known to be cancelled."""
        return any(id[:ID_STEM] in self._cancelled_stems for id in self._contexts_from(context_id))

    def find_nested(self, key: InboxKey) -> InboxKey | None:
        """Return an open inbox of the same name, in a context around or inside this inbox's."""
        around = [InboxKey(id, key.name) for id in self._contexts_from(key.context_id)]
        for other in around + self.open_inboxes_below(key.context_id):
            if other != key and other.name == key.name and self._is_open(other):
                return other
        return None

    def unread_in(
        self, key: InboxKey, read_count: int | None = None, unseen_ids: Collection[str] = ()
    ) -> list[AcceptedMessage]:
        """Return the messages that an inbox has accepted, and that nobody has received.

        `read_count` is how many messages the context's code has taken. If that is not known, a
        message counts as received if a `Receive` record names it. Either way, those in
        `unseen_ids` do not count as received.
        """
        messages = list(self._messages_in(key))
        if read_count is None:
            received = self._received_ids
            received.update(winner_in(Record(receive)) for receive in self._receives.values())
            self._receives.clear()
            taken_ids: Container[str | None] = received
        else:
            taken_ids = {message.operation["Id"] for message in messages[:read_count]}
        unread = []
        for message in messages:
            id = message.operation["Id"]
            if id not in taken_ids or id in unseen_ids:
                unread.append(message)
        return [message for message in unread if message.operation["Status"] == Status.SUCCEEDED]

    def _messages_in(self, key: InboxKey) -> Iterator[AcceptedMessage]:
        """Yield all of an inbox's messages, received or not, in the order for receiving them."""
        inherited = self.history.get(inherited_id(*key))
        if inherited is not None:
            for copy_key in copies_listed_in(Record(inherited)):
                yield AcceptedMessage(copy_key, self.history[copy_key.copy_id])

        callback_ids = self._callback_ids[key]
        # The chain begins with the one callback that follows no other.
        first_id = min(callback_ids - set(map(next_message_id, callback_ids)))
        series_id = operation_id(first_id, "copies")
        callback_id = first_id
        number = 0
        # An answer counts only once the next callback is open, since that is its sender's receipt.
        while (next_id := next_message_id(callback_id)) in callback_ids:
            yield AcceptedMessage(CopyKey(series_id, number), self.history[callback_id])
            callback_id = next_id
            number += 1

    def message_ids_in(self, key: InboxKey) -> list[str]:
        """Return the `id_envelope` of each message with an id that an inbox has accepted."""
        texts = (Record(message.operation).result for message in self._messages_in(key))
        return [envelope for envelope in map(id_envelope, texts) if envelope]

    def message_ids(self) -> list[str]:
        """Return the `id_envelope` of each message with an id that a closed inbox had accepted."""
        return [id for ids in self._message_ids.values() for id in ids]

    def names_left(self) -> list[str]:
        """Return the names under which messages wait for a next inbox."""
        return [name for name, left_ids in self._left_ids.items() if left_ids]

    def left_ids(self, name: str) -> list[str]:
        """Return the ids of this name's `MessagesLeft` records that nothing has inherited yet."""
        return list(self._left_ids.get(name, ()))

    def copies_left(self, name: str) -> list[CopyKey]:
        """Return the copies that wait for the next inbox of this name, oldest first."""
        copy_keys = []
        for left_id in self.left_ids(name):
            copy_keys += copies_listed_in(Record(self.history[left_id]))
        return sorted(copy_keys, key=lambda copy_key: self.history[copy_key.copy_id]["Name"])

    def unreceived(self) -> Iterator[InboxMessage]:
        """Yield each message that waits in this execution, in an inbox or for the next one."""
        for name in self.names_left():
            for copy_key in self.copies_left(name):
                yield InboxMessage(name, self._text_of(copy_key))
        _, unseen_ids = last_unseen(self.history)
        for key in self._callback_ids:
            if key not in self._handed_over_inboxes:
                for message in self.unread_in(key, unseen_ids=unseen_ids):
                    yield InboxMessage(key.name, Record(message.operation).result)

    def without_receipt(self) -> Iterator[InboxMessage]:
        """Yield each message that answered an inbox's last callback, and so was never accepted."""
        for key, callback_ids in self._callback_ids.items():
            for callback_id in callback_ids:
                record = Record(self.history[callback_id])
                is_last = next_message_id(callback_id) not in callback_ids
                if is_last and record.status == Status.SUCCEEDED:
                    yield InboxMessage(key.name, record.result)

    def passed_without_success(self) -> Iterator[tuple[str, InboxMessage]]:
        """Yield each message given to a `recurse` that has not succeeded, with that invoke's id."""
        for record_id, invoke_id in self._inheriting_invokes.items():
            if self.history[invoke_id]["Status"] == Status.SUCCEEDED:
                continue
            inherited = self.history[record_id]
            for copy_key in copies_listed_in(Record(inherited)):
                yield invoke_id, InboxMessage(inherited["Name"], self._text_of(copy_key))

    def _text_of(self, copy_key: CopyKey) -> str:
        return Record(self.history[copy_key.copy_id]).result
