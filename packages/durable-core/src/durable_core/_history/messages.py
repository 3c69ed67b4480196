"""An inbox is a chain of callbacks, each of which takes one message. This is a stored format.

Only the first is opened by the program. The journal opens each later one as soon as it sees the
last answered, so that senders need not wait for a `receive`, nor for replay to reach the inbox.
That next callback is also the sender's *receipt*: it shows that the inbox was still open when the
message came. A message that gets no receipt is in no inbox, so its sender sends it again.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from durable_core._history.ids import Kinds, operation_id, typed_name
from durable_core._history.records import Record, Update
from durable_core.service import FINISHED, Operation, OperationUpdate

_ENVELOPE = re.compile("durable-message:[0-9a-f]{32}:")

ID_MARK = "1d000000"
"""How the nonce of a message begins if its sender gave it an id."""


class InboxMessage(NamedTuple):
    """A message as it is stored."""

    inbox: str
    """The inbox's name, as `wire_name` writes it."""
    text: str
    """The text, as `seal` has wrapped it."""


def seal(text: str, nonce: str | None = None) -> str:
    """Wrap a message's text in an envelope with a nonce.

    A sender whose reply was lost finds its message in the history by that nonce.
    """
    return f"durable-message:{nonce or os.urandom(16).hex()}:{text}"


def unseal(answer: str) -> str:
    """Return a message's text without its envelope. An answer by callback id has none."""
    envelope = _ENVELOPE.match(answer)
    return answer[envelope.end() :] if envelope else answer


def id_envelope(sealed: str) -> str | None:
    """Return the prefix that all messages with this one's id share, or None if it has no id."""
    envelope = sealed.removesuffix(unseal(sealed))
    if f":{ID_MARK}" in envelope:
        return envelope
    return None


def next_message_id(id: str) -> str:
    """Return the id of the callback that follows this one in its inbox."""
    return operation_id(id, "next")


def left_id(context_id: str, name: str) -> str:
    """Return the id of the `MessagesLeft` record that a context leaves for an inbox's name.

    A cancelled context may never end. Only this record then shows that its inbox is closed.
    """
    return operation_id(context_id, f"left-{name}")


def is_inbox_closed(callback: Operation, history: Mapping[str, Operation]) -> bool:
    """Return whether the inbox to which a callback belongs takes no more messages."""
    context_id = callback.get("ParentId") or ""
    return is_closed(context_id, history) or left_id(context_id, callback["Name"]) in history


def openings_after(answered: Iterable[Operation], history: Mapping[str, Operation]) -> list[Update]:
    """Return the START of the next callback of each answered one whose inbox is still open."""
    updates = []
    for last in answered:
        id = next_message_id(last["Id"])
        if id in history or is_inbox_closed(last, history):
            continue
        wire: OperationUpdate = {
            "Id": id,
            "Type": "CALLBACK",
            "Action": "START",
            "SubType": Kinds.MESSAGE.subtype,
            "Name": last["Name"],
            "CallbackOptions": {},
        }
        parent_id = last.get("ParentId")
        if parent_id:
            wire["ParentId"] = parent_id
        updates.append(Update(wire, Record(last).facts))
    return updates


def is_closed(context_id: str | None, history: Mapping[str, Operation]) -> bool:
    """Return whether a context, or one around it, has finished."""
    while context_id:
        context = history.get(context_id)
        # A context is missing only if it was pruned, because one around it has finished.
        if context is None or context["Status"] in FINISHED:
            return True
        context_id = context.get("ParentId")
    return False


def describe_unreceived(
    messages: Iterable[InboxMessage],
    what_happened: str = "never received",
    can_be_shown: bool = True,
) -> list[str]:
    """Return a line to log for each inbox, which says how many of these messages were sent to it.

    The texts are left out, since they may be private.
    """
    lines = []
    for name, count in Counter(message.inbox for message in messages).items():
        inbox = f"the inbox {typed_name(name)!r}"
        if count == 1:
            line = f"1 message to {inbox} was {what_happened}."
            hint = "durable show lists it."
        else:
            line = f"{count:,} messages to {inbox} were {what_happened}."
            hint = "durable show lists them."
        lines.append(f"{line} {hint}" if can_be_shown else line)
    return lines
