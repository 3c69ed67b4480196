"""Makes the records that pass unread messages on. inboxes.py describes them.

The journal stores them in the same call as the update that causes them: the end of a context, the
opening of an inbox, the start of a `recurse`, or the closing of the execution for its successor.
So wherever an invocation dies, each message is in exactly one place. Only copies may be stored
earlier, since nothing refers to them until then.

A plain child context or a batch that is cancelled never stores an end. Its inboxes go on collecting
messages, in order, until another inbox opens or a `recurse` starts. That update names the cancelled
operations, and their inboxes are closed in a call of their own, just before it.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from durable_core._basics.errors import NonDeterminismError, UsageError
from durable_core._history.chains import CLOSING_ID
from durable_core._history.ids import Kind, Kinds, hidden_identity, typed_name
from durable_core._history.inboxes import AcceptedMessage, InboxIndex, InboxKey
from durable_core._history.input_messages import input_record_id, input_with_messages
from durable_core._history.message_copies import (
    CopyKey,
    InputMessages,
    as_ranges,
    copy_name,
    inherited_id,
)
from durable_core._history.messages import left_id
from durable_core._history.records import Record, Seen, Update, finished_step
from durable_core.limits import CARRIED_MESSAGE_IDS, INVOKE_BYTES
from durable_core.service import OperationUpdate

# These are amounts in the fact `After`, which tells a retry what a record depends on. A record that
# has seen any of an outcome is removed when that operation is reopened. One that has seen only its
# start is removed only together with it.
_SAW_START = 0
_SAW_OUTCOME = 1


@dataclass
class Handover:
    """The updates that the journal was given, and the records that pass messages on with them."""

    updates: list[Update] = field(default_factory=list)
    """The updates that must be stored in one call."""
    copies: list[list[Update]] = field(default_factory=list)
    """The updates of each copy that is not stored yet. These may go in earlier calls."""
    is_preliminary: bool = False
    """Whether this only closes cancelled inboxes, so that the rest must be planned anew."""
    refusal: Exception | None = None
    """The error that ends the execution, if the given updates must not be stored."""


def plan_handover(index: InboxIndex, updates: Sequence[Update]) -> Handover:
    """Return the updates together with whatever passes messages on because of them."""
    handover = _close_cancelled_inboxes(index, updates)
    if handover.is_preliminary:
        return handover

    closed: set[InboxKey] = set()
    for update in updates:
        wire = update.wire
        if _is_too_late(index, wire, handover):
            continue
        if update.facts.get("Recurses"):
            _pass_to_invoke(index, update, handover)
            continue
        if wire.get("SubType") == Kinds.MESSAGE.subtype:
            handover.updates.append(_after_last_inbox(index, update))
            if not update.facts.get("MayNest"):
                _refuse_if_nested(index, update, handover)
            _pass_to_inbox(index, wire, handover)
            continue
        handover.updates.append(update)
        if wire["Id"] == CLOSING_ID and wire["Action"] == "START":
            _close_all_inboxes(index, update, handover)
        if wire["Type"] == "CONTEXT" and wire["Action"] != "START":
            inboxes = [key for key in index.open_inboxes_below(wire["Id"]) if key not in closed]
            closed.update(inboxes)
            _keep_unread(index, update, inboxes, handover)
    return handover


def messages_left(index: InboxIndex) -> InputMessages:
    """Return the messages that wait for a next inbox, as another execution's input holds them."""
    messages: InputMessages = {}
    for name in index.names_left():
        copies = [index.history[copy_key.copy_id] for copy_key in index.copies_left(name)]
        if copies:
            messages[name] = [[copy["EndTimestamp"], Record(copy).result] for copy in copies]
    return messages


def records_of_passing_on(index: InboxIndex, receiver_id: str) -> list[Update]:
    """Return the updates which say that an operation has taken all the `messages_left` along."""
    updates = []
    for name in index.names_left():
        if index.copies_left(name):
            record_id = inherited_id(receiver_id, name)
            updates += _inherited_record(index, record_id, name, receiver_id, is_invoke=True)
    return updates


def plan_input_messages(index: InboxIndex, messages: InputMessages) -> Handover:
    """Return the records of the messages that came with the input, unless they are stored."""
    handover = Handover()
    for name, arrivals in messages.items():
        record_id = input_record_id(name)
        if record_id in index.history:
            continue
        copy_keys = [CopyKey(record_id, number) for number in range(len(arrivals))]
        for copy_key, (arrived_at, text) in zip(copy_keys, arrivals, strict=True):
            if copy_key.copy_id not in index.history:
                handover.copies.append(_copy_record(copy_key, arrived_at, text, {}))
        stored = json.dumps({"Contexts": [], "Messages": as_ranges(copy_keys)})
        handover.updates += _finished_step(Kinds.MESSAGES_LEFT, record_id, name, stored, {})
    return handover


def _close_cancelled_inboxes(index: InboxIndex, updates: Sequence[Update]) -> Handover:
    """Return the records that close one inbox of an operation that these call cancelled."""
    handover = Handover()
    for update in updates:
        cancelled_ids = update.facts.get("Cancelled", ())
        index.note_cancelled(cancelled_ids)
        for cancelled_id in cancelled_ids:
            for key in index.open_inboxes_below(cancelled_id):
                _leave(index, key.context_id, [key], index.unread_in(key), handover)
                handover.is_preliminary = True
                return handover
    return handover


def _is_too_late(index: InboxIndex, wire: OperationUpdate, handover: Handover) -> bool:
    """Return whether this would open an inbox, or take a message, for a context that has lost it.

    A branch on a thread or in a worker may have sent that just as its batch was cancelled. It can
    start nothing more, and nobody reads its result, so the update is simply left out.
    """
    subtype = wire.get("SubType")
    if subtype not in (Kinds.MESSAGE.subtype, Kinds.RECEIVE.subtype):
        return False
    key = InboxKey(wire.get("ParentId") or "", wire["Name"])
    if subtype == Kinds.MESSAGE.subtype:
        return index.is_cancelled(key.context_id)
    if not index.is_handed_over(key):
        return False
    if not index.is_cancelled(key.context_id):
        handover.refusal = NonDeterminismError(
            f"{_describe(index, key.context_id)} was once cancelled, and its inbox "
            f"{typed_name(key.name)!r} was closed, but on replay it goes on to receive."
        )
    return True


def _after_last_inbox(index: InboxIndex, opening: Update) -> Update:
    """Return an opening that a retry takes back if it runs the previous inbox's context again.

    Otherwise the later inbox would stay open, and take the messages meant for the earlier one.
    """
    last = index.last_closed(opening.wire["Name"])
    if last is None:
        return opening
    return opening._replace(facts=opening.facts | {"After": {last.context_id: _SAW_OUTCOME}})


def _refuse_if_nested(index: InboxIndex, opening: Update, handover: Handover) -> None:
    """Refuse an inbox whose name is open in a context around or inside its own.

    Which of the two got a message would depend on when the run was resumed.
    """
    key = InboxKey(opening.wire.get("ParentId") or "", opening.wire["Name"])
    other = index.find_nested(key)
    if other is not None:
        handover.refusal = UsageError(
            f"The inbox {typed_name(key.name)!r} cannot be opened in "
            f"{_describe(index, key.context_id)} while it is open in "
            f"{_describe(index, other.context_id)}, since a message could go to either. Receive in "
            "the outer context and pass the message in, open the inbox only in child contexts, or "
            "give the two inboxes different names."
        )


def _describe(index: InboxIndex, context_id: str) -> str:
    if not context_id:
        return "the handler"
    context = Record(index.history[context_id])
    name = context.facts.get("Path") or typed_name(context.operation.get("Name"))
    return name or "an unnamed context"


def _keep_unread(
    index: InboxIndex, closing: Update, inboxes: list[InboxKey], handover: Handover
) -> None:
    """Add the records that keep the unread messages of the `inboxes` that close with a context.

    Those are the context's own inboxes, and those of any branches that it abandons.
    """
    context_id = closing.wire["Id"]
    read_counts = closing.facts.get("Read", {})
    unseen_ids = closing.facts.get("Unseen", ())
    unread_by_name: defaultdict[str, list[AcceptedMessage]] = defaultdict(list)
    for key in inboxes:
        read_count = read_counts.get(key.name) if key.context_id == context_id else None
        unread_by_name[key.name] += index.unread_in(key, read_count, unseen_ids)

    for name, unread in unread_by_name.items():
        of_this_name = [key for key in inboxes if key.name == name]
        if unread or any(index.message_ids_in(key) for key in of_this_name):
            _leave(index, context_id, of_this_name, unread, handover)


def _close_all_inboxes(index: InboxIndex, closing: Update, handover: Handover) -> None:
    """Add the records that close the inboxes of an execution which hands over to a successor."""
    read_counts = closing.facts.get("Read", {})
    for key in index.open_inboxes_below(""):
        read_count = None if key.context_id else read_counts.get(key.name)
        unread = index.unread_in(key, read_count, closing.facts.get("Unseen", ()))
        _leave(index, key.context_id, [key], unread, handover, cause_id=CLOSING_ID)


def _leave(
    index: InboxIndex,
    context_id: str,
    inboxes: list[InboxKey],
    unread: list[AcceptedMessage],
    handover: Handover,
    cause_id: str | None = None,
) -> None:
    """Add the `MessagesLeft` record of a context, with its copies, for `inboxes` of one name.

    `cause_id` is that of the operation which closes them, if it is not the context itself.
    """
    # A retry that reopens the context takes these records out, so the messages are its own again.
    after = {cause_id or context_id: _SAW_OUTCOME}
    for copy_key, operation in unread:
        if copy_key.copy_id not in index.history:
            arrived_at = operation.get("EndTimestamp", 0)
            text = Record(operation).result
            handover.copies.append(_copy_record(copy_key, arrived_at, text, after))
    stored: dict[str, Any] = {
        "Contexts": [key.context_id for key in inboxes],
        "Messages": as_ranges(message.copy_key for message in unread),
    }
    message_ids = [id for key in inboxes for id in index.message_ids_in(key)]
    if message_ids:
        stored["Ids"] = message_ids[-CARRIED_MESSAGE_IDS:]
    name = inboxes[0].name
    record_id = left_id(context_id, name)
    text = json.dumps(stored)
    handover.updates += _finished_step(Kinds.MESSAGES_LEFT, record_id, name, text, after)


def _pass_to_inbox(index: InboxIndex, opening: OperationUpdate, handover: Handover) -> None:
    """Add the record by which an inbox that is opening inherits the messages that were left."""
    name = opening["Name"]
    if index.left_ids(name):
        record_id = inherited_id(opening.get("ParentId") or "", name)
        handover.updates += _inherited_record(index, record_id, name, opening["Id"])


def _pass_to_invoke(index: InboxIndex, start: Update, handover: Handover) -> None:
    """Put the messages that are left into the input of a `recurse`."""
    messages = messages_left(index)
    payload = input_with_messages(start.wire["Payload"], messages) if messages else None
    if payload is None or len(payload.encode(errors="surrogatepass")) > INVOKE_BYTES:
        # What does not fit stays here, and is reported when this execution ends.
        handover.updates.append(start)
        return

    facts = start.facts | {"HasMessages": True}
    handover.updates.append(Update({**start.wire, "Payload": payload}, facts))
    handover.updates += records_of_passing_on(index, start.wire["Id"])


def _inherited_record(
    index: InboxIndex, record_id: str, name: str, receiver_id: str, is_invoke: bool = False
) -> list[Update]:
    """Return the updates of a `MessagesInherited` record, which takes all that a name has left.

    `receiver_id` is that of the new inbox's callback, or of the invoke of a `recurse`.
    """
    left_ids = index.left_ids(name)
    stored: dict[str, Any] = {"From": left_ids, "Messages": as_ranges(index.copies_left(name))}
    if is_invoke:
        stored["Invoke"] = receiver_id
    # A retry that only reopens the receiver must keep this record.
    after = {receiver_id: _SAW_START} | dict.fromkeys(left_ids, _SAW_OUTCOME)
    return _finished_step(Kinds.MESSAGES_INHERITED, record_id, name, json.dumps(stored), after)


def _copy_record(copy_key: CopyKey, arrived_at: float, text: str, after: Seen) -> list[Update]:
    return _finished_step(Kinds.MESSAGE_COPY, copy_key.copy_id, copy_name(arrived_at), text, after)


def _finished_step(kind: Kind, record_id: str, name: str, text: str, after: Seen) -> list[Update]:
    """Return the updates of a step that begins and succeeds at once."""
    start, ending = finished_step(hidden_identity(kind, record_id), text, {"After": after})
    # The name is already as the service takes it, and is not one that the user gave an operation.
    start.wire["Name"] = name
    ending.wire["Name"] = name
    return [start, ending]
