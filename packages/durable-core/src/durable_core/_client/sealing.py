"""Checks a message, and wraps it for sending.

A message's envelope holds a nonce. Without an id the nonce is random. With one it is a digest of
the inbox and the id, so a second message with that id has the same envelope. It begins with a
fixed mark, by which a sender knows that it must look for an earlier message.
"""

import hashlib
import json

from durable_core._history.ids import wire_name
from durable_core._history.messages import ID_MARK, InboxMessage, seal
from durable_core.limits import MESSAGE_BYTES

_DIGEST_LENGTH = 24  # With the mark, this fills a nonce.


def seal_message(inbox: str, text: str, id: str | None = None) -> InboxMessage:
    """Return a message as it is stored. Raise `TypeError` or `ValueError` if it cannot be sent."""
    if not isinstance(inbox, str) or not (inbox_on_wire := wire_name(inbox)):
        raise TypeError(f"An inbox's name must be text, and not empty, but it is {inbox!r}.")
    if not isinstance(text, str):
        raise TypeError("A message is text. Pass json.dumps(value) for a structure.")
    size = len(text.encode())
    if size > MESSAGE_BYTES:
        raise ValueError(f"A message may be at most {MESSAGE_BYTES:,} bytes, not {size:,}.")
    if id is None:
        return InboxMessage(inbox_on_wire, seal(text))

    if not isinstance(id, str) or not id:
        raise TypeError(f"A message's id must be text, and not empty, but it is {id!r}.")
    digest = hashlib.sha256(json.dumps([inbox_on_wire, id]).encode()).hexdigest()
    return InboxMessage(inbox_on_wire, seal(text, ID_MARK + digest[:_DIGEST_LENGTH]))
